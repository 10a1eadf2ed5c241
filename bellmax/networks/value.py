"""The network of the value-based agents."""

import dataclasses

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.errors import UserError
from bellmax.networks import layers
from bellmax.networks.inputs import Inputs
from bellmax.networks.torsos import Torso, encode


class ValueNetwork(nn.Module):
    """Computes N outputs for each action: a Q-value, N quantiles, or the logits of N atoms.

    Call it through a `Network`, which prepares the inputs of any torso.

    Attributes:
      torso: the hidden layers.
      num_actions: A.
      outputs: N, unless IQN's quantile levels are given.
      dueling: split the last hidden layer into a value and an advantage stream (Wang et al., 2016).
      noise: if given, the last hidden layer and the output layer are noisy layers with this initial
        standard deviation. They draw for each row from the random stream "noise", or once for the
        whole batch from "shared_noise". Without either stream, they use their mean weights.
      reads_features: whether the inputs are another network's features, and not observations.
      shared_streams: whether the value and advantage streams share their last hidden layer.
      noise_cut: the magnitude at which the noise's normal draws are truncated, or None.
      output_bias: a bias for `each` output, one bias `shared` by a stream's outputs, or `zero`.
      branches: for action branching, the number of choices in each action dimension. They add up
        to `num_actions`. Each dimension has its own advantages, and all share the state value.
    """

    torso: Torso
    num_actions: int
    outputs: int = 1
    dueling: bool = False
    noise: float | None = None
    reads_features: bool = dataclasses.field(default=False, kw_only=True)
    shared_streams: bool = dataclasses.field(default=False, kw_only=True)
    noise_cut: float | None = dataclasses.field(default=None, kw_only=True)
    output_bias: str = dataclasses.field(default="each", kw_only=True)
    branches: tuple[int, ...] = dataclasses.field(default=(), kw_only=True)

    @nn.compact
    def forward(
        self,
        inputs: Inputs,
        embedding: Array | None = None,
        condition: Array | None = None,
        *,
        train: bool,
        only_torso: bool = False,
    ) -> tuple[Array, Array]:
        """Runs the torso, and then each stream's last hidden layer and outputs.

        Args:
          inputs: a batch of observations, as a `Network` prepares them.
          embedding: for IQN, the embedded quantile levels, [B, N, C].
          condition: further inputs that the outputs depend on, [B, C].
          train: whether this is a training call.
          only_torso: stop at the features, and return them in place of the outputs.

        Returns:
          The outputs, [B, A, N], and the features that the streams and levels share, [B, F].
        """
        x, torso = encode(self.torso, inputs, train=train)
        # IQN's levels and the two streams enter before the last hidden layer, unless that would
        # put them straight onto the observations.
        is_encoded = inputs.images or len(torso.sizes) > 1 or self.reads_features
        split = -1 if is_encoded else len(torso.sizes)
        x = features = torso.dense(x, torso.sizes[:split])
        if only_torso:
            return features, features
        check_action_rows(self.torso, x, self.num_actions)
        if self.torso.gives == "action_outputs":
            return self._check_own_outputs(x, embedding, condition), x.mean(axis=1)
        if self.torso.gives == "action_features":
            # The layers below then treat each action as a row of the batch.
            features, x = x.mean(axis=1), x.reshape(-1, x.shape[-1])
            embedding, condition = jax.tree.map(
                lambda rows: rows.repeat(self.num_actions, axis=0), (embedding, condition)
            )
        if condition is not None:
            chex.assert_shape(condition, (len(x), None))
            x = x * (1 + layers.dense(condition, x.shape[-1], name="condition", **torso._options))
        if embedding is not None:
            chex.assert_shape(embedding, (len(x), None, None))
            gate = layers.dense(embedding, x.shape[-1], name="levels", **torso._options)
            x = x[:, None] * nn.relu(gate)
        return self._streams(x, torso, torso.sizes[split:]), features.astype(jnp.float32)

    @nn.nowrap
    def _streams(self, x: Array, torso: Torso, sizes: tuple[int, ...]) -> Array:
        """Applies the last hidden layer and the output layer of each stream, and adds them up."""
        hidden = torso.dense(x, sizes, noise=self.noise, noise_cut=self.noise_cut)
        q = self._output_layer(hidden, torso, "actions", self.num_actions)
        if not (self.dueling or self.branches):
            return q
        if not self.shared_streams:
            hidden = torso.dense(x, sizes, noise=self.noise, noise_cut=self.noise_cut)
        value = self._output_layer(hidden, torso, "value", 1)
        if not self.branches:
            return q + (value - q.mean(axis=1, keepdims=True))
        parts = jnp.split(q, np.cumsum(self.branches[:-1]), axis=1)
        advantages = [part - part.mean(axis=1, keepdims=True) for part in parts]
        return value + jnp.concatenate(advantages, axis=1)

    @nn.nowrap
    def _output_layer(self, hidden: Array, torso: Torso, name: str, width: int) -> Array:
        """Computes [B, width, N] from a stream's last hidden layer."""
        is_per_action = self.torso.gives == "action_features"
        out = layers.dense(
            hidden,
            self.outputs if is_per_action else width * self.outputs,
            noise=self.noise,
            noise_cut=self.noise_cut,
            initializers=torso._initializers,
            use_bias=self.output_bias == "each",
            name=name,
        )
        if self.output_bias == "shared":
            out += self.param(f"{name}_bias", torso._initializers.bias(hidden.shape[-1]), (1,))
        if is_per_action:
            out = out.reshape(len(out) // self.num_actions, self.num_actions, -1)
            return out if name == "actions" else out.mean(axis=1, keepdims=True)
        has_levels = out.ndim == 3
        return jnp.swapaxes(out, 1, 2) if has_levels else out.reshape(len(out), width, self.outputs)

    @nn.nowrap
    def _check_own_outputs(self, outputs: Array, *further_inputs: Array | None) -> Array:
        """Refuses a torso's own outputs where the agent needs layers after them."""
        name, has_further_inputs = self.torso.choice_name, bool(jax.tree.leaves(further_inputs))
        if has_further_inputs or self.dueling or self.noise:
            raise UserError(
                f"{name} gives the outputs itself, which leaves no layer for dueling, noise, IQN's "
                'levels or static_cvar. Turn those off, or let it give "action_features".'
            )
        if outputs.shape[-1] != self.outputs:
            raise UserError(
                f"The head needs {self.outputs} output(s) for each action, and {name} gave "
                f"{outputs.shape[-1]}."
            )
        return outputs


def check_action_rows(torso: Torso, x: Array, num_actions: int) -> None:
    """Raises unless a torso that gives a row for each action has given [B, A, F]."""
    if torso.gives != "features" and (x.ndim != 3 or x.shape[1] != num_actions):
        raise UserError(
            f"{torso.choice_name} gives {torso.gives}, so it must return the shape "
            f"[B, {num_actions}, F], with a row for each action. It gave {list(x.shape)}."
        )
