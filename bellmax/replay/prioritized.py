"""Prioritized replay (Schaul et al., 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.ring import Replay
from bellmax.replay.sum_tree import SumTree
from bellmax.spec import Spec
from bellmax.structs import Batch, Transition


def priorities_of(errors: ArrayLike, alpha: float, eps: float) -> np.ndarray:
    return (np.abs(np.asarray(errors, np.float64).ravel()) + eps) ** alpha


def draw(
    tree: SumTree, shape: tuple[int, ...], rng: np.random.Generator, beta: float
) -> tuple[np.ndarray, np.ndarray]:
    """Leaves and importance weights of `shape`, stratified along the last axis."""
    masses = rng.random(shape)
    masses += np.arange(shape[-1])
    masses *= tree.total / shape[-1]
    slots = tree.find(masses)
    priorities = tree.get(slots)
    return slots, ((priorities.min(axis=-1, keepdims=True) / priorities) ** beta).astype(np.float32)


class PrioritizedReplay(Replay):
    """A replay that draws steps in proportion to `(|error| + eps) ** alpha`.

    Takes the arguments of `Replay` too.
    """

    def __init__(
        self,
        spec: Spec,
        capacity_steps: int,
        *,
        alpha: float = 0.6,
        eps: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(spec, capacity_steps, **options)
        self._alpha, self._eps = alpha, eps
        self._tree = SumTree(self._slots)
        self._largest = 1.0
        self._entered_rows = 0

    @classmethod
    def step_bytes(cls, spec: Spec) -> int:
        return super().step_bytes(spec) + 18

    def add(self, step: Transition, *, priority: ArrayLike | None = None) -> None:
        """Stores a step at the largest priority so far, or at `priority`, one or [E]."""
        if priority is None:
            super().add(step)
            return
        given = np.broadcast_to(np.asarray(priority, np.float64), self.num_envs)
        SumTree(self.num_envs).update(np.arange(self.num_envs), given)  # Refuses bad ones first.
        super().add(step)
        self._set(self._slots_of(range(self._added_rows - 1, self._added_rows)), given)

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        *,
        batches: int | None = None,
        beta: float = 1.0,
    ) -> tuple[np.ndarray, Batch]:
        """Stratified batches, weighted by `(n P_i) ** -beta` over the batch's largest."""
        if not self._added_rows:
            raise ValueError("The replay is empty: add steps before sampling.")
        self._enter_new_rows()
        shape = (batch_size,) if batches is None else (batches, batch_size)
        slots, weight = draw(self._tree, shape, rng, beta)
        return slots, self.get(slots)._replace(weight=weight)

    def update_priorities(self, slots: ArrayLike, errors: ArrayLike) -> None:
        """Sets the priorities of sampled slots from their errors."""
        slots = np.asarray(slots).ravel()
        priorities = priorities_of(errors, self._alpha, self._eps)
        # A step that was dropped since it was sampled must not come back.
        stored = (slots - self._slot_at(np.zeros(1, np.intp))) % self._slots < len(self)
        self._set(slots[stored], priorities[stored])

    def priorities(self, slots: ArrayLike) -> np.ndarray:
        """The current priorities of `slots`."""
        self._enter_new_rows()
        return self._tree.get(slots)

    def clear(self) -> None:
        super().clear()
        self._tree.clear()
        self._largest = 1.0
        self._entered_rows = 0

    def snapshot(self) -> dict[str, Any]:
        priorities = self.priorities(self.slots())
        return super().snapshot() | {"priorities": priorities, "largest": self._largest}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        super().restore(snapshot)
        self._tree.update(self.slots(), snapshot["priorities"])
        self._largest = snapshot["largest"]
        self._entered_rows = self._added_rows

    def _set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self._enter_new_rows()
        self._tree.update(slots, priorities)
        self._largest = float(priorities.max(initial=self._largest))

    def _enter_new_rows(self) -> None:
        """Gives new steps their priority and dropped ones none, in one update for many adds."""
        added = self._added_rows
        if self._entered_rows == added:
            return
        # The rows after the newest step are the ones that the ring has just dropped.
        first = max(self._entered_rows, added - self._capacity_rows)
        slots = self._slots_of(range(first, added + self._stack))
        priorities = np.zeros(len(slots))
        priorities[: (added - first) * self.num_envs] = self._largest
        self._tree.update(slots, priorities)
        self._entered_rows = added
