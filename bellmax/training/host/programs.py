"""A learner's `init` and `update`, compiled for batches from the host."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner
from bellmax.hardware import device, keys, sharding
from bellmax.hardware.packing import Packed, Packing
from bellmax.spaces.steps import Batch
from bellmax.training import metrics
from bellmax.training.learning import apply_update


class Updated(NamedTuple):
    """What K updates leave.

    Attributes:
      packed: the state.
      sums: those of the metrics.
      errors: [K, B], if they are wanted.
      carry: the last update's, for a rollout.
      weights: a packed copy, which the next call does not donate, if one is wanted.
    """

    packed: Packed
    sums: Array
    errors: Array | None
    carry: Any
    weights: Packed | None


class UpdateCall(NamedTuple):
    """Several updates in one compiled call.

    Attributes:
      run: from (*packed state, sums, packed inputs) to `Updated`.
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
      weights_packing: packs its weights.
      names: the order of the metrics in their sums, once an update has been compiled.
    """

    def __init__(
        self,
        learner: Learner,
        *,
        numerics: device.Numerics,
        wants_errors: bool,
        wants_weights: bool,
    ) -> None:
        self._learner, self._numerics = learner, numerics
        self._wants_errors, self._wants_weights = wants_errors, wants_weights
        self.init = device.jit(lambda word: learner.init(keys.key(word)), tuned=False)
        self.template = self.init.eval_shape(np.uint32(0))
        self.packing = Packing(self.template)
        self.names: list[str] = []

    @functools.cached_property
    def weights_packing(self) -> Packing:
        return Packing(self.template.weights)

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

        def update(joined: Array, alone: Any, sums: Array, packed: Packed) -> Updated:
            return self.update(joined, alone, sums, *inputs.unpack(packed))

        run = device.jit(update, numerics=self._numerics, donate_argnums=(1, 2), **layouts)
        lowered = run.lower(*self.packing.template, metrics.zero_sums(), inputs.template)
        return UpdateCall(lowered.compile(), inputs, large)

    def update(self, joined: Array, alone: Any, sums: Array, batches: Any, clock: Array) -> Updated:
        """Under `jit`: an update on each of `batches`, with the key and step count in `clock`."""

        def one(before: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (word, steps)) = before, inputs
            key, steps = keys.key(word), steps.astype(jnp.int32)
            state, sums, feedback = apply_update(
                self._learner, state, sums, batch, key, steps, self.names
            )
            return (state, sums), (feedback.errors if self._wants_errors else None, feedback.carry)

        before = (self.packing.unpack(Packed(joined, alone)), sums)
        if len(clock) == 1:
            (state, sums), feedback = one(before, jax.tree.map(lambda x: x[0], (batches, clock)))
        else:
            (state, sums), feedback = jax.lax.scan(one, before, (batches, clock))
        errors, carry = feedback
        weights = self.weights_packing.pack(state.weights) if self._wants_weights else None
        return Updated(self.packing.pack(state), sums, errors, carry, weights)
