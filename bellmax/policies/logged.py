"""What a policy would choose in logged states, with its memory of each episode so far."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import Bridge, Episodes
from bellmax.policies.policy import Policy
from bellmax.policies.prediction import Prediction

_CHUNK = 512


class Greedy(NamedTuple):
    """A policy's best action in each of S states.

    Attributes:
      number: the policy's own number for it, [S].
      memory: what the policy remembers there, [S, M], or None.
    """

    number: np.ndarray
    memory: np.ndarray | None


def greedy_at(policy: Policy, episodes: Episodes, rows: np.ndarray, bridge: Bridge) -> Greedy:
    """At some `rows` of `episodes`. A memory follows what was logged, not what the policy chose."""
    found = predict_at(policy, episodes, rows, bridge, ("indices", "memory"))
    return Greedy(found["indices"], found["memory"])


def predict_at(
    policy: Policy, episodes: Episodes, rows: np.ndarray, bridge: Bridge, fields: Sequence[str]
) -> dict[str, Any]:
    """These `fields` of the policy's `Prediction` at some `rows` of `episodes`, by name."""

    def predict(rows: np.ndarray, memory: np.ndarray | None) -> Prediction:
        obs, mask = bridge.obs(episodes.obs(rows)), bridge.mask(episodes.mask(rows))
        return policy.predict_packed(obs, mask=mask, memory=memory, values="q_values" in fields)

    def one_by_one() -> Iterator[tuple[np.ndarray, Prediction]]:
        for chunk in _chunks(rows, _CHUNK):
            yield chunk, predict(chunk, None)

    def in_order() -> Iterator[tuple[np.ndarray, Prediction]]:
        starts = np.sort(episodes.index["start"])
        own, lasts = starts.searchsorted(rows, "right") - 1, starts.copy()
        np.maximum.at(lasts, own, rows)
        wanted = np.unique(own)
        wanted = wanted[np.argsort(lasts[wanted] - starts[wanted])]
        for chunk in _chunks(wanted, min(_CHUNK, len(wanted))):
            now, memory = starts[chunk], None
            while (is_open := now <= lasts[chunk]).any():
                current = np.minimum(now, lasts[chunk])
                found = predict(current, memory)
                yield np.where(is_open, now, -1), found
                memory = policy.remember(episodes.arrays["reward"][current], found.memory)
                now = now + 1

    has_memory = policy.learner.initial_memory(1) is not None
    visited, pieces = [], []
    for chunk, found in in_order() if has_memory else one_by_one():
        visited.append(chunk[chunk >= 0])
        own = {name: getattr(found, name) for name in fields}
        pieces.append({name: x[chunk >= 0] for name, x in own.items() if x is not None})
    order = (every := np.concatenate(visited)).argsort()
    places = order[every[order].searchsorted(rows)]
    joined = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    return dict.fromkeys(fields) | {name: column[places] for name, column in joined.items()}


def _chunks(values: np.ndarray, size: int) -> np.ndarray:
    """In rows of `size`. The last is repeated, so that the network compiles for one shape."""
    return np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
