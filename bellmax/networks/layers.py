"""The layers that Flax lacks, or that are quicker here."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.networks.convolution import convolve

# Uniform within 1 / sqrt(fan-in), the scale that DQN's published settings were tuned with.
INIT_SCALE = 1 / 3


def _uniform(scale: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(scale, "fan_in", "uniform")


class Conv(nn.Module):
    """An unpadded, square convolution that computes in `dtype`.

    Attributes:
      motion: each pixel's mean over the channels is divided by the root of this, and the rest is
        multiplied by it.
    """

    features: int
    size: int
    stride: int = 1
    motion: float = 1
    dtype: Any = jnp.float32
    init_scale: float = INIT_SCALE

    @nn.compact
    def __call__(self, image: Array) -> Array:
        shape = (self.size, self.size, image.shape[-1], self.features)
        kernel = self.param("kernel", _uniform(self.init_scale), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.motion != 1:  # Weighting the kernel gives the same result, at almost no cost.
            shared, gain = kernel.mean(axis=2, keepdims=True), self.motion**0.5
            kernel = (kernel - shared) * gain + shared / gain
        return convolve(*(x.astype(self.dtype) for x in (image, kernel, bias)), self.stride)


class NoisyDense(nn.Module):
    """A dense layer whose weights carry learned, factorised noise (Fortunato et al., 2018).

    Each row of a batch draws its own noise, from the stream "noise". Without that stream, the
    layer uses its mean weights.

    Attributes:
      noise: the first spread of the weights, times sqrt(fan-in).
    """

    features: int
    noise: float
    dtype: Any = jnp.float32
    init_scale: float = INIT_SCALE

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        spread = nn.initializers.constant(self.noise / inputs**0.5)
        mean = dense(self.features, init_scale=self.init_scale, dtype=self.dtype, name="mean")
        swing = nn.Dense(
            self.features, kernel_init=spread, bias_init=spread, dtype=self.dtype, name="spread"
        )
        if not (self.has_rng("noise") or self.is_initializing()):
            return mean(x)
        shape = (len(x), *[1] * (x.ndim - 2), inputs + self.features)
        draws = jax.random.normal(self.make_rng("noise"), shape)
        draws = (jnp.sign(draws) * jnp.sqrt(jnp.abs(draws))).astype(self.dtype)
        return mean(x) + swing(x * draws[..., :inputs]) * draws[..., inputs:]


def dense(
    features: int, *, noise: float | None = None, init_scale: float = INIT_SCALE, **options: Any
) -> nn.Module:
    """A plain layer, or with `noise` a noisy one."""
    if noise is None:
        return nn.Dense(features, kernel_init=_uniform(init_scale), **options)
    return NoisyDense(features, noise, init_scale=init_scale, **options)
