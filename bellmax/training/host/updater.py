"""Running an agent's update on batches from the host."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.agents import Learner, Weights, states
from bellmax.envs.base import derive_seed
from bellmax.hardware import device, memory, sharding
from bellmax.hardware.packing import Packed, Packing
from bellmax.structs import Batch
from bellmax.training import metrics
from bellmax.training.learning import Feedback, apply_update
from bellmax.training.schedule import UpdateSchedule


class Updater:
    """Owns an agent's state, and updates it several times in one compiled call.

    Attributes:
      acting: what to act with, once `start` or `restore` has made a state. See `weights_of`.
      acting_template: its shapes.
      updates: how many have run.
    """

    acting: Packed

    def __init__(
        self, learner: Learner, schedule: UpdateSchedule, *, seed: int, wants_errors: bool = False
    ) -> None:
        self.updates = 0
        self._learner, self._schedule, self._seed = learner, schedule, seed
        self._wants_errors = wants_errors
        self._whole = sharding.sharding()  # None on one device.
        self._key_offset = derive_seed(seed, "update")
        self._names: list[str] = []
        self._programs: dict[int, tuple[Packing, Any]] = {}  # By the number of updates in a call.
        self._metrics = metrics.UpdateMetrics(schedule, self._names)
        self._sums = self._place(metrics.zero_sums())
        self.template = jax.eval_shape(self._init, np.uint32(0))
        self.packing = Packing(self.template)
        self.acting_template = self.packing.template

    def weights_of(self, acting: Packed) -> Weights:
        return self.packing.unpack(acting).weights

    @property
    def state(self) -> Any:
        """The agent's state. The next update donates its large arrays."""
        self._wait()
        joined, alone = self._local()
        return jax.tree.map(jnp.asarray, self.packing.unpack(Packed(np.asarray(joined), alone)))

    def set_state(self, state: Any) -> None:
        self._packed = self._place(self.packing.pack_host(jax.device_get(state)))
        self.acting = self._local()

    def compile(self, batches: Any) -> int:
        """Compiles for the shapes of `batches` [K, ...]. Gives a call's bytes of scratch."""
        count = jax.tree.leaves(batches)[0].shape[0]
        inputs = Packing((batches, self._clock(count)))
        layouts: dict[str, Any] = {}
        if whole := self._whole:
            # A rollout's minibatches mix its environments, so every device needs all of it.
            large: Any = sharding.sharding(1) if isinstance(batches, Batch) else whole
            self._input_layout, given = large, (whole, whole, whole, Packed(whole, large))
            layouts = {"in_shardings": given, "out_shardings": whole}
        run = device.jit(functools.partial(self._run, inputs), donate_argnums=(1, 2), **layouts)
        lowered = run.lower(*self.packing.template, self._sums, inputs.template)
        self._programs[count] = inputs, lowered.compile()
        return device.scratch_bytes(self._programs[count][1])

    def require_memory(self, batches: Any, flag: str, others: Mapping[str, float]) -> None:
        """Compiles, and refuses a run that cannot fit before any of it is allocated.

        `flag` sets the size of `batches`, and `others` are the run's further bytes by flag.
        If `batches` is None, their shapes are not known yet, and the first call compiles.
        """
        needs = {**others, **states.memory_needs(self._learner, self.template)}
        needs[flag] = 2 * states.count_bytes(batches)
        memory.require(needs)
        if batches is not None:
            needs[flag] += self.compile(batches)
            memory.require(needs)

    def start(self) -> None:
        self.set_state(jax.jit(self._init)(np.uint32(derive_seed(self._seed, "init"))))

    def run(self, batches: Any, slots: np.ndarray | None = None) -> Feedback:
        """Runs an update on each of `batches` [K, ...], which were drawn from `slots`."""
        inputs, count = self._inputs(batches)
        self.updates += count
        feedback = self._call(inputs, count, slots)
        self.acting = self._local()
        return feedback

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
        count = len(jax.tree.leaves(batches)[0])
        if count not in self._programs:
            self.compile(batches)
        inputs = self._programs[count][0].pack_host((batches, self._clock(count)))
        if self._whole:
            alone = sharding.place(inputs.alone, self._input_layout)
            inputs = Packed(self._place(inputs.joined), alone)
        return inputs, count

    def _place(self, tree: Any) -> Any:
        return sharding.place(tree, self._whole) if self._whole else jax.tree.map(jnp.array, tree)

    def _local(self) -> Packed:
        return sharding.local(self._packed) if self._whole else self._packed

    def _call(self, inputs: Packed, count: int, slots: np.ndarray | None) -> Feedback:
        program = self._programs[count][1]
        self._packed, self._sums, errors, carry = program(*self._packed, self._sums, inputs)
        if errors is None:
            return Feedback(carry=carry)
        if not np.isfinite(errors := np.asarray(errors)).all():
            self._metrics.check(np.array(self._sums))
            raise self._metrics.divergence("error", self.updates - 1)
        return Feedback(slots, errors, carry)

    def _clock(self, count: int) -> np.ndarray:
        """The key and step count of each update in the next call."""
        updates = range(self.updates, self.updates + count)
        return np.array(
            [(self._key_offset + u, self._schedule.due_step(u)) for u in updates], np.uint32
        )

    def _init(self, word: Array) -> Any:
        return self._learner.init(keys.key(word))

    def _run(
        self, packing: Packing, joined: Array, alone: Any, sums: Array, inputs: Packed
    ) -> tuple[Any, ...]:
        def one(before: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (word, steps)) = before, inputs
            key, steps = keys.key(word), steps.astype(jnp.int32)
            state, sums, feedback = apply_update(
                self._learner, state, sums, batch, key, steps, self._names
            )
            return (state, sums), (feedback.errors if self._wants_errors else None, feedback.carry)

        before = (self.packing.unpack(Packed(joined, alone)), sums)
        batches = packing.unpack(inputs)
        if len(batches[1]) == 1:
            (state, sums), feedback = one(before, jax.tree.map(lambda x: x[0], batches))
        else:
            (state, sums), feedback = jax.lax.scan(one, before, batches)
        return self.packing.pack(state), sums, *feedback
