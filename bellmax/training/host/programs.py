"""Compiles a learner's `init` and `update` for batches from the host."""

import functools
from collections.abc import Callable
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


class Updated(NamedTuple):
    """The result of K updates."""

    packed: Packed  # The agent's state.
    sums: Array  # The running sums of the metrics.
    errors: Array | None  # [K, B], if they are wanted for priorities.
    carry: Any  # What a rollout passes on to the next one.
    weights: Packed | None  # A copy that the next call does not donate, if one is wanted.


class UpdateCall(NamedTuple):
    """A compiled call that runs K updates."""

    run: Any  # Maps (*packed state, sums, packed inputs) to `Updated`.
    pack: Callable[[Any], Packed]  # Packs the batches, [K, ...], and the clock, [K, 2].
    scratch_bytes: int


class Programs:
    """The compiled functions of one learner. They hold no state of a run.

    Attributes:
      init: makes a fresh state from a uint32 seed.
      template: the shapes of a state.
      packing: packs a state.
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
        self.init = device.jit(lambda seed: learner.init(keys.key(seed)), tuned=False)
        self.template = self.init.eval_shape(np.uint32(0))
        self.packing = Packing(self.template)
        self.names: list[str] = []

    @functools.cached_property
    def weights_packing(self) -> Packing:
        return Packing(self.template.weights)

    def compile(self, batches: Any) -> UpdateCall:
        count = jax.tree.leaves(batches)[0].shape[0]
        inputs = Packing((batches, np.zeros((count, 2), np.uint32)))
        pack: Callable[[Any], Packed] = inputs.pack_host
        layouts: dict[str, Any] = {}
        if replicated := sharding.sharding():
            # A rollout's minibatches mix its environments, so every device needs all of it.
            large: Any = sharding.sharding(1) if isinstance(batches, Batch) else replicated
            arguments = replicated, replicated, replicated, Packed(replicated, large)
            layouts = {"in_shardings": arguments, "out_shardings": replicated}

            def pack(tree: Any) -> Packed:
                joined, alone = inputs.pack_host(tree)
                return Packed(sharding.place(joined, replicated), sharding.place(alone, large))

        def update(joined: Array, alone: Any, sums: Array, packed: Packed) -> Updated:
            return self.update(joined, alone, sums, *inputs.unpack(packed))

        jitted = device.jit(update, numerics=self._numerics, donate_argnums=(1, 2), **layouts)
        run = jitted.lower(*self.packing.template, metrics.zero_sums(), inputs.template).compile()
        return UpdateCall(run, pack, device.prepare_scratch(run))

    def update(self, joined: Array, alone: Any, sums: Array, batches: Any, clock: Array) -> Updated:
        """Under `jit`, runs an update on each batch, with the seed and step count in `clock`."""

        def one(before: tuple[Any, Array], inputs: tuple[Any, Array]) -> tuple[Any, Any]:
            (state, sums), (batch, (seed, steps)) = before, inputs
            key, steps = keys.key(seed), steps.astype(jnp.int32)
            result = self._learner.update(state, sharding.split_batch(batch), key, steps)
            sums = metrics.add(sums, result.metrics, self.names)
            errors = result.errors if self._wants_errors else None
            return (result.state, sums), (errors, result.carry)

        before = self.packing.unpack(Packed(joined, alone)), sums
        if len(clock) == 1:
            after, (errors, carry) = one(before, jax.tree.map(lambda x: x[0], (batches, clock)))
        else:
            after, (errors, carry) = jax.lax.scan(one, before, (batches, clock))
        state, sums = after
        weights = self.weights_packing.pack(state.weights) if self._wants_weights else None
        return Updated(self.packing.pack(state), sums, errors, carry, weights)
