"""The episodes that a policy is evaluated on, as flat arrays, and the return to estimate."""

import copy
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
from bellmax.spaces.limits import LONGEST_HORIZON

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


class Logs:
    """N steps and S states. Step i starts in state i. The other states end truncated episodes.

    `seed` draws the folds, and `project` may be that of other logs.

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
      is_table: whether states recur so often that each can have a value of its own.
    """

    def __init__(
        self, episodes: Episodes, seed: int = 0, project: _Projection | None = None
    ) -> None:
        count, index, arrays = episodes.steps, episodes.index, episodes.arrays
        steps = episodes.locate(np.arange(count))
        self.episode, self.num_actions = steps.episode, episodes.spec.num_actions
        self.action = arrays["action"][steps.row]
        self.reward = arrays["reward"][steps.row].astype(np.float64)
        self.propensity = np.full(count, np.nan)
        if "propensity" in arrays:
            self.propensity[:] = arrays["propensity"][steps.row]
        self.starts = np.flatnonzero((steps.time == 0) & index["opens"][steps.episode])

        cut = np.flatnonzero((steps.left == 1) & ~index["terminated"][steps.episode])
        self.successor = np.where(steps.left == 1, -1, np.arange(1, count + 1))
        self.successor[cut] = count + np.arange(len(cut))
        self.is_assumed = np.zeros(count, bool)
        if "assumed" in arrays:
            self.is_assumed[cut] = arrays["assumed"][steps.row[cut] + 1]
        self.rows = np.append(steps.row, steps.row[cut] + 1)
        self.time = np.append(steps.time, steps.time[cut] + 1)
        units = np.unique(episodes.units, return_inverse=True)[1]
        self.unit = units[np.append(steps.episode, steps.episode[cut])]
        self.num_units = int(units.max()) + 1
        self.fold = np.random.default_rng(seed).permutation(self.num_units)[self.unit] % FOLDS

        self.mask = episodes.mask(self.rows)
        self.project = project or _projection(episodes, self.rows)
        hashes, points = [], []
        for first in range(0, len(self.rows), _CHUNK):
            obs = episodes.obs(self.rows[first : first + _CHUNK])
            masks = [] if self.mask is None else [self.mask[first : first + _CHUNK]]
            hashes.append(layout.hash_rows(obs, *masks))
            points.append(self.project(obs))
        self._set_states(np.concatenate(hashes), np.concatenate(points))

    def _set_states(self, state: np.ndarray, point: np.ndarray) -> None:
        self.state, self.point = state, point
        self.is_table = len(np.unique(state)) <= max(len(self) / _STEPS_PER_CELL, 10)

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
        point = np.column_stack([self.point, components.astype(np.float32)])
        extended = copy.copy(self)
        extended._set_states(layout.hash_rows(self.state, memory.round(4)), point)
        return extended

    def __len__(self) -> int:
        return len(self.reward)

    def steps(self, outcome: np.ndarray) -> Rows:
        """Returns the steps in the form that the reward and propensity models take."""
        states = Rows(self.point, self.state, self.mask, fold=self.fold).take(slice(len(self)))
        return states._replace(action=self.action, outcome=outcome)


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
        # The last chunk is padded, so that one compiled program serves all of them.
        chunks = np.arange(0, len(obs), _CHUNK)[:, None] + np.arange(_CHUNK)
        parts = [multiply(matrix, obs.take(chunk, axis=0, mode="clip")) for chunk in chunks]
        return np.concatenate(parts)[: len(obs)]

    seen = projected(sample)
    # A rare flag would dwarf all else if it were scaled to a standard deviation of 1.
    centre, std = seen.mean(axis=0), np.maximum(seen.std(axis=0), 0.3)
    return lambda obs: ((projected(obs) - centre) / std).clip(-6, 6)
