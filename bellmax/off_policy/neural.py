"""Fitted Q evaluation with small networks, each trained on its own resample of the episodes.

Their disagreement is both sampling and fitting error. What is said about a single state comes
from the networks that did not see its episode.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bellmax import keys
from bellmax.hardware import device
from bellmax.losses.actions import select
from bellmax.off_policy.fits import Fits, Question
from bellmax.off_policy.logs import Logs

_MEMBERS = 10
_WIDTH = 64
_BATCH = 64
_TARGET_RATE = 0.03
_UPDATES_PER_STEP_AHEAD = 150
_MOST_UPDATES = 30_000
_CHUNK = 1024


class _Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(_WIDTH)(x)))
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(x)


class _Data(NamedTuple):
    """The parts of `Logs` that the losses read, with scaled rewards."""

    point: Any
    choice: Any
    action: Any
    reward: Any
    successor: Any
    longest: Any  # The most steps ahead that a state's value may be asked for.
    unsupported: Any = None


def fit(logs: Logs, question: Question, scale: float, rng: np.random.Generator) -> Fits:
    """`scale` is the size of a typical return."""
    count, steps, (gamma, horizon, limit) = logs.num_actions, len(logs), question
    weights = rng.multinomial(
        logs.num_episodes, [1 / logs.num_episodes] * logs.num_episodes, _MEMBERS
    )
    owner = np.append(logs.episode, logs.episode[logs.successor >= steps])
    left = (horizon - logs.time).clip(0)
    longest = left.clip(1) if limit else np.full_like(left, horizon)
    data = _Data(logs.point, logs.choice, logs.action, logs.reward / scale, logs.successor, longest)

    def unseen(values: np.ndarray) -> np.ndarray:
        votes = (weights[:, owner] == 0) + 1e-6
        return (values * votes).sum(axis=0) / votes.sum(axis=0)

    classifier = _Network(count)

    def surprise(params: Any, _: Any, data: _Data, rows: Array, draws: Array) -> Array:
        logits = classifier.apply(params, data.point[rows])
        return -select(jax.nn.log_softmax(jnp.asarray(logits)), data.action[rows]).mean()

    def chance_of(params: Any, point: Array, choice: Array) -> Array:
        return select(jax.nn.softmax(jnp.asarray(classifier.apply(params, point))), choice)

    updates = int(np.clip(5 * steps / _BATCH, 300, _MOST_UPDATES / 5))
    members = _train(
        classifier, logs.point.shape[1], surprise, data, weights[:, logs.episode], updates, rng
    )
    chance = unseen(_predict(chance_of, members, logs.point, logs.choice)) * (logs.choice >= 0)
    data = data._replace(unsupported=chance < min(0.03, 0.2 / count))

    network = _Network(2 * count + 1)

    def heads(params: Any, point: Array, action: Array, ahead: Array) -> Array:
        """[B, 3]: Q, the chance of an unsupported state after it, and the logged policy's value."""
        reach = ahead / horizon if gamma == 1 else (1 - gamma**ahead) / (1 - gamma**horizon)
        out = jnp.asarray(network.apply(params, jnp.append(point, 2 * reach[:, None] - 1, axis=1)))
        found = [select(out[:, :count], action), select(out[:, count:-1], action), out[:, -1]]
        return jnp.stack(found, axis=1) * (ahead > 0)[:, None]

    def error(params: Any, target: Any, data: _Data, rows: Array, draws: Array) -> Array:
        # A third of the draws ask for the longest horizon, and the others for any shorter one.
        ahead = jnp.ceil(jnp.minimum(1.5 * (1 - draws), 1) * data.longest[rows])
        after, reward = data.successor[rows], data.reward[rows]
        later = heads(target, data.point[after], data.choice[after], ahead - 1)
        later = later.at[:, 1].set(jnp.where(data.unsupported[after] & (ahead > 1), 1, later[:, 1]))
        wanted = reward[:, None] * jnp.array([1, 0, 1]) + gamma * (after >= 0)[:, None] * later
        return ((heads(params, data.point[rows], data.action[rows], ahead) - wanted) ** 2).mean()

    span = (gamma ** logs.time[:steps]).sum() / logs.num_episodes
    ahead = min(horizon, 1 / max(1 - gamma, 1e-9), 3 * span)
    updates = int(min(max(_UPDATES_PER_STEP_AHEAD * ahead, 2 * updates), _MOST_UPDATES))
    members = _train(
        network, logs.point.shape[1] + 1, error, data, weights[:, logs.episode], updates, rng
    )
    found = _predict(heads, members, logs.point, logs.choice, left.astype(np.float32))
    values, leaving, logged = np.moveaxis(found, -1, 0)
    starts, at_starts = logs.starts, weights[:, logs.episode[logs.starts]] + 1e-9
    leaving = np.where(data.unsupported, 1, leaving.mean(axis=0))
    return Fits(
        value=float(scale * values[:, starts].mean()),
        refits=scale * np.average(values[:, starts], axis=1, weights=at_starts),
        unsupported=float(leaving[starts].mean().clip(0, 1)),
        effective=float(logs.matches.sum() / span),
        match_chance=chance[:steps],
        state_values=scale * unseen(values),
        logged_values=scale * unseen(logged),
    )


def _train(
    network: nn.Module,
    inputs: int,
    loss: Callable[..., Array],
    data: _Data,
    repeats: np.ndarray,
    updates: int,
    rng: np.random.Generator,
) -> list[Any]:
    """A network for each row of `repeats` [M, N], which says how often it has each step."""
    optimizer = optax.flatten(optax.adam(optax.linear_schedule(2e-3, 5e-5, updates)))

    def one(word: Array, data: _Data, rows: Array, draws: Array) -> Any:
        def update(state: Any, batch: tuple[Array, Array]) -> tuple[Any, None]:
            params, target, moments = state
            changes, moments = optimizer.update(
                jax.grad(loss)(params, target, data, *batch), moments
            )
            params = optax.apply_updates(params, changes)
            return (params, optax.incremental_update(params, target, _TARGET_RATE), moments), None

        params = network.init(keys.key(word), jnp.zeros((1, inputs)))
        return jax.lax.scan(update, (params, params, optimizer.init(params)), (rows, draws))[0][1]

    run, shape, data = device.jit(one, threads=False), (updates, _BATCH), jax.device_put(data)
    return [
        run(
            rng.integers(2**32, dtype=np.uint32),
            data,
            rng.choice(np.repeat(np.arange(len(counts)), counts), shape),
            rng.random(shape, np.float32),
        )
        for counts in repeats
    ]


def _predict(
    function: Callable[..., Array], members: list[Any], *columns: np.ndarray
) -> np.ndarray:
    """Each member's outputs for all states, [M, S, ...]."""
    run, size = device.jit(function, threads=False), len(columns[0])
    chunks = np.arange(-(-size // _CHUNK) * _CHUNK).clip(max=size - 1).reshape(-1, _CHUNK)
    found = [[run(params, *(x[chunk] for x in columns)) for chunk in chunks] for params in members]
    return np.array([np.concatenate(parts)[:size] for parts in found], np.float64)
