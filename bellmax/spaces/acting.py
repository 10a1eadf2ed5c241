"""Choosing actions under a mask. Exported policies include a copy of this file."""

from typing import Any

import numpy as np


def uniform_actions(draws: Any, choices: tuple[int, ...], mask: Any) -> Any:
    """Turns random numbers from [0, 1) into actions that are uniform over the legal ones.

    The arrays may be NumPy's or JAX's.

    Args:
      draws: [E]. With D action dimensions, give float64, or else one number for each, [D, E].
      choices: the number of choices in each action dimension, as in `Spec.choices`.
      mask: legal actions, [E, A], or None if all are.
    """
    if len(choices) == 1:
        return _uniform_choice(draws, choices[0], mask)
    index: Any = 0
    unused, start = draws, 0
    for number, size in enumerate(choices):
        legal = None if mask is None else mask[:, start : start + size]
        own = draws[number] if draws.ndim == 2 else unused
        index, start = index * size + _uniform_choice(own, size, legal), start + size
        unused = own * (size if legal is None else legal.sum(axis=-1)) % 1
    return index


def _uniform_choice(draws: Any, size: int, mask: Any) -> Any:
    if mask is None:
        return (draws * size).astype(np.int32)
    counts = mask.cumsum(axis=-1)
    thresholds = draws * counts[:, -1]
    return (counts > thresholds[:, None]).argmax(axis=-1)


def greedy_actions(scores: np.ndarray, mask: np.ndarray | None, draws: np.ndarray) -> np.ndarray:
    """Returns the legal action with the highest of `scores` [E, A]. `draws` [E] break ties."""
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    for row in scores.tolist():
        if row.count(max(row)) > 1:
            best = scores == scores.max(axis=1, keepdims=True)
            return _uniform_choice(draws, scores.shape[1], best)
    return scores.argmax(1)


def epsilon_greedy(
    actions: Any, explores: Any, draws: Any, choices: tuple[int, ...], mask: Any
) -> Any:
    """Replaces `actions` [E] with uniformly random legal ones wherever `explores` [E] is true.

    The arrays may be NumPy's or JAX's.
    """
    random_actions = uniform_actions(draws, choices, mask)
    return actions.__array_namespace__().where(explores, random_actions, actions)


def _best_actions(scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Flags the legal actions that share the highest of `scores` [B, A], even if those are NaN."""
    if mask is not None:
        scores = np.where(mask, scores, -np.inf)
    beaten = scores < scores.max(axis=1, keepdims=True)
    return ~beaten if mask is None else ~beaten & mask


def choose_actions(
    scores: np.ndarray,
    mask: np.ndarray | None,
    epsilon: float,
    draws: np.ndarray,
    choices: tuple[int, ...] = (),
) -> np.ndarray:
    """Chooses epsilon-greedy actions, with ties broken at random.

    Args:
      scores: [B, A].
      mask: legal actions, [B, A], or None if all are.
      epsilon: the probability of a uniformly random legal action.
      draws: random numbers from [0, 1), [2, B]. The first row decides which rows explore, and the
        second picks among the legal actions or the best ones.
      choices: as in `Spec.choices`. By default there is one action dimension.

    Returns:
      Action indices, [B].
    """
    choices, best, start = choices or (scores.shape[1],), [], 0
    for size in choices:
        own, start = slice(start, start + size), start + size
        best.append(_best_actions(scores[:, own], None if mask is None else mask[:, own]))
    greedy = uniform_actions(draws[1], choices, np.hstack(best))
    if not epsilon:
        return greedy
    return epsilon_greedy(greedy, draws[0] < epsilon, draws[1], choices, mask)


def action_probabilities(scores: np.ndarray, mask: np.ndarray | None, epsilon: float) -> np.ndarray:
    """Returns the probability that `choose_actions` takes each action, [B, A]."""
    best = _best_actions(scores, mask)
    legal = np.ones_like(best) if mask is None else mask
    greedy_share = (1 - epsilon) * best / best.sum(axis=1, keepdims=True)
    return greedy_share + epsilon * legal / legal.sum(axis=1, keepdims=True)
