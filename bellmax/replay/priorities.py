"""Priorities and importance weights (Schaul et al., 2016), for every kind of storage."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.sum_tree import SumTree
from bellmax.spaces.steps import AnyArray

FIRST_PRIORITY = 1.0  # Of new steps, until a larger one has been seen.


class Priorities(NamedTuple):
    """A step is drawn in proportion to `(min(|error|, max_error) + eps) ** alpha`.

    A `uniform_share` of the draws ignores that.
    """

    alpha: float
    eps: float
    max_error: float | None = None
    uniform_share: float = 0.0

    def of(self, errors: AnyArray) -> AnyArray:
        """The priorities of NumPy or JAX `errors`."""
        sizes = abs(errors) if self.max_error is None else abs(errors).clip(max=self.max_error)
        return (sizes + self.eps) ** self.alpha

    def with_uniform(self, priorities: AnyArray, mean: AnyArray) -> AnyArray:
        """In proportion to the chances of being drawn either way, given the `mean` priority."""
        return (1 - self.uniform_share) * priorities + self.uniform_share * mean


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
        self,
        shape: tuple[int, ...],
        rng: np.random.Generator,
        beta: float,
        count: int,
        slot_at: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots and importance weights of `shape`, stratified along the last axis.

        There are `count` steps, and `slot_at` gives their slots from their ranks.
        """
        masses = rng.random(shape)
        masses += np.arange(shape[-1])
        masses *= self.tree.total / shape[-1]
        slots = self.tree.find(masses)
        if share := self._priorities.uniform_share:
            any_slots = slot_at(rng.integers(count, size=shape))
            slots = np.where(rng.random(shape) < share, any_slots, slots)
        chances = self.tree.get(slots)
        if share:
            chances = self._priorities.with_uniform(chances, self.tree.total / count)
        return slots, importance_weights(chances, beta).astype(np.float32)

    def set_errors(self, slots: np.ndarray, errors: ArrayLike) -> None:
        self.set_priorities(slots, self._priorities.of(np.asarray(errors, np.float64)))

    def set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.tree.update(slots, priorities)
        self.largest = float(largest_so_far(priorities, self.largest))

    def clear(self) -> None:
        self.tree.clear()
        self.largest = FIRST_PRIORITY
