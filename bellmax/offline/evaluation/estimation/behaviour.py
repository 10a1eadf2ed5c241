"""A model of the policy that made the logs."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse

from bellmax import keys, losses
from bellmax.hardware import device
from bellmax.losses.actions import hide_illegal, select
from bellmax.offline.evaluation.estimation.logs import Logs, in_chunks

_FOLDS = 3
_WIDTH = 64
_BATCH = 128
_PASSES = 6
_FEWEST_UPDATES, _MOST_UPDATES = 250, 3_000
_CHUNK = 1024


def rare_chance(num_actions: int) -> float:
    """Below this chance, an action may never be taken at all."""
    return min(0.02, 0.2 / num_actions)


class Counted:
    """The share of each state's steps that took each action."""

    def __init__(self, logs: Logs) -> None:
        self._cells, cells = logs.identity, logs.identity[: len(logs)]
        shape = (logs.identity.max() + 1, logs.num_actions)
        shares = 1 / np.bincount(cells)[cells]
        self._shares = sparse.csr_array((shares, (cells, logs.action)), shape)

    def chance(self, action: np.ndarray) -> np.ndarray:
        """That of `action` [S] in each state, or 0 for -1."""
        return self._shares[self._cells, action] * (action >= 0)

    def likeliest(self) -> np.ndarray:
        return np.ravel(self._shares.argmax(axis=1))[self._cells]


class _Classifier(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(_WIDTH)(x)))
        return nn.Dense(self.num_actions, kernel_init=nn.initializers.zeros)(x)


class Learned:
    """Small networks. What is said of a logged state comes from one that never saw its episode."""

    def __init__(self, logs: Logs, rng: np.random.Generator) -> None:
        self._logs, self._network = logs, _Classifier(logs.num_actions)
        # With very few episodes, single steps take their place.
        units = logs.owner if logs.num_episodes >= 3 * _FOLDS else np.arange(len(logs.owner))
        self._fold = units % _FOLDS
        updates = int(np.clip(_PASSES * len(logs) / _BATCH, _FEWEST_UPDATES, _MOST_UPDATES))
        train = device.jit(self._train, threads=False)
        self._members = []
        for fold in range(_FOLDS):
            others = np.flatnonzero(self._fold[: len(logs)] != fold)
            rows = rng.choice(others if len(others) else len(logs), (updates, _BATCH))
            word = rng.integers(2**32, dtype=np.uint32)
            self._members.append(train(word, (logs.point, logs.action, logs.mask), rows))
        self._chance = device.jit(self._chance_of, threads=False)

    def chance(self, action: np.ndarray) -> np.ndarray:
        """That of `action` [S] in each state, or 0 for -1."""
        return self._in_logs(self._chance, action) * (action >= 0)

    def likeliest(self) -> np.ndarray:
        def best(params: Any, point: Array, mask: Array | None) -> Array:
            return self._logits(params, point, mask).argmax(axis=-1)

        return self._in_logs(device.jit(best, threads=False)).astype(int)

    def chance_at(self, point: np.ndarray, action: np.ndarray) -> np.ndarray:
        """As `chance`, at any points [B, D], without a mask."""
        each = [_apply(self._chance, params, point, None, action) for params in self._members]
        return np.mean(each, axis=0) * (action >= 0)

    def _in_logs(self, function: Callable[..., Array], *columns: np.ndarray) -> np.ndarray:
        found, arrays = np.zeros(len(self._fold)), (self._logs.point, self._logs.mask, *columns)
        for fold, params in enumerate(self._members):
            if (own := self._fold == fold).any():
                found[own] = _apply(function, params, *_take(arrays, own))
        return found

    def _logits(self, params: Any, point: Array, mask: Array | None) -> Array:
        return hide_illegal(jnp.asarray(self._network.apply(params, point)), mask)

    def _chance_of(self, params: Any, point: Array, mask: Array | None, action: Array) -> Array:
        return select(jax.nn.softmax(self._logits(params, point, mask)), action.clip(0))

    def _train(self, word: Array, data: Any, rows: Array) -> Any:
        optimizer = optax.flatten(optax.adam(optax.linear_schedule(3e-3, 5e-5, len(rows))))

        def cross_entropy(params: Any, batch: Array) -> Array:
            point, action, mask = _take(data, batch)
            logits = jnp.asarray(self._network.apply(params, point))
            return losses.cql_penalty(logits, action, mask=mask).mean()

        def update(state: Any, batch: Array) -> tuple[Any, None]:
            params, moments = state
            changes, moments = optimizer.update(jax.grad(cross_entropy)(params, batch), moments)
            return (optax.apply_updates(params, changes), moments), None

        params = self._network.init(keys.key(word), data[0][:1])
        return jax.lax.scan(update, (params, optimizer.init(params)), rows)[0][0]


def _take(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)


def _apply(function: Callable[..., Array], params: Any, *arrays: Any) -> np.ndarray:
    count = len(arrays[0])
    found = [function(params, *_take(arrays, chunk)) for chunk in in_chunks(count, _CHUNK)]
    return np.concatenate(found)[:count]
