"""Running an agent's update on batches from the host."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys, memory
from bellmax.agents import Learner
from bellmax.envs.base import derive_seed
from bellmax.training import device, meter, states
from bellmax.training.pace import Pace
from bellmax.training.packing import Packed, Packing


class Updater:
    """Owns an agent's state, and updates it several times in one compiled call.

    Attributes:
      packed: the agent's state as `packing` joins it, once `start` or `restore` has made one.
      updates: how many have run.
    """

    packed: Packed

    def __init__(
        self, learner: Learner, pace: Pace, *, seed: int, wants_errors: bool = False
    ) -> None:
        self.updates = 0
        self._learner, self._pace, self._seed = learner, pace, seed
        self._wants_errors = wants_errors
        self._key_offset = derive_seed(seed, "update")
        self._names: list[str] = []
        self._programs: dict[int, tuple[Packing, Any]] = {}  # By the number of updates in a call.
        self._meter = meter.Meter(pace, self._names)
        self._sums = jnp.array(meter.zero_sums())
        self.template = jax.eval_shape(self._init, np.uint32(0))
        self.packing = Packing(self.template)

    @property
    def state(self) -> Any:
        """The agent's state. The next update donates its large arrays."""
        packed = Packed(np.asarray(self.packed.joined), self.packed.alone)
        return jax.tree.map(jnp.asarray, self.packing.unpack(packed))

    @state.setter
    def state(self, state: Any) -> None:
        self.packed = jax.tree.map(jnp.array, self.packing.pack_host(jax.device_get(state)))

    def compile(self, batches: Any) -> int:
        """Compiles for the shapes of `batches` [K, ...]. Gives a call's bytes of scratch."""
        count = jax.tree.leaves(batches)[0].shape[0]
        inputs = Packing((batches, self._clock(count)))
        lowered = device.jit(functools.partial(self._run, inputs), donate_argnums=(1, 2)).lower(
            *self.packing.template, self._sums, inputs.template
        )
        self._programs[count] = inputs, lowered.compile()
        return device.scratch_bytes(self._programs[count][1])

    def require_memory(self, batches: Any, flag: str, others: Mapping[str, float]) -> None:
        """Compiles, and refuses a run that cannot fit before any of it is allocated.

        `flag` sets the size of `batches`, and `others` are the run's further bytes by flag.
        """
        needs = {**others, **states.memory_needs(self._learner, self.template)}
        needs[flag] = 2 * states.count_bytes(batches)
        memory.require(needs)
        needs[flag] += self.compile(batches)
        memory.require(needs)

    def start(self) -> None:
        self.state = jax.jit(self._init)(np.uint32(derive_seed(self._seed, "init")))

    def run(self, batches: Any, count: int = 1) -> tuple[Any, Any]:
        """Runs `count` updates on `batches`. Gives their errors, if wanted, and the carry."""
        if count not in self._programs:
            self.compile(batches)
        packing, program = self._programs[count]
        inputs = packing.pack_host((batches, self._clock(count)))
        self.packed, self._sums, errors, carry = program(*self.packed, self._sums, inputs)
        self.updates += count
        if errors is not None:
            errors = np.asarray(errors)
            if not np.isfinite(errors).all():
                self.check()
                raise self._meter.divergence("error", self.updates - 1)
        return errors, carry

    def check(self) -> None:
        self._meter.check(np.array(self._sums))

    def drain(self) -> dict[str, float]:
        means = self._meter.drain(np.array(self._sums), self.updates)
        self._sums = jnp.array(meter.zero_sums())
        return means

    def snapshot(self) -> dict[str, Any]:
        return self._meter.snapshot(self.state, np.array(self._sums), self.updates)

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.state = states.from_plain(self.template, saved["state"])
        self.updates, self._sums = saved["updates"], jnp.array(self._meter.restore(saved))

    def _clock(self, count: int) -> np.ndarray:
        """The key and step count of each update in the next call."""
        updates = range(self.updates, self.updates + count)
        return np.array(
            [(self._key_offset + u, self._pace.due_step(u)) for u in updates], np.uint32
        )

    def _init(self, word: Array) -> Any:
        return self._learner.init(keys.key(word))

    def _run(
        self, packing: Packing, joined: Array, alone: Any, sums: Array, inputs: Packed
    ) -> tuple[Any, ...]:
        def one(before: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (word, steps)) = before, inputs
            result = self._learner.update(state, batch, keys.key(word), steps.astype(jnp.int32))
            sums = meter.add(sums, result.metrics, self._names)
            return (result.state, sums), (
                result.errors if self._wants_errors else None,
                result.carry,
            )

        before = (self.packing.unpack(Packed(joined, alone)), sums)
        batches = packing.unpack(inputs)
        if len(batches[1]) == 1:
            (state, sums), feedback = one(before, jax.tree.map(lambda x: x[0], batches))
        else:
            (state, sums), feedback = jax.lax.scan(one, before, batches)
        return self.packing.pack(state), sums, *feedback
