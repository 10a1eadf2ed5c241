"""The recurrent core that every agent with `--agent.memory` uses: a torso, then an RNN."""

from collections.abc import Callable
from typing import Any, Protocol

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.errors import UserError
from bellmax.networks.inputs import Inputs
from bellmax.networks.network import Forward, Network, Weights
from bellmax.networks.torsos import Torso, encode
from bellmax.spaces.spec import Spec


class RecurrentLayer(Protocol):
    """An RNN with a state of `size` numbers. `bellmax.agents.Memory` documents `unroll`."""

    @property
    def size(self) -> int: ...

    def unroll(self, inputs: Array, memory: Array, done: Array, restart: Array) -> Array: ...


class GRU(nn.Module):
    """A gated recurrent unit (Cho et al., 2014) that runs over whole sequences.

    It computes the same function as Flax's `GRUCell`. For speed, the inputs of all steps are
    projected at once, and the three gates share one matrix product per step.

    Attributes:
      span_steps: the units' time constants start at values from 2 up to this (Tallec and
        Ollivier, 2018).
      overwrites_zeros: a state of zeros is replaced entirely, so that even slow units take in an
        episode's first input.
    """

    size: int
    span_steps: int = 2
    overwrites_zeros: bool = False

    @nn.compact
    def __call__(
        self, inputs: Array, memory: Array, done: Array, restart: Array | float = 0
    ) -> Array:
        """Returns the state after each step, [T, E, H]. The arguments are as in `Memory.unroll`."""
        chex.assert_shape(memory, (inputs.shape[1], self.size))
        chex.assert_shape(done, inputs.shape[:2])
        projected = nn.Dense(3 * self.size, bias_init=self._gate_biases, name="inputs")(inputs)
        init = nn.initializers.variance_scaling(1, "fan_in", "uniform")
        kernel = self.param("kernel", init, (self.size, 3 * self.size))
        bias = self.param("bias", nn.initializers.zeros, (self.size,))

        def step(state: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            projection, is_done = given
            x, h = jnp.split(projection, 3, axis=-1), jnp.split(state @ kernel, 3, axis=-1)
            reset, keep = nn.sigmoid(x[0] + h[0]), nn.sigmoid(x[1] + h[1])
            if self.overwrites_zeros:
                keep *= (state != 0).any(axis=1, keepdims=True)
            state = keep * state + (1 - keep) * nn.tanh(x[2] + reset * (h[2] + bias))
            return jnp.where(is_done[:, None], restart, state), state

        if len(inputs) == 1:
            return step(memory, (projected[0], done[0]))[1][None]
        return jax.lax.scan(step, memory, (projected, done))[1]

    @nn.nowrap
    def _gate_biases(self, key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
        keep = np.log(np.geomspace(1, self.span_steps - 1, self.size))
        return jnp.zeros(shape, dtype).at[self.size : 2 * self.size].set(keep)


class _Core(nn.Module):
    torso: Torso
    recur: Callable[..., Array] | None

    @nn.compact
    def forward(
        self, inputs: Inputs, state: Array, done: Array, restart: Array, *, train: bool
    ) -> tuple[Array, Array]:
        x, torso = encode(self.torso, inputs, train=train)
        features = torso.dense(x, torso.sizes).astype(jnp.float32)
        x = features.reshape(*done.shape, *features.shape[1:])
        if self.torso.gives != "features":
            features = features.mean(axis=1)
        return (self.recur(x, state, done, restart) if self.recur else x), features


class RecurrentCore:
    """A torso followed by a recurrent layer, or by nothing if `layer` is None."""

    def __init__(self, torso: Torso, layer: RecurrentLayer | None, spec: Spec) -> None:
        if layer and torso.gives != "features":
            raise UserError(
                f"{torso.choice_name} gives a row for each action, and a recurrent layer reads "
                "one row of features. Use --agent.memory=none."
            )
        self._network = Network(_Core(torso, layer.unroll if layer else None), spec)
        self._layer = layer

    def initial_state(self, num_envs: int) -> Any:
        """Returns the RNN state at an episode's start, [E, H], or None without an RNN."""
        return jnp.zeros((num_envs, self._layer.size), jnp.float32) if self._layer else None

    def init(self, key: Array, *, normalize: bool = False) -> Weights:
        """Initialises the weights, as `Network.init` does."""
        state, done = self.initial_state(1), jnp.zeros((1, 1), bool)
        return self._network.init(key, state, done, state, normalize=normalize)

    def unroll(
        self,
        weights: Weights,
        obs: Array,
        state: Array | None,
        done: Array,
        *,
        restart: Array | None = None,
        **options: Any,
    ) -> Forward:
        """Runs over T steps of E environments.

        Args:
          weights: the result of `init`, or of training.
          obs: packed observations, [T, E, ...].
          state: the RNN state before the first step, [E, H].
          done: marks the steps after which the state is replaced by `restart`, [T, E].
          restart: [E, H]; zeros by default.
          **options: the `train_key` and `augment` of `Network.apply`.

        Returns:
          As `outputs`, the RNN state after each observation, [T, E, H], or without an RNN the
          torso's features. As `features`, the torso's features, [T * E, F].
        """
        restart = self.initial_state(obs.shape[1]) if restart is None else restart
        flat = jnp.reshape(obs, (-1, *obs.shape[2:]))
        return self._network.apply(weights, flat, state, done, restart, **options)

    def step(self, weights: Weights, obs: Array, state: Array | None, **options: Any) -> Forward:
        """Runs `unroll` for a single step, without the time axis."""
        done = jnp.zeros((1, len(obs)), bool)
        forward = self.unroll(weights, obs[None], state, done, **options)
        return forward._replace(outputs=forward.outputs[0])
