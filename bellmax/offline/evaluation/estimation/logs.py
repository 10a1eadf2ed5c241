"""The episodes that a policy is evaluated on, as flat arrays, and the return to estimate."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.datasets import Episodes, layout
from bellmax.hardware import device
from bellmax.networks import Scaler
from bellmax.networks.inputs import flat_features
from bellmax.offline.evaluation.estimation.models import FOLDS, Rows

LONGEST_HORIZON = 100_000
_DIMENSIONS = 256
_MEMORY_DIMENSIONS = 8
_MIN_STD = 0.3  # No component of an RNN state is scaled up beyond this share of the first.
_CHUNK = 512
_SCALER_STATES = 4096
_STEPS_PER_CELL = 10

_Projection: TypeAlias = Callable[[np.ndarray], np.ndarray]


class Question(NamedTuple):
    """The return that is estimated: that of the first `horizon` steps, discounted by `gamma`.

    Attributes:
      limit: a time limit at which every episode is terminated, whatever its state.
    """

    gamma: float
    horizon: int
    limit: int | None

    @classmethod
    def of(cls, episodes: Episodes, gamma: float, horizon: int | None) -> "Question":
        """Chooses the horizon. Logs have a time limit if several episodes share the top length."""
        lengths = episodes.index["length"]
        longest = int(lengths.max())
        ends = episodes.index["terminated"][lengths == longest]
        limited = len(ends) >= max(2, len(lengths) / 50) or (len(ends) > 1 and not ends.any())
        if horizon is None:
            horizon = longest if limited else min(10 * longest, LONGEST_HORIZON)
            if gamma < 1:  # Later rewards are discounted to less than a ten-thousandth.
                horizon = min(horizon, math.ceil(math.log(1e-4) / math.log(max(gamma, 1e-9))))
        has_limit = limited and ends.all() and horizon <= longest
        return cls(gamma, horizon, longest if has_limit else None)


class Choices(NamedTuple):
    """What a policy does in each of S states.

    Attributes:
      action: the action's index in the data set, or -1 if it has no such action, [S].
      memory: the policy's RNN state, [S, M], or None.
    """

    action: np.ndarray
    memory: np.ndarray | None = None


@dataclasses.dataclass(kw_only=True)
class Logs:
    """N steps and S states. Step i starts in state i. The other states end truncated episodes.

    Attributes:
      episode: each step's episode, [N].
      action: the logged action's index, [N].
      reward: the logged reward, [N].
      propensity: the logged action's probability, or NaN, [N].
      successor: the state that follows, or -1 after a termination, [N].
      is_assumed: flags the steps whose successor is unknown, and is a copy of their state, [N].
      starts: the states that whole episodes begin in.
      rows: each state's row in the data set, [S].
      time: the number of earlier steps in each state's episode, [S].
      mask: the allowed actions, [S, A], or None.
      state: a hash that is equal for equal states, [S].
      unit: each state's cluster or, without clusters, its episode, counted from 0, [S].
      fold: each state's cross-fitting fold, which is the same throughout a unit, [S].
      point: a state's standardised features, [S, D].
      project: computes `point` for any packed observations.
      num_actions: the number of actions, A.
    """

    episode: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray
    successor: np.ndarray
    is_assumed: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    time: np.ndarray
    mask: np.ndarray | None
    state: np.ndarray
    unit: np.ndarray
    fold: np.ndarray
    point: np.ndarray
    project: _Projection
    num_actions: int

    @classmethod
    def of(cls, episodes: Episodes, seed: int = 0, project: _Projection | None = None) -> "Logs":
        """Flattens the episodes. `seed` draws the folds, and `project` may come from other logs."""
        steps, index = episodes.locate(np.arange(episodes.steps)), episodes.index
        count, last = episodes.steps, steps.left == 1
        cut = np.flatnonzero(last & ~index["terminated"][steps.episode])
        successor = np.where(last, -1, np.arange(1, count + 1))
        successor[cut] = count + np.arange(len(cut))
        rows = np.append(steps.row, steps.row[cut] + 1)
        mask, project = episodes.mask(rows), project or _projection(episodes, rows)
        hashes, points = [], []
        for first in range(0, len(rows), _CHUNK):
            obs = episodes.obs(rows[first : first + _CHUNK])
            masks = [] if mask is None else [mask[first : first + _CHUNK]]
            hashes.append(layout.hash_rows(obs, *masks))
            points.append(project(obs))
        unit = np.unique(episodes.units, return_inverse=True)[1]
        unit = unit[np.append(steps.episode, steps.episode[cut])]
        folds = np.random.default_rng(seed).permutation(unit.max() + 1) % FOLDS
        is_assumed = np.zeros(count, bool)
        if "assumed" in episodes.arrays:
            is_assumed[cut] = episodes.arrays["assumed"][steps.row[cut] + 1]
        given = episodes.arrays.get("propensity")
        return cls(
            episode=steps.episode,
            reward=episodes.arrays["reward"][steps.row].astype(np.float64),
            action=episodes.arrays["action"][steps.row],
            propensity=np.full(count, np.nan) if given is None else given[steps.row].astype(float),
            successor=successor,
            is_assumed=is_assumed,
            starts=np.flatnonzero((steps.time == 0) & index["opens"][steps.episode]),
            rows=rows,
            time=np.append(steps.time, steps.time[cut] + 1),
            mask=mask,
            state=np.concatenate(hashes),
            unit=unit,
            fold=folds[unit],
            point=np.concatenate(points),
            project=project,
            num_actions=episodes.spec.num_actions,
        )

    def with_memory(self, memory: np.ndarray) -> "Logs":
        """Adds the principal components of a policy's RNN state, [S, M], to each state.

        A recurrent policy's later actions depend on it, so the observation does not fix the value.
        """
        sample = slice(None, None, len(memory) // _SCALER_STATES + 1)
        # Regress out what the observation already shows, so that it does not count twice.
        known = np.column_stack([np.ones(len(memory), np.float32), self.point])
        rest = memory - known @ np.linalg.lstsq(known[sample], memory[sample])[0]
        _, sizes, axes = np.linalg.svd(rest[sample], full_matrices=False)
        stds = sizes[:_MEMORY_DIMENSIONS] / math.sqrt(len(rest[sample]))
        scales = np.maximum(stds, max(_MIN_STD * stds[0], 1e-4))
        components = (rest @ axes[:_MEMORY_DIMENSIONS].T / scales).clip(-6, 6)
        return dataclasses.replace(
            self,
            state=layout.hash_rows(self.state, memory.round(4)),
            point=np.column_stack([self.point, components.astype(np.float32)]),
        )

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def num_units(self) -> int:
        return int(self.unit.max()) + 1

    def steps(self, outcome: np.ndarray) -> Rows:
        """Returns the steps in the form that the reward and propensity models take."""
        states = Rows(self.point, self.state, self.mask, fold=self.fold).take(slice(len(self)))
        return states._replace(action=self.action, outcome=outcome)

    @functools.cached_property
    def is_table(self) -> bool:
        """Whether states recur so often that each can have a value of its own."""
        return bool(len(np.unique(self.state)) <= max(len(self) / _STEPS_PER_CELL, 10))


def _projection(episodes: Episodes, rows: np.ndarray) -> _Projection:
    """Returns a function that standardises observations, and randomly projects wide ones."""
    spec = episodes.spec
    sample = episodes.obs(rows[:: len(rows) // _SCALER_STATES + 1])
    scaler = jax.jit(Scaler.fit, static_argnums=0)(spec, sample)
    width = jax.eval_shape(lambda obs: flat_features(spec, obs), sample[:1]).shape[1]
    matrix = np.eye(min(width, _DIMENSIONS), dtype=np.float32)
    if width > _DIMENSIONS:
        matrix = np.random.default_rng(0).standard_normal((width, _DIMENSIONS), np.float32)

    @device.jit
    def multiply(matrix: Array, obs: Array) -> Array:
        return jnp.clip(flat_features(spec, obs, scaler), -5, 5) @ matrix

    def projected(obs: np.ndarray) -> np.ndarray:
        chunks = _in_chunks(len(obs), _CHUNK)
        return np.concatenate([multiply(matrix, obs[chunk]) for chunk in chunks])[: len(obs)]

    seen = projected(sample)
    # A rare flag would dwarf all else if it were scaled to a standard deviation of 1.
    centre, std = seen.mean(axis=0), np.maximum(seen.std(axis=0), 0.3)
    return lambda obs: ((projected(obs) - centre) / std).clip(-6, 6)


def _in_chunks(count: int, size: int) -> np.ndarray:
    """Splits `arange(count)` into rows of `size`, repeating the last index to fill them."""
    return np.arange(-(-count // size) * size).clip(max=count - 1).reshape(-1, size)
