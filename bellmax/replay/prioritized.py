"""The prioritized replay buffer (Schaul et al., 2016)."""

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
    """A replay buffer that samples steps in proportion to `(|error| + eps) ** alpha`.

    From Schaul et al. (2016), https://arxiv.org/abs/1511.05952.

    Args:
      spec: the task.
      capacity_steps: the number of steps to keep, over all environments.
      alpha: the exponent of the priorities; 0 samples uniformly.
      eps: added to each error, so that every step can be sampled.
      max_error: errors are clipped to this.
      uniform_share: the fraction of the samples that ignores the priorities.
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
        self._prioritized_rows = 0

    @classmethod
    def step_bytes(cls, spec: Spec) -> int:
        return super().step_bytes(spec) + 9  # A float64 priority, and its part of the sums.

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
          extras: further arrays to store with it, each [E, ...].
          priority: one number or [E]; by default the largest priority so far.
        """
        if priority is None:
            super().add(step, extras=extras)
            return
        given = np.broadcast_to(np.asarray(priority, np.float64), self.num_envs)
        SumTree(self.num_envs).update(np.arange(self.num_envs), given)  # Raises if one is invalid.
        super().add(step, extras=extras)
        self._prioritize_new_rows()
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
        """Samples one step from each of `batch_size` equal slices of the total priority.

        Args:
          batch_size: B.
          rng: the random number generator.
          batches: K, to sample that many batches at once.
          beta: the exponent of the importance weights, `(n P_i) ** -beta`. Each batch's weights
            are scaled to a maximum of 1.

        Returns:
          The slots, [B], and a `Batch` with weights. With `batches`, the leading axes are [K, B].
        """
        slots, weight = self._draw(batch_size, rng, batches=batches, beta=beta)
        return slots, self.get(slots)._replace(weight=weight)

    def _draw(
        self, batch_size: int, rng: np.random.Generator, *, batches: int | None, beta: float = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        shape = self._sample_shape(batch_size, batches)
        self._prioritize_new_rows()
        return self._sampler.draw(shape, rng, beta, len(self), self._slot_at)

    def update_priorities(self, slots: ArrayLike, errors: ArrayLike) -> None:
        """Sets the priorities of sampled steps.

        Args:
          slots: as `sample` returned them. Steps that have since been evicted are skipped.
          errors: their errors, such as the TD errors of an update, in the same shape.
        """
        slots, errors = np.ravel(slots), np.ravel(errors)
        oldest = self._slot_at(np.zeros(1, np.intp))
        stored = (slots - oldest) % self._slots < len(self)
        self._prioritize_new_rows()
        self._sampler.set_errors(slots[stored], errors[stored])

    def priorities(self, slots: ArrayLike) -> np.ndarray:
        """Returns the current priorities of `slots`."""
        self._prioritize_new_rows()
        return self._sampler.tree.get(slots)

    def clear(self) -> None:
        super().clear()
        self._sampler.clear()
        self._prioritized_rows = 0

    def snapshot(self) -> dict[str, Any]:
        priorities = self.priorities(self.slots())
        return super().snapshot() | {"priorities": priorities, "largest": self._sampler.largest}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        super().restore(snapshot)
        self._sampler.tree.update(self.slots(), snapshot["priorities"])
        self._sampler.largest = snapshot["largest"]
        self._prioritized_rows = self._added_rows

    def _prioritize_new_rows(self) -> None:
        """Sets the priorities of all steps added since the last call, and zeroes evicted ones."""
        added = self._added_rows
        if self._prioritized_rows == added:
            return
        # The rows after the newest step are the ones that the ring has just evicted.
        first = max(self._prioritized_rows, added - self._capacity_rows)
        slots = self._slots_of(range(first, added + self._stack))
        priorities = np.zeros(len(slots))
        priorities[: (added - first) * self.num_envs] = self._sampler.largest
        self._sampler.tree.update(slots, priorities)
        self._prioritized_rows = added
