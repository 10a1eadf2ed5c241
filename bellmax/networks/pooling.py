"""Max-pooling whose gradient is a few elementwise operations.

XLA's own gradient is a select-and-scatter, which a GPU refuses to compile when it must be
deterministic. These functions give the same result: among equal maxima, the first in row-major
order gets all of its window's gradient.
"""

import functools
import itertools
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_SIZE, _STRIDE = 3, 2
# A pixel's index in its window is `row * _SPAN + column`. The span is a whole number of strides.
_SPAN = 2 * _STRIDE

_Padding: TypeAlias = tuple[tuple[int, int], ...]  # Before and after, for each of the four axes.


def max_pool(image: Array, *, centered: bool = False) -> Array:
    """Takes the maxima of 3x3 windows at stride 2.

    Args:
      image: [B, H, W, C].
      centered: centre the first window on the first pixel, as PyTorch's `padding=1` does. Otherwise
        a side of even length is padded only at its end, as TensorFlow's "SAME" is.

    Returns:
      [B, ceil(H / 2), ceil(W / 2), C].
    """
    chex.assert_rank(image, 4)
    sides = [(1, 1) if side % 2 else (1, 0) if centered else (0, 1) for side in image.shape[1:3]]
    return _pool(image, ((0, 0), *sides, (0, 0)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _pool(image: Array, padding: _Padding) -> Array:
    window, strides = (1, _SIZE, _SIZE, 1), (1, _STRIDE, _STRIDE, 1)
    return jax.lax.reduce_window(image, -jnp.inf, jax.lax.max, window, strides, padding)


def _forward(image: Array, padding: _Padding) -> tuple[Array, Array]:
    """Returns the maxima and, as the only residual, a byte with each one's index in its window."""
    maxima = _pool(image, padding)
    padded = jnp.pad(image, padding, constant_values=-jnp.inf)
    winners = jnp.zeros(maxima.shape, jnp.int8)
    # Backwards, so that the first of equal maxima is written last.
    for row, column in itertools.product(reversed(range(_SIZE)), repeat=2):
        pixels = jax.lax.slice(padded, (0, row, column, 0), padded.shape, (1, _STRIDE, _STRIDE, 1))
        pixels = pixels[:, : maxima.shape[1], : maxima.shape[2]]
        winners = jnp.where(pixels == maxima, row * _SPAN + column, winners)
    # Without the barrier, XLA may find each winner again for every pixel that asks for it.
    return maxima, jax.lax.optimization_barrier(winners)


def _backward(padding: _Padding, winners: Array, grad: Array) -> tuple[Array]:
    """Gives each pixel the cotangents of the windows whose maximum it is.

    The padded image is cut into cells of 2x2. Four windows reach a cell: the one that starts there,
    and those that start a cell above, a cell to the left, or both. They are added in row-major
    order, so that the rounding is the same as XLA's.
    """
    batch, rows, columns, channels = grad.shape
    inside = np.arange(_STRIDE, dtype=np.int8)
    total = jnp.zeros((batch, rows + 1, _STRIDE, columns + 1, _STRIDE, channels), grad.dtype)
    for up, left in itertools.product((1, 0), repeat=2):
        shift = (0, 0), (up, 1 - up), (left, 1 - left), (0, 0)
        winner, cotangent = (jnp.pad(x, shift)[:, :, None, :, None] for x in (winners, grad))
        indices = (up * _STRIDE + inside[:, None]) * _SPAN + left * _STRIDE + inside
        total += jnp.where(winner == indices[:, None, :, None], cotangent, 0)
    total = total.reshape(batch, (rows + 1) * _STRIDE, (columns + 1) * _STRIDE, channels)
    (top, bottom), (start, end) = padding[1:3]
    # The last cell extends one pixel beyond the padded image.
    return (total[:, top : -1 - bottom, start : -1 - end],)


_pool.defvjp(_forward, _backward)


def adaptive_max_pool(image: Array, size: int) -> Array:
    """Shrinks images to `size` x `size`, by the maxima of evenly spaced windows.

    On a side of n pixels, window i runs from `floor(i n / size)` up to `ceil((i + 1) n / size)`, as
    in PyTorch's `AdaptiveMaxPool2d`. A side that is no longer than `size` stays as it is.

    Args:
      image: [B, H, W, C].
      size: the longest side of the result.

    Returns:
      [B, min(H, size), min(W, size), C].
    """
    chex.assert_rank(image, 4)
    # Within each row first, so that ties are settled in row-major order.
    return _shrink(_shrink(image, size, axis=2), size, axis=1)


def _shrink(image: Array, size: int, *, axis: int) -> Array:
    side = image.shape[axis]
    if side <= size:
        return image
    firsts = np.arange(size) * side // size
    lasts = (np.arange(1, size + 1) * side - 1) // size
    lines = jnp.split(image, side, axis)

    def take(offset: int) -> Array:
        """Takes each window's line at `offset`, or its last. A gather's gradient would scatter."""
        return jnp.concatenate([lines[i] for i in np.minimum(firsts + offset, lasts)], axis)

    best = take(0)
    for offset in range(1, max(lasts - firsts) + 1):
        other = take(offset)
        best = jnp.where((other > best) | jnp.isnan(other), other, best)
    return best
