"""Running an agent's update on batches from the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner
from bellmax.envs.base import derive_seed
from bellmax.errors import RunError
from bellmax.training import device, states
from bellmax.training.packing import Packed, Packing

_MOST_METRICS = 63  # A fixed size spares tracing the update twice to count them.


class Updater:
    """Owns an agent's state, and updates it `per_call` times in one compiled call.

    Metrics are summed on the device and fetched only when logged.

    Attributes:
      packed: the agent's state as `packing` joins it, once `start` or `restore` has made one.
      updates: how many have run.
    """

    packed: Packed

    def __init__(
        self,
        learner: Learner,
        *,
        seed: int,
        per_call: int,
        first_step: float,
        steps_per_update: float,
        wants_errors: bool = False,
    ) -> None:
        self.updates = 0
        self._learner, self._seed, self._per_call = learner, seed, per_call
        self._first_step, self._steps_per_update = first_step, steps_per_update
        self._wants_errors = wants_errors
        self._key_offset = derive_seed(seed, "update")
        self._drained_updates = 0
        self.template = jax.eval_shape(self._init, np.uint32(0))
        self.packing = Packing(self.template)

    @property
    def state(self) -> Any:
        """The agent's state. The next update donates its large arrays."""
        packed = Packed(np.asarray(self.packed.joined), self.packed.alone)
        return jax.tree.map(jnp.asarray, self.packing.unpack(packed))

    @state.setter
    def state(self, state: Any) -> None:
        packed = self.packing.pack_host(jax.device_get(state))
        self.packed = jax.tree.map(jnp.array, packed)

    def due_step(self, update: int) -> int:
        """The step count at which an update falls due. Its schedules are read there."""
        return int(self._first_step + (update + 1) * self._steps_per_update + 1e-6)

    def compile(self, batches: Any) -> int:
        """Compiles for the shapes of `batches` [per_call, ...]. Gives a call's bytes of scratch."""
        self._names: list[str] = []
        self._sums = jnp.zeros(_MOST_METRICS + 1)
        self._inputs = Packing((batches, self._clock()))
        lowered = device.jit(self._run, donate_argnums=(1, 2)).lower(
            *self.packing.template, self._sums, self._inputs.template
        )
        self._compiled = lowered.compile()
        usage = self._compiled.memory_analysis()
        return usage.temp_size_in_bytes if usage else 0

    def start(self) -> None:
        self.state = jax.jit(self._init)(np.uint32(derive_seed(self._seed, "init")))

    def run(self, batches: Any) -> np.ndarray | None:
        """Updates on `batches`, and gives their errors if those are wanted."""
        inputs = self._inputs.pack_host((batches, self._clock()))
        self.packed, self._sums, errors = self._compiled(*self.packed, self._sums, inputs)
        self.updates += self._per_call
        if errors is None:
            return None
        errors = np.asarray(errors)
        if not np.isfinite(errors).all():
            self.check()
            raise self._divergence("error", self.updates - 1)
        return errors

    def check(self) -> None:
        """Raises if a metric has stopped being finite."""
        good_updates, *sums = np.array(self._sums).tolist()
        bad = [
            name for name, total in zip(self._names, sums, strict=False) if not np.isfinite(total)
        ]
        if bad:
            name = "loss" if "loss" in bad else bad[0]
            raise self._divergence(name, self._drained_updates + int(good_updates))

    def drain(self) -> dict[str, float]:
        """The means of the metrics since the last call."""
        self.check()
        count, self._drained_updates = self.updates - self._drained_updates, self.updates
        sums, self._sums = np.array(self._sums), jnp.array(np.zeros(self._sums.shape, np.float32))
        return {n: float(s) / count for n, s in zip(self._names, sums[1:], strict=False) if count}

    def snapshot(self) -> dict[str, Any]:
        """Refuses a state that is not finite, so that no such checkpoint is ever written."""
        self.check()
        state = states.to_plain(self.state)
        if not states.is_finite(state):
            raise self._divergence("network", self.updates - 1)
        return {
            "state": state,
            "updates": self.updates,
            "drained_updates": self._drained_updates,
            "sums": dict(zip(["", *self._names], np.array(self._sums).tolist(), strict=False)),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.state = states.from_plain(self.template, saved["state"])
        self.updates, self._drained_updates = saved["updates"], saved["drained_updates"]
        sums = np.zeros(self._sums.shape, np.float32)
        sums[: len(self._names) + 1] = [saved["sums"].get(name, 0) for name in ["", *self._names]]
        self._sums = jnp.array(sums)

    def _divergence(self, name: str, update: int) -> RunError:
        return RunError(
            f"The {name} became NaN or infinite in the update of step {self.due_step(update):,}. "
            "Try a lower --agent.optimizer.learning_rate or --agent.reward_scale."
        )

    def _clock(self) -> np.ndarray:
        """The key and step count of each update in the next call."""
        updates = range(self.updates, self.updates + self._per_call)
        return np.array([(self._key_offset + u, self.due_step(u)) for u in updates], np.uint32)

    def _init(self, word: Array) -> Any:
        return self._learner.init(device.key(word))

    def _run(self, joined: Array, alone: Any, sums: Array, inputs: Packed) -> tuple[Any, ...]:
        def one(carry: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (word, steps)) = carry, inputs
            result = self._learner.update(state, batch, device.key(word), steps.astype(jnp.int32))
            self._names = sorted(result.metrics)
            values = jnp.stack([result.metrics[name] for name in self._names])
            totals = sums[1:] + jnp.pad(values, (0, _MOST_METRICS - len(values)))
            # The first entry counts updates for as long as all is well, which dates a failure.
            sums = jnp.concatenate([sums[:1] + jnp.isfinite(totals).all(), totals])
            return (result.state, sums), result.errors if self._wants_errors else None

        carry = (self.packing.unpack(Packed(joined, alone)), sums)
        batches = self._inputs.unpack(inputs)
        if self._per_call == 1:
            (state, sums), errors = one(carry, jax.tree.map(lambda x: x[0], batches))
        else:
            (state, sums), errors = jax.lax.scan(one, carry, batches)
        return self.packing.pack(state), sums, errors
