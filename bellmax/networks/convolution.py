"""An unpadded convolution, in the form that is fastest on each backend.

Accelerators use XLA's own. On a CPU, XLA's gradients are slow, and inside a compiled loop they do
not use its optimized kernels at all. So there the stride is first folded into the channels, and
both gradients are written as operations that do use those kernels.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def convolve(image: Array, kernel: Array, bias: Array, stride: int) -> Array:
    """Convolves images [B, H, W, C] with a kernel [K, K, C, F], and adds a bias [F]."""
    return _forward(image, kernel, bias, stride)[0]


def _forward(image: Array, kernel: Array, bias: Array, stride: int) -> tuple[Array, tuple]:
    def cpu(image: Array, kernel: Array) -> Array:
        return _plain(*_fold(image, kernel, stride=stride))

    if stride > 1:  # Without the barrier, XLA fuses earlier arithmetic into the fold, unvectorised.
        image = jax.lax.platform_dependent(
            image, cpu=jax.lax.optimization_barrier, default=jnp.asarray
        )
    default = functools.partial(_plain, stride=stride)
    features = jax.lax.platform_dependent(image, kernel, cpu=cpu, default=default)
    return features + bias, (image, kernel)


def _backward(stride: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array, ...]:
    def default(image: Array, kernel: Array, grad: Array) -> tuple[Array, ...]:
        vjp = jax.vjp(functools.partial(_plain, stride=stride), image, kernel)[1]
        return *vjp(grad), grad.sum(axis=(0, 1, 2))

    def cpu(image: Array, kernel: Array, grad: Array) -> tuple[Array, ...]:
        (image, kernel), unfold = jax.vjp(functools.partial(_fold, stride=stride), image, kernel)
        rows = grad.reshape(-1, grad.shape[-1])
        grads = _image_gradient(kernel, grad), _kernel_gradient(image, grad)
        return *unfold(grads), (jnp.ones((1, len(rows)), rows.dtype) @ rows)[0]

    return jax.lax.platform_dependent(*saved, grad, cpu=cpu, default=default)


convolve.defvjp(_forward, _backward)


def _plain(image: Array, kernel: Array, *, stride: int = 1) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(image, kernel, (stride,) * 2, "VALID", None, None, layout)


def _fold(image: Array, kernel: Array, *, stride: int) -> tuple[Array, Array]:
    """Rewrites a strided convolution to stride 1, by turning squares of pixels into channels."""
    size, features = math.ceil(len(kernel) / stride), kernel.shape[-1]
    rows, columns = ((side - len(kernel)) // stride + size for side in image.shape[1:3])

    def fold(x: Array, rows: int, columns: int) -> Array:
        x = x[:, : rows * stride, : columns * stride]
        short = [(0, rows * stride - x.shape[1]), (0, columns * stride - x.shape[2])]
        x = jnp.pad(x, [(0, 0), *short, (0, 0)]).reshape(len(x), rows, stride, columns, -1)
        return x.swapaxes(2, 3).reshape(len(x), rows, columns, -1)

    kernel = fold(kernel.reshape(1, *kernel.shape[:2], -1), size, size)
    return fold(image, rows, columns), kernel.reshape(size, size, -1, features)


def _kernel_gradient(image: Array, grad: Array) -> Array:
    """Convolves over the batch. The barriers keep XLA from merging the transposes into that."""
    transposed = jax.lax.optimization_barrier((image.swapaxes(0, 3), grad.transpose(1, 2, 0, 3)))
    return jax.lax.optimization_barrier(_plain(*transposed)).transpose(1, 2, 0, 3)


def _image_gradient(kernel: Array, grad: Array) -> Array:
    """Computes one matrix product for all kernel offsets, then shifts and adds the results."""
    last, (*_, channels, features) = len(kernel) - 1, kernel.shape
    patches = grad.reshape(-1, features) @ kernel.reshape(-1, features).T
    patches = patches.reshape(*grad.shape[:3], last + 1, last + 1, channels)
    shifted = [
        jnp.pad(
            patches[..., top, left, :], [(0, 0), (top, last - top), (left, last - left), (0, 0)]
        )
        for top in range(last + 1)
        for left in range(last + 1)
    ]
    return functools.reduce(jnp.add, shifted)
