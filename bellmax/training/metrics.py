"""The metrics of updates: summed on the device, and fetched only when they are logged."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import states
from bellmax.errors import RunError
from bellmax.training.schedule import UpdateSchedule

_SIZE = 32  # A fixed size spares tracing the update twice to count its metrics.


def zero_sums() -> np.ndarray:
    return np.zeros(_SIZE, np.float32)


def add(sums: Array, metrics: Mapping[str, Array], names: list[str]) -> Array:
    """Adds one update's metrics under `jit`, and puts their order into `names`."""
    names[:] = sorted(metrics)
    if len(names) >= _SIZE:
        raise ValueError(f"An update may give at most {_SIZE - 1} metrics, not {len(names)}.")
    totals = sums + jnp.pad(
        jnp.stack([metrics[name] for name in names]), (1, _SIZE - 1 - len(names))
    )
    # The first entry counts updates for as long as all is well, which dates a failure.
    return totals + (jnp.arange(_SIZE) == 0) * jnp.isfinite(totals).all()


class UpdateMetrics:
    """Reads one run's sums. `updates` is always the number that the run has done."""

    def __init__(self, schedule: UpdateSchedule, names: list[str]) -> None:
        self._schedule, self._names = schedule, names
        self._drained_updates = 0

    def check(self, sums: np.ndarray) -> None:
        """Raises if a metric has stopped being finite."""
        bad = [name for name, total in self._totals(sums).items() if not np.isfinite(total)]
        if bad:
            name = "loss" if "loss" in bad else bad[0]
            raise self.divergence(name, self._drained_updates + int(sums[0]))

    def drain(self, sums: np.ndarray, updates: int) -> dict[str, float]:
        """The means since the last call. The caller then starts the sums afresh."""
        self.check(sums)
        count, self._drained_updates = updates - self._drained_updates, updates
        return {name: total / count for name, total in self._totals(sums).items() if count}

    def snapshot(self, state: Any, sums: np.ndarray, updates: int) -> dict[str, Any]:
        """Refuses a state that is not finite, so that no such checkpoint is ever written."""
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
        """Gives the sums of a snapshot."""
        if not self._names:  # No update has been traced yet.
            self._names[:] = sorted(name for name in saved["sums"] if name)
        self._drained_updates, sums = saved["drained_updates"], zero_sums()
        sums[: len(self._names) + 1] = [saved["sums"].get(name, 0) for name in ["", *self._names]]
        return sums

    def divergence(self, name: str, update: int) -> RunError:
        return RunError(
            f"The {name} became NaN or infinite in the update of step "
            f"{self._schedule.due_step(update):,}. Try a lower --agent.optimizer.learning_rate or "
            "--agent.reward_scale."
        )

    def _totals(self, sums: np.ndarray) -> dict[str, float]:
        return dict(zip(self._names, sums[1:].tolist(), strict=False))
