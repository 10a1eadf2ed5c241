"""A learner's `init` and `update`, compiled for batches from the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.agents import Learner
from bellmax.hardware import device, sharding
from bellmax.hardware.packing import Packed, Packing
from bellmax.structs import Batch
from bellmax.training import metrics
from bellmax.training.learning import apply_update


class UpdateCall(NamedTuple):
    """Several updates in one compiled call.

    Attributes:
      run: from (*packed state, sums, packed inputs) to (packed state, sums, errors, carry).
      inputs: packs the batches [K, ...], and each update's key and step count, [K, 2].
      layout: on several devices, how the large inputs are split.
    """

    run: Any
    inputs: Packing
    layout: Any


class Programs:
    """The compiled functions of one learner. They hold no state of a run.

    Attributes:
      init: a fresh state from a uint32.
      template: its shapes.
      packing: packs a state.
      names: the order of the metrics in their sums, once an update has been compiled.
    """

    def __init__(self, learner: Learner, *, wants_errors: bool) -> None:
        self._learner, self._wants_errors = learner, wants_errors
        self.init = jax.jit(lambda word: learner.init(keys.key(word)))
        self.template = self.init.eval_shape(np.uint32(0))
        self.packing = Packing(self.template)
        self.names: list[str] = []

    def compile(self, batches: Any) -> UpdateCall:
        """The call for the shapes of `batches` [K, ...]."""
        count = jax.tree.leaves(batches)[0].shape[0]
        inputs = Packing((batches, np.zeros((count, 2), np.uint32)))
        large: Any = None
        layouts: dict[str, Any] = {}
        if whole := sharding.sharding():
            # A rollout's minibatches mix its environments, so every device needs all of it.
            large = sharding.sharding(1) if isinstance(batches, Batch) else whole
            given = (whole, whole, whole, Packed(whole, large))
            layouts = {"in_shardings": given, "out_shardings": whole}
        run = device.jit(functools.partial(self._run, inputs), donate_argnums=(1, 2), **layouts)
        lowered = run.lower(*self.packing.template, metrics.zero_sums(), inputs.template)
        return UpdateCall(lowered.compile(), inputs, large)

    def _run(
        self, packing: Packing, joined: Array, alone: Any, sums: Array, inputs: Packed
    ) -> tuple[Any, ...]:
        def one(before: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (word, steps)) = before, inputs
            key, steps = keys.key(word), steps.astype(jnp.int32)
            state, sums, feedback = apply_update(
                self._learner, state, sums, batch, key, steps, self.names
            )
            return (state, sums), (feedback.errors if self._wants_errors else None, feedback.carry)

        before = (self.packing.unpack(Packed(joined, alone)), sums)
        batches = packing.unpack(inputs)
        if len(batches[1]) == 1:
            (state, sums), feedback = one(before, jax.tree.map(lambda x: x[0], batches))
        else:
            (state, sums), feedback = jax.lax.scan(one, before, batches)
        return self.packing.pack(state), sums, *feedback
