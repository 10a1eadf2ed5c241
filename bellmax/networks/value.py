"""The network of the value-based agents."""

import functools
from collections.abc import Sequence

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bellmax.networks import layers
from bellmax.networks.torsos import Torso


class ValueNetwork(nn.Module):
    """N numbers for each action: a value, N quantiles or logits, or quantiles at N levels.

    Attributes:
      torso: the hidden layers.
      num_actions: A.
      outputs: N, when no levels are given.
      dueling: split the last hidden layer into a value and an advantage stream
        (Wang et al., 2016).
      noise: makes the last hidden layer and the outputs noisy, with this first spread. They draw
        from the stream "noise" if `apply` is given one.
    """

    torso: Torso
    num_actions: int
    outputs: int = 1
    dueling: bool = False
    noise: float | None = None

    @nn.compact
    def __call__(
        self, images: Sequence[Array], vector: Array, embedding: Array | None = None
    ) -> Array:
        """[B, A, N] from unpacked observations and, for IQN, embedded levels, [B, N, C]."""
        sizes = self.torso.sizes
        dense = functools.partial(layers.dense, init_scale=self.torso.init_scale)
        # IQN's levels and the two streams enter before the last hidden layer, unless that would
        # put them straight onto the raw features.
        split = len(sizes) - 1 if images or len(sizes) > 1 else len(sizes)
        x = self.torso.dense(self.torso.encode(images, vector), sizes[:split])
        if embedding is not None:
            chex.assert_shape(embedding, (len(x), None, None))
            gate = dense(x.shape[-1], dtype=self.torso.dtype, name="levels")(embedding)
            x = x[:, None] * nn.relu(gate)

        def stream(width: int, name: str) -> Array:
            layer = dense(width * self.outputs, noise=self.noise, name=name)
            out = layer(self.torso.dense(x, sizes[split:], noise=self.noise))
            if embedding is None:
                return out.reshape(len(x), width, self.outputs)
            return jnp.swapaxes(out, 1, 2)

        z = stream(self.num_actions, "actions")
        if self.dueling:
            z += stream(1, "value") - z.mean(axis=1, keepdims=True)
        return z
