"""Held-out episodes, with what the policy would have done in each of their states."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.datasets import Bridge, Episodes, layout
from bellmax.networks import Scaler
from bellmax.networks.inputs import flat_features
from bellmax.training import device
from bellmax.training.policy import Policy

_DIMENSIONS = 24
_CHUNK = 512
_SCALER_STATES = 4096


@dataclasses.dataclass(kw_only=True)
class Logs:
    """N steps and S states. Step i starts in state i; the later states are where episodes were cut.

    Attributes:
      episode: each step's episode, [N].
      reward: [N].
      matches: whether the policy would have taken the logged action, [N].
      propensity: the logged action's chance, or NaN, [N].
      successor: the state that follows, or -1 after a termination, [N].
      starts: the states that whole episodes begin in.
      time: the steps before each state in its episode, [S].
      identity: equal for equal states, counted from 0, [S].
      point: where a state lies, in terms of its features and the policy's view of it, [S, D].
      num_actions: A.
    """

    episode: np.ndarray
    reward: np.ndarray
    matches: np.ndarray
    propensity: np.ndarray
    successor: np.ndarray
    starts: np.ndarray
    time: np.ndarray
    identity: np.ndarray
    point: np.ndarray
    num_actions: int

    @classmethod
    def of(cls, episodes: Episodes, policy: Policy, bridge: Bridge) -> "Logs":
        steps, index = episodes.locate(np.arange(episodes.steps)), episodes.index
        count, last = episodes.steps, steps.left == 1
        cut = np.flatnonzero(last & ~index["terminated"][steps.episode])
        successor = np.where(last, -1, np.arange(1, count + 1))
        successor[cut] = count + np.arange(len(cut))
        choice, hashes, point = _read_states(
            episodes, np.append(steps.row, steps.row[cut] + 1), policy, bridge
        )
        given = episodes.arrays.get("propensity")
        return cls(
            episode=steps.episode,
            reward=episodes.arrays["reward"][steps.row].astype(np.float64),
            matches=bridge.actions[choice[:count]] == episodes.arrays["action"][steps.row],
            propensity=np.full(count, np.nan) if given is None else given[steps.row].astype(float),
            successor=successor,
            starts=np.flatnonzero((steps.time == 0) & index["opens"][steps.episode]),
            time=np.append(steps.time, steps.time[cut] + 1),
            identity=np.unique(hashes, return_inverse=True)[1],
            point=point,
            num_actions=episodes.spec.num_actions,
        )

    def __len__(self) -> int:
        return len(self.reward)


def _read_states(
    episodes: Episodes, rows: np.ndarray, policy: Policy, bridge: Bridge
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The policy's choice in each state, the state's hash, and its point."""
    spec, learner = episodes.spec, policy._learner
    sample = episodes.obs(rows[:: len(rows) // _SCALER_STATES + 1])
    scaler = jax.jit(Scaler.fit, static_argnums=0)(spec, sample)
    width = jax.eval_shape(lambda obs: flat_features(spec, obs), sample[:1]).shape[1]
    mixer = _mixer(width)

    @device.jit
    def view(weights: Any, mixer: Array, own: Array, theirs: Array) -> tuple[Array, Array]:
        features = jnp.clip(flat_features(spec, own, scaler), -5, 5)
        return learner.scores(weights, theirs), features @ mixer

    found, actions = [], _mixer(learner.spec.num_actions)
    for first in range(0, len(rows), _CHUNK):
        chunk = rows.take(np.arange(first, first + _CHUNK), mode="clip")
        obs, mask = episodes.obs(chunk), episodes.mask(chunk)
        scores, features = jax.device_get(view(policy.weights, mixer, obs, bridge.obs(obs)))
        legal = bridge.mask(mask)
        scores = scores if legal is None else np.where(legal, scores, -np.inf)
        hashes = layout.hash_rows(obs) if mask is None else layout.hash_rows(obs, mask)
        found.append((scores.argmax(axis=1), hashes, features, scores.max(axis=1, keepdims=True)))
    choice, hashes, features, best = (
        np.concatenate(x)[: len(rows)] for x in zip(*found, strict=True)
    )
    parts = (_spread(features, 1), _spread(best, 0.7), _spread(actions[choice], 0.5))
    return choice, hashes, np.concatenate(parts, axis=1)


def _mixer(width: int) -> np.ndarray:
    """A fixed matrix that takes `width` numbers to a few, and roughly keeps distances."""
    if width <= _DIMENSIONS:
        return np.eye(width, dtype=np.float32)
    return np.random.default_rng(0).standard_normal((width, _DIMENSIONS), np.float32)


def _spread(points: np.ndarray, size: float) -> np.ndarray:
    """Centred, with a root mean square length of `size`."""
    centred = points - points.mean(axis=0)
    return centred * np.float32(size / (np.sqrt((centred**2).sum(axis=1).mean()) + 1e-20))
