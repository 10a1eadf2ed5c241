"""Choosing actions under a mask. Exported policies carry a copy of this file."""

from typing import Any

import numpy as np


def uniform_actions(draws: Any, num_actions: int, mask: Any) -> Any:
    """Turns numbers from [0, 1), [E], into actions that are uniform over the legal ones.

    The arrays may be NumPy's or JAX's.
    """
    if mask is None:
        return (draws * num_actions).astype(np.int32)
    counts = mask.cumsum(axis=-1)
    thresholds = draws * counts[:, -1]
    return (counts > thresholds[:, None]).argmax(axis=-1)


def greedy_actions(scores: np.ndarray, mask: np.ndarray | None, draws: np.ndarray) -> np.ndarray:
    """The legal action with the highest of `scores` [E, A]. `draws` [E] break ties."""
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    rows = scores.tolist()
    if all(row.count(max(row)) == 1 for row in rows):
        return scores.argmax(axis=1)
    best = scores == scores.max(axis=1, keepdims=True)
    return uniform_actions(draws, scores.shape[1], best)


def epsilon_greedy(actions: Any, explores: Any, draws: Any, num_actions: int, mask: Any) -> Any:
    """`actions` [E], with a uniformly random legal one wherever an environment `explores` [E].

    The arrays may be NumPy's or JAX's.
    """
    random_actions = uniform_actions(draws, num_actions, mask)
    return actions.__array_namespace__().where(explores, random_actions, actions)
