"""Running an agent's update on batches from the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.agents import Learner, Weights, states
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import device, sharding
from bellmax.hardware.packing import Packed
from bellmax.spaces.steps import AnyArray, Batch
from bellmax.training import metrics
from bellmax.training.host.programs import Programs, UpdateCall, Updated
from bellmax.training.learning import Feedback
from bellmax.training.schedule import UpdateSchedule


class Updater:
    """Owns an agent's state, and updates it several times in one compiled call.

    Attributes:
      acting: what to act with, once `start` or `restore` has made a state. See `weights_of`.
      acting_template: its shapes.
      updates: how many have run.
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
        self._schedule, self._seed = schedule, seed
        self._whole = sharding.sharding()  # None on one device.
        self._key_offset = derive_seed(seed, "update")
        self.programs = Programs(
            learner,
            numerics=numerics,
            wants_errors=wants_errors,
            wants_weights=self._acts_with_a_copy,
        )
        self._calls: dict[int, UpdateCall] = {}  # By their number of updates.
        self._metrics = metrics.UpdateMetrics(schedule, self.programs.names)
        self._sums = self._place(metrics.zero_sums())
        self.template, self.packing = self.programs.template, self.programs.packing
        self.acting_template = self.packing.template

    def weights_of(self, acting: Packed) -> Weights:
        return self.packing.unpack(acting).weights

    @property
    def state(self) -> Any:
        """The agent's state. The next update donates its large arrays."""
        self._wait()
        joined, alone = self._own_copy(self._packed)
        return jax.device_put(self.packing.unpack(Packed(np.asarray(joined), alone)))

    def set_state(self, state: Any) -> None:
        self._packed = self._place(self.packing.pack_host(jax.device_get(state)))
        self.acting = self._own_copy(self._packed)

    def compile(self, batches: Any) -> int:
        """Compiles for the shapes of `batches` [K, ...]. Gives a call's bytes of scratch."""
        count = _count(batches)
        self._calls[count] = self.programs.compile(batches)
        return device.prepare_scratch(self._calls[count].run)

    def start(self) -> None:
        self.set_state(self.programs.init(np.uint32(derive_seed(self._seed, "init"))))

    def run(self, batches: Any, slots: np.ndarray | None = None) -> Feedback:
        """Runs an update on each of `batches` [K, ...], which were drawn from `slots`."""
        inputs, count = self._inputs(batches)
        self.updates += count
        return self.end_call(self._call(inputs, count), slots)

    def begin_call(self, batches: Any) -> tuple[Packed, AnyArray, np.ndarray]:
        """For a caller that runs `programs.update` itself: the state, the sums and the clock."""
        clock = self._clock(count := _count(batches))
        self.updates += count
        return self._packed, self._sums, clock

    def end_call(self, updated: Updated, slots: np.ndarray | None) -> Feedback:
        """Takes the result of the updates on batches from `slots`."""
        feedback = self._keep(updated, slots)
        self.acting = self._own_copy(self._packed)
        return feedback

    def catch_up(self) -> None:
        """Makes `acting` what it will be after the next `run`, where that is known already."""

    def check(self) -> None:
        self._wait()
        self._metrics.check(np.array(self._sums))

    def drain(self) -> dict[str, float]:
        self._wait()
        means = self._metrics.drain(np.array(self._sums), self.updates)
        self._sums = self._place(metrics.zero_sums())
        return means

    def snapshot(self) -> dict[str, Any]:
        return self._metrics.snapshot(self.state, np.array(self._sums), self.updates)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.set_state(states.from_plain(self.template, saved["state"]))
        self.updates, self._sums = saved["updates"], self._place(self._metrics.restore(saved))

    def close(self) -> None:
        """Ends any thread."""

    def _wait(self) -> None:
        """Returns once no update is under way."""

    def _inputs(self, batches: Any) -> tuple[Packed, int]:
        """The arguments of a call, and its number of updates."""
        count = _count(batches)
        if count not in self._calls:
            self.compile(batches)
        inputs = self._calls[count].inputs.pack_host((batches, self._clock(count)))
        if self._whole:
            alone = sharding.place(inputs.alone, self._calls[count].layout)
            inputs = Packed(self._place(inputs.joined), alone)
        return inputs, count

    def _place(self, tree: Any) -> Any:
        return sharding.place(tree, self._whole) if self._whole else jax.tree.map(jnp.array, tree)

    def _own_copy(self, tree: Any) -> Any:
        """Of arrays that are whole on every device, those on this host's first."""
        return sharding.local(tree) if self._whole else tree

    def _call(self, inputs: Packed, count: int) -> Updated:
        return self._calls[count].run(*self._packed, self._sums, inputs)

    def _keep(self, updated: Updated, slots: np.ndarray | None) -> Feedback:
        self._packed, self._sums, carry = updated.packed, updated.sums, updated.carry
        if updated.errors is None:
            return Feedback(carry=carry)
        if not np.isfinite(errors := np.asarray(updated.errors)).all():
            self._metrics.check(np.array(self._sums))
            raise self._metrics.divergence("error", self.updates - 1)
        return Feedback(slots, errors, carry)

    def _clock(self, count: int) -> np.ndarray:
        """The key and step count of each update in the next call."""
        updates = range(self.updates, self.updates + count)
        return np.array(
            [(self._key_offset + u, self._schedule.due_step(u)) for u in updates], np.uint32
        )


def _count(batches: Any) -> int:
    """K, of batches or of their shapes."""
    first = batches.action if isinstance(batches, Batch) else jax.tree.leaves(batches)[0]
    return first.shape[0]
