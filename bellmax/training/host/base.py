"""What the loops whose batches come from the host have in common."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import sizes, states
from bellmax.hardware import device, memory
from bellmax.training.demonstrations import MixedSource, mix
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.sources.base import HostSource
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Source
from bellmax.training.loop import Loop


class HostBatchLoop(Loop):
    """A `Loop` that draws from a `HostSource`, and leaves the agent's state to an `Updater`."""

    _source: HostSource

    def _start_source(self, other_needs: Mapping[str, float]) -> dict[str, float]:
        """Allocates the source, if it fits, and makes the updater. Gives the host's needs."""
        config, source = self.config, self._source
        memory.require(needs := {**source.needs, **other_needs})
        source.start()
        self._batches: Source = MixedSource(source, self._demos.draw) if self._demos else source
        self._updater = (OverlappingUpdater if config.overlap else Updater)(
            self.learner,
            self.schedule,
            seed=config.seed,
            wants_errors=source.wants_errors,
            numerics=config.numerics,
        )
        return needs

    def _start_updater(
        self,
        host_needs: Mapping[str, float],
        device_needs: Mapping[str, float] | None = None,
        *,
        compile: Callable[[Any], int] | None = None,
        compile_acting: Callable[[], int] | None = None,
        optional: bool = False,
    ) -> None:
        """Compiles the update, and allocates the agent's state once all is known to fit.

        Args:
          host_needs: bytes by the flags that set them.
          device_needs: those on the device, beyond the state and the batches.
          compile: from the shapes of a draw to the bytes of scratch; by default the updater's.
          compile_acting: gives the bytes of scratch that choosing actions takes.
          optional: as for `device.require_memory`.
        """
        updater, flag, cycle = self._updater, self._source.batch_flag, self.schedule.cycle
        if cycle > self.config.batch_size:
            flag = f"--updates_per_cycle or {flag}"
        batches = self._source.shapes(cycle)  # If None, the first call compiles.
        if self._demos:
            one = self._demos.windows(np.zeros((1, self._demos.batch_size), int))
            demos = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct((cycle, *x.shape[1:]), x.dtype), one
            )
            batches = jax.eval_shape(mix, batches, demos)
        needs = memory.add(
            device_needs or {},
            sizes.memory_needs(self.learner, updater.template),
            {flag: 2 * states.count_bytes(batches)},
        )
        device.require_memory(needs, host_needs, optional=optional)
        if batches is not None:
            scratch = {
                sizes.scratch_flags(self.learner, flag): (compile or updater.compile)(batches)
            }
            needs = memory.add(needs, scratch)
        if compile_acting:  # An update and the acting that is queued behind it both hold theirs.
            needs = memory.add(needs, {"--num_envs": compile_acting()})
        device.require_memory(needs, host_needs, optional=optional)
        updater.start()
        if self.config.start_from:
            updater.set_state(self._started(self.state))

    def _calibrate(self) -> None:
        """Fits the input scaling, if the agent has one and has not inherited it."""
        if self._updater.template.weights.scaler is not None and not self._keeps_scaling:
            obs = self._source.observations()
            if self._demos:
                obs = np.concatenate([obs, self._demos.observations()])
            calibrate = device.jit(self.learner.calibrate, tuned=False)
            self._updater.set_state(calibrate(self.state, obs))

    def recent_observations(self) -> np.ndarray:
        return self._source.observations()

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

    def release(self) -> None:
        del self._source, self._batches
