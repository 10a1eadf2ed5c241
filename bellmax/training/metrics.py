"""Sums the updates' metrics on the device, and fetches them only when they are logged."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import states
from bellmax.errors import RunError, warn_of_skipped
from bellmax.training.schedule import UpdateSchedule

_SIZE = 32  # With a fixed size, the update need not be traced just to count its metrics.


class NonFiniteError(RunError):
    """An invalid number may have reached the weights, which were healthy before step `steps`."""

    def __init__(self, message: str, steps: int = 0) -> None:
        super().__init__(message)
        self.steps = steps


def zero_sums() -> np.ndarray:
    return np.zeros(_SIZE, np.float32)


def add(sums: Array, metrics: Mapping[str, Array], names: list[str]) -> Array:
    """Under `jit`, adds one update's metrics to `sums`, and writes their order into `names`."""
    names[:] = sorted(metrics)
    if len(names) >= _SIZE:
        raise ValueError(f"An update may give at most {_SIZE - 1} metrics, not {len(names)}.")
    values = jnp.stack([metrics[name] for name in names])
    totals = sums + jnp.pad(values, (1, _SIZE - 1 - len(names)))
    # The first entry counts updates while the loss is finite, which tells when a run diverged.
    loss = totals[names.index("loss") + 1] if "loss" in names else totals
    return totals + (jnp.arange(_SIZE) == 0) * jnp.isfinite(loss).all()


class UpdateMetrics:
    """Reads one run's sums. The methods' `updates` is the run's total number of updates."""

    def __init__(self, schedule: UpdateSchedule, names: list[str]) -> None:
        self._schedule, self._names = schedule, names
        self._drained_updates = 0

    def check(self, sums: np.ndarray) -> None:
        """Raises RunError if the loss is NaN or infinite. Without one, every metric counts."""
        totals = self._totals(sums)
        for name in ["loss"] if "loss" in totals else totals:
            if not math.isfinite(totals[name]):
                raise self.divergence(name, self._drained_updates + int(sums[0]))

    def drain(self, sums: np.ndarray, updates: int) -> dict[str, float]:
        """Returns the means since the last call. The caller must then reset the sums to zero."""
        self.check(sums)
        count, self._drained_updates = updates - self._drained_updates, updates
        means = {name: total / count for name, total in self._totals(sums).items() if count}
        for name in [name for name, mean in means.items() if not math.isfinite(mean)]:
            warn_of_skipped(f"non-finite values of the metric {name!r}", str(means.pop(name)))
        return means

    def snapshot(self, state: Any, sums: np.ndarray, updates: int) -> dict[str, Any]:
        """Returns the agent's part of a checkpoint. Raises RunError if it is not finite."""
        self.check(sums)
        plain = states.to_plain(state)
        if not states.is_finite(plain):
            raise self.divergence("network", updates - 1)
        return {
            "state": plain,
            "updates": updates,
            "drained_updates": self._drained_updates,
            "sums": {"": float(sums[0]), **self._totals(sums)},
        }

    def restore(self, saved: Mapping[str, Any]) -> np.ndarray:
        """Restores a snapshot, and returns its sums."""
        if not self._names:  # No update has been traced yet.
            self._names[:] = sorted(name for name in saved["sums"] if name)
        self._drained_updates, sums = saved["drained_updates"], zero_sums()
        sums[: len(self._names) + 1] = [saved["sums"].get(name, 0) for name in ["", *self._names]]
        return sums

    def divergence(self, name: str, update: int) -> NonFiniteError:
        steps = int(self._schedule.due_step(update))
        return NonFiniteError(
            f"The {name} became NaN or infinite in the update of step {steps:,}. Try a lower "
            "--agent.optimizer.learning_rate or --agent.reward_scale.",
            steps,
        )

    def _totals(self, sums: np.ndarray) -> dict[str, float]:
        return dict(zip(self._names, sums[1:].tolist(), strict=False))
