"""A convolution in the form that is quickest on each back end."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_in_loop = contextvars.ContextVar("in_loop", default=False)


@contextlib.contextmanager
def in_loop() -> Iterator[None]:
    """Says that what is traced now will run inside a compiled loop.

    On a CPU, XLA's own convolution trains many times slower there. Elsewhere it is the quickest.
    """
    token = _in_loop.set(True)
    try:
        yield
    finally:
        _in_loop.reset(token)


def convolve(image: Array, kernel: Array, strides: Any, *rest: Any, **options: Any) -> Array:
    """Stands in for `lax.conv_general_dilated` in an unpadded, square `nn.Conv`."""

    def plain(x: Array, weights: Array) -> Array:
        return jax.lax.conv_general_dilated(x, weights, strides, *rest, **options)

    if not _in_loop.get():
        return plain(image, kernel)
    on_cpu = functools.partial(as_matmul, stride=strides[0])
    return jax.lax.platform_dependent(image, kernel, cpu=on_cpu, default=plain)


def as_matmul(image: Array, kernel: Array, *, stride: int) -> Array:
    """Images [B, H, W, C] and a kernel [K, K, C, F] give [B, H', W', F]."""
    size = len(kernel)
    rows, columns = ((side - size) // stride + 1 for side in image.shape[1:3])
    image = image[:, : (rows - 1) * stride + size, : (columns - 1) * stride + size]
    if stride > 1 and size % stride == 0:
        # With each stride's square of pixels as channels, patches are a few long slices.
        image, kernel = _fold(image, stride), _fold(kernel.reshape(1, size, size, -1), stride)
        size, stride = size // stride, 1
    height, width = (side - size + 1 for side in image.shape[1:3])
    shifted = [
        image[:, top : top + height : stride, left : left + width : stride]
        for top in range(size)
        for left in range(size)
    ]
    patches = jnp.concatenate(shifted, axis=-1).reshape(len(image) * rows * columns, -1)
    return (patches @ kernel.reshape(patches.shape[1], -1)).reshape(len(image), rows, columns, -1)


def _fold(x: Array, side: int) -> Array:
    """[B, H, W, C] as [B, H / side, W / side, side * side * C]."""
    count, height, width, _ = x.shape
    x = x.reshape(count, height // side, side, width // side, -1).swapaxes(2, 3)
    return x.reshape(count, height // side, width // side, -1)
