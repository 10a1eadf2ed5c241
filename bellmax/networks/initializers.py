"""Initializers for a layer's weights and biases."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax.linen import initializers
from jax import Array

Scheme: TypeAlias = Literal["uniform", "uniform_biases", "xavier", "orthogonal"]


class Initializers(NamedTuple):
    """Makes the initializers that a torso's `init_scheme` and `init_scale` describe.

    The default is uniform within 1 / sqrt(fan-in), which DQN's published settings were tuned with.
    """

    scheme: Scheme = "uniform"
    scale: float = 1 / 3

    @property
    def kernel(self) -> initializers.Initializer:
        """The initializer of the weights."""
        if self.scheme == "orthogonal":
            return initializers.orthogonal(self.scale**0.5)
        fan: Any = "fan_avg" if self.scheme == "xavier" else "fan_in"
        return initializers.variance_scaling(self.scale, fan, "uniform")

    def bias(self, fan_in: int) -> Any:
        """Returns the initializer of the biases."""

        def uniform(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
            bound = (3 * self.scale / fan_in) ** 0.5
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        return uniform if self.scheme == "uniform_biases" else initializers.zeros

    def for_noise(self) -> "Initializers":
        """Adapts the scheme to a noisy layer. As in Dopamine, Xavier becomes Fortunato et al.'s."""
        return Initializers("uniform_biases") if self.scheme == "xavier" else self
