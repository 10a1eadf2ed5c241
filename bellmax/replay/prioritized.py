"""Prioritized replay (Schaul et al., 2016)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.priorities import Priorities, PrioritySampler
from bellmax.replay.ring import Replay
from bellmax.replay.sum_tree import SumTree
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch, Transition


class PrioritizedReplay(Replay):
    """A replay that draws steps in proportion to `(|error| + eps) ** alpha`.

    From Schaul et al. (2016), https://arxiv.org/abs/1511.05952.

    Args:
      spec: the task.
      capacity_steps: steps kept over all environments.
      alpha: the exponent of the priorities; 0 draws uniformly.
      eps: added to each error, so that no step is left out.
      max_error: larger errors count as this one.
      uniform_share: this share of the draws ignores the priorities.
      **options: the other arguments of `Replay`.
    """

    def __init__(
        self,
        spec: Spec,
        capacity_steps: int,
        *,
        alpha: float = 0.6,
        eps: float = 1e-3,
        max_error: float | None = None,
        uniform_share: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(spec, capacity_steps, **options)
        priorities = Priorities(alpha, eps, max_error, uniform_share)
        self._sampler = PrioritySampler(self._slots, priorities)
        self._entered_rows = 0

    @classmethod
    def step_bytes(cls, spec: Spec) -> int:
        return super().step_bytes(spec) + 9

    def add(
        self,
        step: Transition,
        *,
        extras: Mapping[str, ArrayLike] | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """Stores one step of every environment.

        Args:
          step: the transition, as in `Replay.add`.
          extras: the arrays that are kept beside it, each [E, ...].
          priority: one number or [E]; by default the largest priority so far.
        """
        if priority is None:
            super().add(step, extras=extras)
            return
        given = np.broadcast_to(np.asarray(priority, np.float64), self.num_envs)
        SumTree(self.num_envs).update(np.arange(self.num_envs), given)  # Refuses bad ones first.
        super().add(step, extras=extras)
        self._enter_new_rows()
        newest = self._slots_of(range(self._added_rows - 1, self._added_rows))
        self._sampler.set_priorities(newest, given)

    def sample(
        self,
        batch_size: int,
        rng: np.random.Generator,
        *,
        batches: int | None = None,
        beta: float = 1.0,
    ) -> tuple[np.ndarray, Batch]:
        """Draws one step from each of `batch_size` equal slices of the total priority.

        Args:
          batch_size: B.
          rng: the source of randomness.
          batches: K, to draw that many batches at once.
          beta: the exponent of the importance weights, `(n P_i) ** -beta` over the batch's largest.

        Returns:
          The slots, [B], and their weighted windows. With `batches`, both begin with [K, B].
        """
        slots, weight = self._draw(batch_size, rng, batches=batches, beta=beta)
        return slots, self.get(slots)._replace(weight=weight)

    def _draw(
        self, batch_size: int, rng: np.random.Generator, *, batches: int | None, beta: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = self._sample_shape(batch_size, batches)
        self._enter_new_rows()
        return self._sampler.draw(shape, rng, beta, len(self), self._slot_at)

    def update_priorities(self, slots: ArrayLike, errors: ArrayLike) -> None:
        """Sets the priorities of sampled steps.

        Args:
          slots: as `sample` gave them. Steps that have been dropped since are skipped.
          errors: their errors, such as an update's `errors`, in the same shape.
        """
        slots, errors = np.ravel(slots), np.ravel(errors)
        oldest = self._slot_at(np.zeros(1, np.intp))
        stored = (slots - oldest) % self._slots < len(self)
        self._enter_new_rows()
        self._sampler.set_errors(slots[stored], errors[stored])

    def priorities(self, slots: ArrayLike) -> np.ndarray:
        """The current priorities of `slots`."""
        self._enter_new_rows()
        return self._sampler.tree.get(slots)

    def clear(self) -> None:
        super().clear()
        self._sampler.clear()
        self._entered_rows = 0

    def snapshot(self) -> dict[str, Any]:
        priorities = self.priorities(self.slots())
        return super().snapshot() | {"priorities": priorities, "largest": self._sampler.largest}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        super().restore(snapshot)
        self._sampler.tree.update(self.slots(), snapshot["priorities"])
        self._sampler.largest = snapshot["largest"]
        self._entered_rows = self._added_rows

    def _enter_new_rows(self) -> None:
        """Gives new steps their priority and dropped ones none, in one update for many adds."""
        added = self._added_rows
        if self._entered_rows == added:
            return
        # The rows after the newest step are the ones that the ring has just dropped.
        first = max(self._entered_rows, added - self._capacity_rows)
        slots = self._slots_of(range(first, added + self._stack))
        priorities = np.zeros(len(slots))
        priorities[: (added - first) * self.num_envs] = self._sampler.largest
        self._sampler.tree.update(slots, priorities)
        self._entered_rows = added
