"""What the loops whose batches come from the host have in common."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from bellmax.hardware import memory
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.sources import HostSource
from bellmax.training.host.updater import Updater
from bellmax.training.learning import learning_step
from bellmax.training.loop import Loop


class HostBatchLoop(Loop):
    """A `Loop` that draws from a `HostSource`, and leaves the agent's state to an `Updater`."""

    _source: HostSource

    def _start_learning(self, other_needs: Mapping[str, float]) -> None:
        """Allocates the source and the agent's state, once they are known to fit in memory."""
        source, needs = self._source, {**self._source.needs, **other_needs}
        memory.require(needs)
        source.start()
        kind = OverlappingUpdater if self.config.overlap else Updater
        self._updater = kind(
            self.learner, self.schedule, seed=self.config.seed, wants_errors=source.wants_errors
        )
        self._updater.require_memory(source.shapes(self.schedule.cycle), source.batch_flag, needs)
        self._updater.start()

    def _calibrate(self) -> None:
        """Fits the input scaling, if the agent has one."""
        if self._updater.template.weights.scaler is not None:
            obs = self._source.observations()
            self._updater.set_state(jax.jit(self.learner.calibrate)(self.state, obs))

    def _learn(self, count: int) -> None:
        """Runs `count` updates in one call."""
        learning_step(self._source, self._updater.run, self._rng, self.steps, count)

    def snapshot(self) -> dict[str, Any]:
        saved = {"rng": self._rng.bit_generator.state, "agent": self._updater.snapshot()}
        return saved | self._source.snapshot()

    @property
    def tables(self) -> dict[str, Any]:
        return self._source.tables

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._rng.bit_generator.state = saved["rng"]
        self._updater.restore(saved["agent"])
        self._source.restore(saved, load_table)
        return 0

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
