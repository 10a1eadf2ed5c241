"""Recurrent layers, and the others of the recurrent actor-critic."""

from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.networks.inputs import Inputs
from bellmax.networks.torsos import Torso, encode


class GRU(nn.Module):
    """A gated recurrent unit (Cho et al., 2014) over whole segments.

    The same function as Flax's `GRUCell`, but the inputs of all steps are projected at once, and
    the three gates share one matrix product per step.

    Attributes:
      span_steps: the units begin with time constants from 2 up to this (Tallec and Ollivier, 2018).
      fills_blank: a state of zeros keeps nothing, so even slow units take in the first input.
    """

    size: int
    span_steps: int = 2
    fills_blank: bool = False

    @nn.compact
    def __call__(
        self, inputs: Array, memory: Array, done: Array, restart: Array | float = 0
    ) -> Array:
        """The state after each of `inputs` [T, E, F]: [T, E, H].

        `memory` [E, H] precedes the first, and `restart` any step after one that is `done` [T, E].
        """
        chex.assert_shape(memory, (inputs.shape[1], self.size))
        chex.assert_shape(done, inputs.shape[:2])
        projected = nn.Dense(3 * self.size, bias_init=self._gate_biases, name="inputs")(inputs)
        init = nn.initializers.variance_scaling(1, "fan_in", "uniform")
        kernel = self.param("kernel", init, (self.size, 3 * self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))

        def step(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            x, h = jnp.split(given[0], 3, axis=-1), jnp.split(state @ kernel, 3, axis=-1)
            reset, keep = nn.sigmoid(x[0] + h[0]), nn.sigmoid(x[1] + h[1])
            if self.fills_blank:
                keep *= (state != 0).any(axis=1, keepdims=True)
            state = keep * state + (1 - keep) * nn.tanh(x[2] + reset * (h[2] + bias))
            return jnp.where(given[1][:, None], restart, state), state

        if len(inputs) == 1:
            return step(memory, (projected[0], done[0]))[1][None]
        return jax.lax.scan(step, memory, (projected, done))[1]

    @nn.nowrap
    def _gate_biases(self, key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
        keep = np.log(np.geomspace(1, self.span_steps - 1, self.size))
        return jnp.zeros(shape, dtype).at[self.size : 2 * self.size].set(keep)


class Core(nn.Module):
    """A torso and then, unless `memory_size` is None, a GRU."""

    torso: Torso
    memory_size: int | None

    @nn.compact
    def forward(
        self, inputs: Inputs, memory: Array | None, done: Array, *, train: bool
    ) -> tuple[Array, Array]:
        """From T * E observations and `done` [T, E]: outputs [T, E, H], and features [T * E, F]."""
        x, torso = encode(self.torso, inputs, train=train)
        features = torso.dense(x, torso.sizes).astype(jnp.float32)
        x = features.reshape(*done.shape, -1)
        if memory is None or self.memory_size is None:
            return x, features
        return GRU(self.memory_size)(x, memory, done), features


class Readout(nn.Module):
    """A dense layer with ELU, then `outputs` numbers whose first weights are scaled by `gain`."""

    size: int
    outputs: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Array) -> Array:
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "uniform")
        return nn.Dense(self.outputs, kernel_init=init)(nn.elu(nn.Dense(self.size)(features)))
