"""Rewrites the operations that jax2onnx lacks, or cannot convert for a symbolic batch size.

Each function takes a primitive, followed by its operands and parameters for one observation.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive


def _concatenate(primitive: Primitive, *arrays: Array, dimension: int) -> Array:
    """Drops empty arrays, since a size of 0 has a special meaning in ONNX's Reshape."""
    filled = [array for array in arrays if array.size] or arrays
    return jax.lax.concatenate(filled, dimension)


def _pad(
    primitive: Primitive, array: Array, value: Array, *, padding_config: Sequence[tuple[int, ...]]
) -> Array:
    """Pads by concatenation, unless the padding is negative or interior."""
    if any(before < 0 or after < 0 or between for before, after, between in padding_config):
        return primitive.bind(array, value, padding_config=padding_config)
    for axis, (before, after, _) in enumerate(padding_config):
        array = _add_edges(array, value, axis, before, after)
    return array


def _pool(
    combine: Callable, edge: float, primitive: Primitive, array: Array, **params: Any
) -> Array:
    """Pools with strided slices, one axis at a time, since jax2onnx treats all axes as spatial.

    `combine` joins two slices, and `edge` is the padding that it ignores.
    """
    if {*params["base_dilation"], *params["window_dilation"]} != {1}:
        return primitive.bind(array, **params)
    axes = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    for axis, (window, stride, padding) in enumerate(axes):
        array = _add_edges(array, edge, axis, *padding)
        reach = array.shape[axis] - window + 1
        slices = [jax.lax.slice_in_dim(array, i, i + reach, stride, axis) for i in range(window)]
        array = functools.reduce(combine, slices)
    return array


def _add_edges(array: Array, value: Any, axis: int, before: int, after: int) -> Array:
    def edge(width: int) -> list[Array]:
        shape = (*array.shape[:axis], width, *array.shape[axis + 1 :])
        return [jnp.full(shape, value, array.dtype)] if width else []

    return jax.lax.concatenate([*edge(before), array, *edge(after)], axis)


REWRITES: dict[str, Callable[..., Array]] = {
    "concatenate": _concatenate,
    "pad": _pad,
    "reduce_window_max": functools.partial(_pool, jax.lax.max, -jnp.inf),
    "reduce_window_sum": functools.partial(_pool, jax.lax.add, 0),
    # `searchsorted` uses these comparisons, which also order NaN.
    "lt_to": lambda _, left, right: jax.lax.lt(left, right),
    "le_to": lambda _, left, right: jax.lax.le(left, right),
}
