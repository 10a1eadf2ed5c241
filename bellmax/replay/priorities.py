"""Priorities and importance weights (Schaul et al., 2016), for replay buffers and data sets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.sum_tree import SumTree
from bellmax.spaces.steps import AnyArray

FIRST_PRIORITY = 1.0  # The priority of new steps, until a larger one has been set.


class Priorities(NamedTuple):
    """Turns errors into priorities: `(min(|error|, max_error) + eps) ** alpha`.

    A fraction `uniform_share` of the samples ignores the priorities.
    """

    alpha: float
    eps: float
    max_error: float | None = None
    uniform_share: float = 0.0

    def of(self, errors: AnyArray) -> AnyArray:
        """Computes the priorities of NumPy or JAX `errors`."""
        sizes = abs(errors) if self.max_error is None else abs(errors).clip(max=self.max_error)
        return (sizes + self.eps) ** self.alpha

    def with_uniform(self, priorities: AnyArray, mean: AnyArray) -> AnyArray:
        """Mixes in the `mean` priority, so the result is proportional to the probability."""
        return (1 - self.uniform_share) * priorities + self.uniform_share * mean


def largest_so_far(priorities: AnyArray, largest: AnyArray) -> AnyArray:
    """Returns the priority that new steps get, after `priorities` have been set."""
    return priorities.max(initial=largest)


def importance_weights(priorities: AnyArray, beta: AnyArray) -> AnyArray:
    """Computes `(n P_i) ** -beta`, divided by its largest value in the batch (the last axis)."""
    return (priorities.min(axis=-1, keepdims=True) / priorities) ** beta


class PrioritySampler:
    """Samples slots in proportion to their priorities, on the host.

    Attributes:
      tree: each slot's priority, which is 0 at first.
      largest: the largest priority that has been set.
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
        """Samples slots and importance weights of `shape`, stratified along the last axis.

        There are `count` stored steps, and `slot_at(i)` is the slot of the i-th oldest.
        """
        masses = rng.random(shape)
        masses += np.arange(shape[-1])
        masses *= self.tree.total / shape[-1]
        slots = self.tree.find(masses)
        if share := self._priorities.uniform_share:
            any_slots = slot_at(rng.integers(count, size=shape))
            slots = np.where(rng.random(shape) < share, any_slots, slots)
            mean = self.tree.total / count
            priorities = self._priorities.with_uniform(self.tree.get(slots), mean)
        else:
            priorities = self.tree.get(slots)
        return slots, importance_weights(priorities, beta).astype(np.float32)

    def set_errors(self, slots: np.ndarray, errors: ArrayLike) -> None:
        self.set_priorities(slots, self._priorities.of(np.asarray(errors, np.float64)))

    def set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.tree.update(slots, priorities)
        self.largest = float(largest_so_far(priorities, self.largest))

    def clear(self) -> None:
        self.tree.clear()
        self.largest = FIRST_PRIORITY
