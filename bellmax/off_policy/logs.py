"""Held-out episodes, with what the policy would have done in each of their states."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.datasets import Episodes, layout
from bellmax.hardware import device
from bellmax.networks import Scaler
from bellmax.networks.inputs import flat_features
from bellmax.off_policy.candidates import Choose

_DIMENSIONS = 128
_CHUNK = 512
_SCALER_STATES = 4096


@dataclasses.dataclass(kw_only=True)
class Logs:
    """N steps and S states. Step i starts in state i; the later states are where episodes were cut.

    Attributes:
      episode: each step's episode, [N].
      action: [N].
      reward: [N].
      propensity: the logged action's chance, or NaN, [N].
      successor: the state that follows, or -1 after a termination, [N].
      is_assumed: the episode went on, but its successor is only a copy of its state, [N].
      starts: the states that whole episodes begin in.
      choice: the policy's action in each state, or -1 if the data has no such action, [S].
      time: the steps before each state in its episode, [S].
      identity: equal for equal states, counted from 0, [S].
      point: a state's standardised features and the policy's best score there, [S, D].
      num_actions: A.
    """

    episode: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    propensity: np.ndarray
    successor: np.ndarray
    is_assumed: np.ndarray
    starts: np.ndarray
    choice: np.ndarray
    time: np.ndarray
    identity: np.ndarray
    point: np.ndarray
    num_actions: int

    @classmethod
    def of(cls, episodes: Episodes, choose: Choose) -> "Logs":
        """Asks for the policy's action in each state of `episodes`."""
        steps, index = episodes.locate(np.arange(episodes.steps)), episodes.index
        count, last = episodes.steps, steps.left == 1
        cut = np.flatnonzero(last & ~index["terminated"][steps.episode])
        successor = np.where(last, -1, np.arange(1, count + 1))
        successor[cut] = count + np.arange(len(cut))
        choice, hashes, point = _read_states(
            episodes, np.append(steps.row, steps.row[cut] + 1), choose
        )
        is_assumed = np.zeros(count, bool)
        if "assumed" in episodes.arrays:
            is_assumed[cut] = episodes.arrays["assumed"][steps.row[cut] + 1]
        given = episodes.arrays.get("propensity")
        return cls(
            episode=steps.episode,
            reward=episodes.arrays["reward"][steps.row].astype(np.float64),
            action=episodes.arrays["action"][steps.row],
            choice=choice,
            propensity=np.full(count, np.nan) if given is None else given[steps.row].astype(float),
            successor=successor,
            is_assumed=is_assumed,
            starts=np.flatnonzero((steps.time == 0) & index["opens"][steps.episode]),
            time=np.append(steps.time, steps.time[cut] + 1),
            identity=np.unique(hashes, return_inverse=True)[1],
            point=point,
            num_actions=episodes.spec.num_actions,
        )

    def __len__(self) -> int:
        return len(self.reward)

    @property
    def num_episodes(self) -> int:
        return int(self.episode[-1]) + 1

    @functools.cached_property
    def matches(self) -> np.ndarray:
        """Whether the policy would have taken the logged action, [N]."""
        return self.choice[: len(self)] == self.action


def _read_states(
    episodes: Episodes, rows: np.ndarray, choose: Choose
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The policy's choice in each state, the state's hash, and its point."""
    spec = episodes.spec
    sample = episodes.obs(rows[:: len(rows) // _SCALER_STATES + 1])
    scaler = jax.jit(Scaler.fit, static_argnums=0)(spec, sample)
    width = jax.eval_shape(lambda obs: flat_features(spec, obs), sample[:1]).shape[1]
    mixer = _mixer(width)

    @device.jit
    def project(mixer: Array, obs: Array) -> Array:
        return jnp.clip(flat_features(spec, obs, scaler), -5, 5) @ mixer

    found = []
    for first in range(0, len(rows), _CHUNK):
        chunk = rows.take(np.arange(first, first + _CHUNK), mode="clip")
        obs, mask = episodes.obs(chunk), episodes.mask(chunk)
        choice, score = choose(chunk)
        hashes = layout.hash_rows(obs) if mask is None else layout.hash_rows(obs, mask)
        found.append(
            (choice, hashes, np.asarray(project(mixer, obs)), score.astype(np.float32)[:, None])
        )
    choice, hashes, features, best = (
        np.concatenate(x)[: len(rows)] for x in zip(*found, strict=True)
    )
    features = features if width <= _DIMENSIONS else _standardise(features)
    return choice, hashes, np.append(features, _standardise(best), axis=1)


def _mixer(width: int) -> np.ndarray:
    """A fixed matrix that takes `width` numbers to a few, and roughly keeps distances."""
    if width <= _DIMENSIONS:
        return np.eye(width, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((width, _DIMENSIONS), np.float32)


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-6)
