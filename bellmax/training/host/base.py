"""What the loops whose batches come from the host have in common."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop


class HostedLoop(Loop):
    """A `Loop` that leaves the agent's state to an `Updater`."""

    _updater: Updater

    def _make_updater(
        self, shapes: Any, size_flag: str, needs: Mapping[str, float], *, wants_errors: bool
    ) -> None:
        kind = OverlappingUpdater if self.config.overlap else Updater
        self._updater = kind(
            self.learner, self.schedule, seed=self.config.seed, wants_errors=wants_errors
        )
        self._updater.require_memory(shapes, size_flag, needs)
        self._updater.start()

    @property
    def _needs_calibration(self) -> bool:
        return not self.updates and self._updater.template.weights.scaler is not None

    def _calibrate(self, obs: np.ndarray) -> None:
        self._updater.set_state(jax.jit(self.learner.calibrate)(self.state, obs))

    @property
    def updates(self) -> int:
        return self._updater.updates

    @property
    def state(self) -> Any:
        return self._updater.state

    def check(self) -> None:
        self._updater.check()

    def _drain_updates(self) -> dict[str, float]:
        return self._updater.drain()

    def close(self) -> None:
        self._updater.close()
