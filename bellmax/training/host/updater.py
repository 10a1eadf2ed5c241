"""Runs an agent's updates on batches from the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents import Learner, Weights, states
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import device, sharding
from bellmax.hardware.packing import Packed
from bellmax.spaces.steps import AnyArray
from bellmax.training import metrics
from bellmax.training.host.programs import Programs, UpdateCall, Updated
from bellmax.training.learning import Feedback
from bellmax.training.schedule import UpdateSchedule


class Updater:
    """Owns an agent's state, and runs several updates in one compiled call.

    Attributes:
      acting: the packed arrays to act with, from which `weights_of` takes the weights.
      acting_template: their shapes.
      updates: the number of updates so far.
    """

    acting: Packed
    _acts_with_a_copy = False

    def __init__(
        self,
        learner: Learner,
        schedule: UpdateSchedule,
        *,
        seed: int,
        wants_errors: bool = False,
        numerics: device.Numerics = device.EXACT,
    ) -> None:
        self.updates = 0
        self.programs = Programs(
            learner,
            numerics=numerics,
            wants_errors=wants_errors,
            wants_weights=self._acts_with_a_copy,
        )
        self.template, self.packing = self.programs.template, self.programs.packing
        self.acting_template = self.packing.template
        self._schedule, self._seed, self._first_seed = schedule, seed, derive_seed(seed, "update")
        self._replicated = sharding.sharding()  # None on one device.
        self._calls: dict[int, UpdateCall] = {}  # By their number of updates.
        self._metrics = metrics.UpdateMetrics(schedule, self.programs.names)
        self._sums = self._to_devices(metrics.zero_sums())

    def run(self, batches: Any, slots: np.ndarray | None, count: int) -> Feedback:
        """Runs an update on each of the `count` batches, which were sampled from `slots`."""
        call = self._calls.get(count) or self.compile(batches)
        updated = call.run(*self._packed, self._sums, call.pack((batches, self._clock(count))))
        self.updates += count
        self.acting = sharding.local(updated.packed) if self._replicated else updated.packed
        return self._keep(updated, slots)

    def _clock(self, count: int) -> np.ndarray:
        """Returns the seed and the step count of each of the next updates, [count, 2]."""
        updates = range(self.updates, self.updates + count)
        clock = [(self._first_seed + index, self._schedule.due_step(index)) for index in updates]
        return np.array(clock, np.uint32)

    def _keep(self, updated: Updated, slots: np.ndarray | None) -> Feedback:
        self._packed, self._sums = updated.packed, updated.sums
        if updated.errors is None:
            return Feedback(carry=updated.carry)
        return Feedback(slots, self._fetch_errors(updated), updated.carry)

    def _fetch_errors(self, updated: Updated) -> np.ndarray:
        errors = np.asarray(updated.errors)
        if not np.isfinite(errors).all():
            self._metrics.check(np.array(self._sums))
            raise self._metrics.divergence("error", self.updates - 1)
        return errors

    def begin_call(self, count: int) -> tuple[Packed, AnyArray, np.ndarray]:
        """Returns the state, sums and clock, for a caller that runs `programs.update` itself."""
        clock = self._clock(count)
        self.updates += count
        return self._packed, self._sums, clock

    def end_call(self, updated: Updated, slots: np.ndarray | None) -> Feedback:
        """Takes the result of such a call, which must have run on one device."""
        self.acting = updated.packed
        return self._keep(updated, slots)

    def compile(self, batches: Any) -> UpdateCall:
        """Compiles the call for the shapes of `batches`, [K, ...]."""
        call = self._calls[jax.tree.leaves(batches)[0].shape[0]] = self.programs.compile(batches)
        return call

    def start(self) -> None:
        """Allocates a fresh state."""
        self.set_state(self.programs.init(np.uint32(derive_seed(self._seed, "init"))))

    def weights_of(self, acting: Packed) -> Weights:
        return self.packing.unpack(acting).weights

    @property
    def state(self) -> Any:
        """The agent's state. The next update donates its large arrays."""
        self._wait()
        joined, alone = self._local(self._packed)
        return jax.device_put(self.packing.unpack(Packed(np.asarray(joined), alone)))

    def set_state(self, state: Any) -> None:
        self._packed = self._to_devices(self.packing.pack_host(jax.device_get(state)))
        self.acting = self._local(self._packed)

    def check(self) -> None:
        self._wait()
        self._metrics.check(np.array(self._sums))

    def drain(self) -> dict[str, float]:
        self._wait()
        means = self._metrics.drain(np.array(self._sums), self.updates)
        self._sums = self._to_devices(metrics.zero_sums())
        return means

    def snapshot(self) -> dict[str, Any]:
        return self._metrics.snapshot(self.state, np.array(self._sums), self.updates)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.set_state(states.from_plain(self.template, saved["state"]))
        self.updates, self._sums = saved["updates"], self._to_devices(self._metrics.restore(saved))

    def close(self) -> None:
        """Ends the thread of a subclass that has one."""

    def _wait(self) -> None:
        """Waits for the updates that a subclass runs in the background."""

    def _to_devices(self, tree: Any) -> Any:
        if self._replicated:
            return sharding.place(tree, self._replicated)
        return jax.tree.map(jnp.array, tree)

    def _local(self, tree: Any) -> Any:
        """Returns one device's copy of replicated arrays."""
        return sharding.local(tree) if self._replicated else tree
