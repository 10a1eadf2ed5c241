"""A matrix product of bfloat16 arrays, in the form that is fastest on each backend.

XLA multiplies bfloat16 with a CPU's own instructions only if the result is float32 and neither
matrix is transposed. JAX's gradients meet neither condition, so they are written out here.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array

_MANY_ROWS = 128  # With fewer, transposing the kernel takes longer than it saves.


@jax.custom_vjp
def bfloat16_matmul(x: Array, kernel: Array) -> Array:
    """Multiplies [..., K] by [K, N] in bfloat16, and accumulates the sums in float32."""
    chex.assert_shape(kernel, (x.shape[-1], None))
    rows = x.reshape(-1, len(kernel))
    return _product(rows, kernel).reshape(*x.shape[:-1], kernel.shape[1])


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return bfloat16_matmul(x, kernel), (x, kernel)


def _backward(saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    rows, grad = x.reshape(-1, len(kernel)), grad.reshape(-1, kernel.shape[1])
    if len(rows) < _MANY_ROWS:
        return _product(grad, kernel.T).reshape(x.shape), _product(rows.T, grad)
    if len(kernel) > kernel.shape[1]:  # The cotangent is then cheaper to transpose.
        kernel_grad = _product(_transposed(grad), rows).T
    else:
        kernel_grad = _product(_transposed(rows), grad)
    return _product(grad, _transposed(kernel)).reshape(x.shape), kernel_grad


bfloat16_matmul.defvjp(_forward, _backward)


def _product(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, preferred_element_type=jnp.float32).astype(left.dtype)


def _transposed(matrix: Array) -> Array:
    """Transposes a matrix. On a CPU, a barrier around the flat array forces XLA to copy it."""

    def cpu(matrix: Array) -> Array:
        return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])

    return jax.lax.platform_dependent(matrix, cpu=cpu, default=jnp.transpose)
