"""Priorities and importance weights (Schaul et al., 2016), for every kind of storage."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.sum_tree import SumTree
from bellmax.structs import AnyArray

FIRST_PRIORITY = 1.0  # Of new steps, until a larger one has been seen.


class Priorities(NamedTuple):
    """A step is drawn in proportion to `(|error| + eps) ** alpha`."""

    alpha: float
    eps: float

    def of(self, errors: AnyArray) -> AnyArray:
        """The priorities of NumPy or JAX `errors`."""
        return (abs(errors) + self.eps) ** self.alpha


def largest_so_far(priorities: AnyArray, largest: AnyArray) -> AnyArray:
    """The priority at which new steps enter, once `priorities` have been set."""
    return priorities.max(initial=largest)


def importance_weights(priorities: AnyArray, beta: AnyArray) -> AnyArray:
    """`(n P_i) ** -beta` over its largest value on the last axis, which is the batch."""
    return (priorities.min(axis=-1, keepdims=True) / priorities) ** beta


class PrioritySampler:
    """Draws slots by their priorities, on the host.

    Attributes:
      tree: each slot's priority, which is 0 at first.
      largest: the largest that has been set.
    """

    def __init__(self, slots: int, priorities: Priorities) -> None:
        self.tree = SumTree(slots)
        self.largest = FIRST_PRIORITY
        self._priorities = priorities

    def draw(
        self, shape: tuple[int, ...], rng: np.random.Generator, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots and importance weights of `shape`, stratified along the last axis."""
        masses = rng.random(shape)
        masses += np.arange(shape[-1])
        masses *= self.tree.total / shape[-1]
        slots = self.tree.find(masses)
        return slots, importance_weights(self.tree.get(slots), beta).astype(np.float32)

    def set_errors(self, slots: np.ndarray, errors: ArrayLike) -> None:
        self.set_priorities(slots, self._priorities.of(np.asarray(errors, np.float64)))

    def set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.tree.update(slots, priorities)
        self.largest = float(largest_so_far(priorities, self.largest))

    def clear(self) -> None:
        self.tree.clear()
        self.largest = FIRST_PRIORITY
