"""The base class of `HostLoop` and `OfflineLoop`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.hardware import device
from bellmax.training.demonstrations import MixedSource
from bellmax.training.host.sources.base import HostSource
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Source
from bellmax.training.loop import Loop


class HostBatchLoop(Loop):
    """A `Loop` that samples from a `HostSource`, and leaves the agent's state to an `Updater`."""

    def _learn_from(self, source: HostSource, updater: Updater) -> None:
        """Adopts the two, and applies `--demos` and `--start_from`."""
        self._source, self._updater = source, updater
        self._batches: Source = MixedSource(source, self.demos.draw) if self.demos else source
        if self.config.start_from:
            updater.set_state(self._with_source_weights(self.state))

    def _fit_normalization(self) -> None:
        """Fits the normalization of observations and rewards, unless an inherited one fits."""
        if self._start_record:
            self._updater.set_state(self._with_own_reward_unit())
        if self._updater.template.weights.scaler is not None and not self._keeps_scaling:
            obs = self._source.observations()
            if self.demos:
                obs = np.concatenate([obs, self.demos.observations()])
            calibrate = device.jit(self.learner.calibrate, tuned=False)
            self._updater.set_state(calibrate(self.state, obs))

    @property
    def updates(self) -> int:
        return self._updater.updates

    @property
    def state(self) -> Any:
        return self._updater.state

    def _drain_updates(self) -> dict[str, float]:
        return self._updater.drain()

    def recent_observations(self) -> np.ndarray:
        return self._source.observations()

    def check(self) -> None:
        self._updater.check()

    def snapshot(self) -> dict[str, Any]:
        saved = {"rng": self._rng.bit_generator.state, "agent": self._updater.snapshot()}
        return saved | self._source.snapshot() | {"start": self._start_record}

    @property
    def tables(self) -> dict[str, Any]:
        return self._source.tables

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._rng.bit_generator.state = saved["rng"]
        self._start_record = saved.get("start")
        self._updater.restore(saved["agent"])
        self._source.restore(saved, load_table)
        return 0

    def close(self) -> None:
        self._updater.close()

    def release(self) -> None:
        del self._source, self._batches
