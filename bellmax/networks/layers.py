"""Convolutional and dense layers that Flax lacks, or that are faster than Flax's."""

import math
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.networks.convolution import convolve
from bellmax.networks.initializers import Initializers
from bellmax.networks.products import bfloat16_matmul

# The collection of spectral norm's vectors. They depend on the kernels, not on the batch.
POWER_ITERATION = "power_iteration"
_INITIAL_ITERATIONS = 15
_DEFAULT = Initializers()


class Conv(nn.Module):
    """An unpadded, square convolution that computes in `dtype`.

    Attributes:
      motion: weights the differences between channels this many times more than their mean. The
        mean is divided by sqrt(motion), and the differences are multiplied by it.
      spectral_norm: divide the kernel, as a matrix with a column for each feature, by its largest
        singular value (Miyato et al., 2018). Each call estimates that by one power iteration from
        a stored vector, and a training call stores the next one.
    """

    features: int
    size: int
    stride: int = 1
    motion: float = 1
    dtype: Any = jnp.float32
    initializers: Initializers = _DEFAULT
    spectral_norm: bool = False

    @nn.compact
    def __call__(self, image: Array) -> Array:
        shape = (self.size, self.size, image.shape[-1], self.features)
        kernel = self.param("kernel", self.initializers.kernel, shape)
        bias = self.param("bias", self.initializers.bias(math.prod(shape[:3])), (self.features,))
        if self.motion != 1:  # Weighting the kernel gives the same result, at almost no cost.
            shared, gain = kernel.mean(axis=2, keepdims=True), self.motion**0.5
            kernel = (kernel - shared) * gain + shared / gain
        if self.spectral_norm:
            kernel /= self._largest_singular_value(kernel.reshape(-1, self.features))
        return convolve(*(x.astype(self.dtype) for x in (image, kernel, bias)), self.stride)

    def _largest_singular_value(self, matrix: Array) -> Array:
        def initial_vector() -> Array:
            start = jax.random.normal(self.make_rng("params"), (self.features,))
            return jax.lax.fori_loop(
                0, _INITIAL_ITERATIONS, lambda _, vector: _power_iteration(matrix, vector)[1], start
            )

        stored = self.variable(POWER_ITERATION, "vector", initial_vector)
        value, vector = _power_iteration(matrix, stored.value)
        if self.is_mutable_collection(POWER_ITERATION):
            stored.value = vector
        return value


def _power_iteration(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Improves the estimates of a matrix's largest singular value and its `right` vector.

    The value's gradient treats the singular vectors as constants.
    """
    chex.assert_shape(matrix, (None, len(right)))
    left = jnp.matmul(matrix, right, precision="highest")
    left = jax.lax.stop_gradient(left / jnp.linalg.norm(left))
    right = jnp.matmul(left, matrix, precision="highest")
    value = jnp.linalg.norm(right)
    return value, right / value


class NoisyDense(nn.Module):
    """A dense layer whose weights carry learned, factorised noise (Fortunato et al., 2018).

    Each row of a batch draws its own noise from the stream "noise", or all share one draw from the
    stream "shared_noise". Without either, the layer uses its mean weights.

    Attributes:
      noise: the initial standard deviation of the weights, times sqrt(fan-in).
      cut: the magnitude at which the normal draws are truncated, or None.
      use_bias: whether the mean has a bias. The noise always has one.
    """

    features: int
    noise: float
    cut: float | None = None
    use_bias: bool = True
    dtype: Any = jnp.float32
    initializers: Initializers = _DEFAULT

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        options: dict[str, Any] = {"use_bias": self.use_bias, "dtype": self.dtype, "name": "mean"}
        mean = dense(x, self.features, initializers=self.initializers.for_noise(), **options)
        stream, rows = ("shared_noise", 1) if self.has_rng("shared_noise") else ("noise", len(x))
        if not (self.has_rng(stream) or self.is_initializing()):
            return mean
        init = nn.initializers.constant(self.noise / inputs**0.5)
        sigma = _linear(
            self.features, kernel_init=init, bias_init=init, dtype=self.dtype, name="spread"
        )
        key, shape = self.make_rng(stream), (rows, *[1] * (x.ndim - 2), inputs + self.features)
        if self.cut is None:
            draws = jax.random.normal(key, shape)
        else:
            draws = jax.random.truncated_normal(key, -self.cut, self.cut, shape)
        # This is sign(e) sqrt(|e|). XLA stores the result of a division, whereas it would fuse a
        # product into each use, and so draw each number again wherever it is broadcast.
        draws = (jnp.sqrt(jnp.abs(draws)) / jnp.where(draws < 0, -1, 1)).astype(self.dtype)
        return mean + sigma(x * draws[..., :inputs]) * draws[..., inputs:]


def dense(
    x: Array,
    features: int,
    *,
    noise: float | None = None,
    noise_cut: float | None = None,
    initializers: Initializers = _DEFAULT,
    **options: Any,
) -> Array:
    """Applies a dense layer to `x`, which is a noisy one if `noise` is given."""
    if noise is not None:
        return NoisyDense(features, noise, noise_cut, initializers=initializers, **options)(x)
    bias_init = initializers.bias(x.shape[-1])
    return _linear(features, kernel_init=initializers.kernel, bias_init=bias_init, **options)(x)


def _linear(features: int, *, dtype: Any = None, **options: Any) -> nn.Dense:
    if dtype is not None and jnp.dtype(dtype) == jnp.bfloat16:
        options["dot_general"] = lambda x, kernel, *_, **__: bfloat16_matmul(x, kernel)
    return nn.Dense(features, dtype=dtype, **options)
