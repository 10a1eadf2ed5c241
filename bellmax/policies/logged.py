"""Runs a policy on logged states, with its memory of each episode up to that state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bellmax.datasets import Bridge, Episodes
from bellmax.policies.policy import Policy

_CHUNK = 512


def predict_at(
    policy: Policy, episodes: Episodes, rows: np.ndarray, bridge: Bridge, fields: Sequence[str]
) -> dict[str, Any]:
    """Returns these `fields` of the policy's `Prediction` at some `rows` of `episodes`, by name.

    A policy's memory follows the logged steps, whatever the policy would have chosen.
    """
    wanted, order = np.unique(rows, return_inverse=True)
    has_memory = policy.learner.initial_memory(1) is not None
    spans = _episode_spans(episodes, wanted) if has_memory else np.stack([wanted, wanted], axis=1)
    size = min(_CHUNK, len(spans)) if has_memory else _CHUNK
    # Repeating the last span fills the last chunk, so the network compiles for only one shape.
    chunks = np.pad(spans, [(0, -len(spans) % size), (0, 0)], "edge").reshape(-1, size, 2)
    found: dict[str, np.ndarray] = {}
    for chunk in chunks:
        (first, last), memory = chunk.T, None
        for step in range((last - first).max() + 1):
            now = np.minimum(first + step, last)
            obs, mask = bridge.obs(episodes.obs(now)), bridge.mask(episodes.mask(now))
            new = policy.predict_packed(obs, mask=mask, memory=memory, values="q_values" in fields)
            if has_memory:
                memory = policy.remember(episodes.arrays["reward"][now], new.memory)
            indices = wanted.searchsorted(now)
            is_wanted = wanted[indices] == first + step
            for name in fields:
                if (values := vars(new)[name]) is not None:
                    if name not in found:
                        found[name] = np.empty((len(wanted), *values.shape[1:]), values.dtype)
                    found[name][indices[is_wanted]] = values[is_wanted]
    return {name: found[name][order] if name in found else None for name in fields}


def _episode_spans(episodes: Episodes, wanted: np.ndarray) -> np.ndarray:
    """Pairs the first row of each episode with its last `wanted` row, shortest span first."""
    starts = np.sort(episodes.index["start"])
    first = starts[starts.searchsorted(wanted, "right") - 1]
    is_last = np.append(first[1:] != first[:-1], True)
    first, last = first[is_last], wanted[is_last]
    return np.stack([first, last], axis=1)[np.argsort(last - first)]
