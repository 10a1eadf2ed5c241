"""The network of the value-based agents."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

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
    """N numbers for each action: a value, N quantiles or logits, or quantiles at N levels.

    Call it through a `Network`, which serves every kind of torso.

    Attributes:
      torso: the hidden layers.
      num_actions: A.
      outputs: N, when no levels are given.
      dueling: split the last hidden layer into a value and an advantage stream
        (Wang et al., 2016).
      noise: makes the last hidden layer and the outputs noisy, with this first spread. They draw
        from the stream "noise" if `apply` is given one, or once for the whole batch from the stream
        "shared_noise".
      reads_features: the inputs are another network's features, not the raw ones.
      shared_streams: the value and the advantages read one last hidden layer, not one each.
      noise_cut: the size at which the noise's normal draws are truncated, or None.
      output_bias: one for `each` output, one that a stream's outputs have `shared`, or `zero`.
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
        sizes = torso.sizes
        dense = functools.partial(layers.dense, first=torso._first)
        noisy: dict[str, Any] = {"noise": self.noise, "noise_cut": self.noise_cut}
        # IQN's levels and the two streams enter before the last hidden layer, unless that would
        # put them straight onto the raw features.
        is_encoded = inputs.images or len(sizes) > 1 or self.reads_features
        split = len(sizes) - 1 if is_encoded else len(sizes)
        x = features = torso.dense(x, sizes[:split])
        if only_torso:
            return features, features
        check_action_rows(self.torso, x, self.num_actions)
        if self.torso.gives == "action_outputs":
            return self._check_own_outputs(x, embedding, condition), x.mean(axis=1)
        if is_per_action := self.torso.gives == "action_features":
            # The layers below then treat each action as a row of the batch.
            features, x = x.mean(axis=1), x.reshape(-1, x.shape[-1])
            embedding, condition = jax.tree.map(
                lambda rows: rows.repeat(self.num_actions, axis=0), (embedding, condition)
            )
        if condition is not None:
            chex.assert_shape(condition, (len(x), None))
            x = x * (1 + dense(condition, x.shape[-1], dtype=torso.dtype, name="condition"))
        if embedding is not None:
            chex.assert_shape(embedding, (len(x), None, None))
            gate = dense(embedding, x.shape[-1], dtype=torso.dtype, name="levels")
            x = x[:, None] * nn.relu(gate)

        def hidden() -> Array:
            return torso.dense(x, sizes[split:], **noisy)

        if self.shared_streams:
            hidden = functools.cache(hidden)

        def stream(width: int, name: str) -> Array:
            if is_per_action:
                z = dense_outputs(1, name).reshape(len(features), self.num_actions, -1)
                return z if name == "actions" else z.mean(axis=1, keepdims=True)
            return dense_outputs(width, name)

        def dense_outputs(width: int, name: str) -> Array:
            last, has_biases = hidden(), self.output_bias == "each"
            out = dense(last, width * self.outputs, use_bias=has_biases, name=name, **noisy)
            if self.output_bias == "shared":
                out += self.param(f"{name}_bias", torso._first.bias(last.shape[-1]), (1,))
            if embedding is None:
                return out.reshape(len(x), width, self.outputs)
            return jnp.swapaxes(out, 1, 2)

        return self._add_streams(stream), features.astype(jnp.float32)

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

    @nn.nowrap
    def _add_streams(self, stream: Callable[[int, str], Array]) -> Array:
        z = stream(self.num_actions, "actions")
        if self.dueling:
            z += stream(1, "value") - z.mean(axis=1, keepdims=True)
        return z


def check_action_rows(torso: Torso, x: Array, num_actions: int) -> None:
    """Raises unless a torso that gives a row for each action has given [B, A, F]."""
    if torso.gives != "features" and (x.ndim != 3 or x.shape[1] != num_actions):
        raise UserError(
            f"{torso.choice_name} gives {torso.gives}, so it must return the shape "
            f"[B, {num_actions}, F], with a row for each action. It gave {list(x.shape)}."
        )


class BranchingNetwork(ValueNetwork):
    """For each value of each part of an action, the state's value plus that one's advantage.

    Attributes:
      branches: the sizes of the parts, which add up to `num_actions`.
    """

    branches: tuple[int, ...] = ()

    @nn.nowrap
    def _add_streams(self, stream: Callable[[int, str], Array]) -> Array:
        parts = jnp.split(
            stream(self.num_actions, "actions"), np.cumsum(self.branches[:-1]), axis=1
        )
        advantages = [part - part.mean(axis=1, keepdims=True) for part in parts]
        return stream(1, "value") + jnp.concatenate(advantages, axis=1)
