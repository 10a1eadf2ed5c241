"""A matrix product of bfloat16 arrays, in the form that is quickest on each back end.

XLA multiplies bfloat16 with a CPU's own instructions only if the result is float32 and neither
matrix is transposed. JAX's gradients keep to neither rule, so they are spelt out.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

_MANY_ROWS = 128  # With fewer, transposing the kernel takes longer than it saves.


@jax.custom_vjp
def narrow_product(x: Array, kernel: Array) -> Array:
    """[..., K] times [K, N] gives [..., N], all in bfloat16. The sums are taken in float32."""
    chex.assert_shape(kernel, (x.shape[-1], None))
    rows = x.reshape(-1, len(kernel))
    return _product(rows, kernel).reshape(*x.shape[:-1], kernel.shape[1])


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return narrow_product(x, kernel), (x, kernel)


def _backward(saved: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, kernel = saved
    rows, slope = x.reshape(-1, len(kernel)), slope.reshape(-1, kernel.shape[1])
    if len(rows) < _MANY_ROWS:
        return _product(slope, kernel.T).reshape(x.shape), _product(rows.T, slope)
    if len(kernel) > kernel.shape[1]:  # The slope is then the smaller one to transpose.
        kernel_slope = _product(_transposed(slope), rows).T
    else:
        kernel_slope = _product(_transposed(rows), slope)
    return _product(slope, _transposed(kernel)).reshape(x.shape), kernel_slope


narrow_product.defvjp(_forward, _backward)


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def _transposed(matrix: Array) -> Array:
    """On a CPU it is written out, since XLA cannot look through a barrier around a flat array."""

    def cpu(matrix: Array) -> Array:
        return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])

    return jax.lax.platform_dependent(matrix, cpu=cpu, default=jnp.transpose)
