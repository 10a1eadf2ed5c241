"""Choosing actions under a mask. Exported policies carry a copy of this file."""

from typing import Any

import numpy as np


def greedy_actions(scores: np.ndarray, mask: np.ndarray | None, draws: np.ndarray) -> np.ndarray:
    """The legal action with the highest of `scores` [E, A]. `draws` [E] break ties."""
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    rows = scores.tolist()
    if all(row.count(max(row)) == 1 for row in rows):
        return scores.argmax(axis=1)
    return uniform_actions(draws, scores.shape[1], scores == scores.max(axis=1, keepdims=True))


def uniform_actions(draws: Any, num_actions: int, mask: Any) -> Any:
    """Turns numbers from [0, 1), [E], into actions that are uniform over the legal ones."""
    if mask is None:
        return (draws * num_actions).astype(np.int32)
    counts = mask.cumsum(axis=-1)
    return (counts > (draws * counts[:, -1])[:, None]).argmax(axis=-1)
