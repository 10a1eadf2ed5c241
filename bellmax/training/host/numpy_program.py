"""Translates a tiny JAX network into NumPy calls, which cost less than a call of XLA."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var
from numpy.lib.array_utils import byte_bounds

_MAX_CALLS = 40
_MAX_PRODUCTS = 1 << 18  # Multiply-adds. Beyond this, NumPy's BLAS also starts threads.

_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "eq": np.equal,
    "square": np.square,
    "tanh": np.tanh,
}


class UnsuitableError(Exception):
    """The function is too large for NumPy to be faster, or uses an unsupported operation."""


class NumpyProgram(NamedTuple):
    """A function of (weights, obs), as NumPy calls on arrays that are allocated once.

    Attributes:
      weights: for each leaf that is read: its index, the flat slice that is read, and its buffer.
      obs: the buffer for the observations.
      calls: compute `result` from the buffers. Reshaping needs no call, since it is a view.
    """

    weights: list[tuple[int, slice, np.ndarray]]
    obs: np.ndarray
    calls: list[functools.partial]
    result: np.ndarray


def translate(function: Callable[[Any, Any], Any], weights: Any, obs: Any) -> NumpyProgram:
    """Translates `function(weights, obs)` for arguments of these shapes."""
    traced, translator = jax.make_jaxpr(function)(weights, obs), _Translator()
    inputs = [np.zeros(aval.shape, aval.dtype) for aval in traced.in_avals]
    (result,) = translator.add_jaxpr(traced, inputs)
    read = [result, *(array for call in translator.calls for array in call.args)]
    buffers = []
    for index, leaf in enumerate(inputs[:-1]):
        if views := [array for array in read if np.may_share_memory(leaf, array)]:
            span = _span_of(views, leaf)
            buffers.append((index, span, leaf.reshape(-1)[span]))
    return NumpyProgram(buffers, inputs[-1], translator.calls, result)


class _Translator:
    def __init__(self) -> None:
        self.calls: list[functools.partial] = []
        self._products = 0

    def add_jaxpr(self, traced: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Adds the calls of a traced function, and returns the arrays that hold its results."""
        jaxpr = traced.jaxpr
        arrays = dict(zip(jaxpr.invars, inputs, strict=True))
        arrays |= zip(jaxpr.constvars, map(np.asarray, traced.consts), strict=True)

        def read(var: Any) -> np.ndarray:
            return arrays[var] if isinstance(var, Var) else np.array(var.val, var.aval.dtype)

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            given = [read(var) for var in equation.invars]
            if name in ("jit", "custom_jvp_call"):
                results = self.add_jaxpr(params.get("jaxpr") or params["call_jaxpr"], given)
            else:
                aval = equation.outvars[0].aval
                if len(equation.outvars) > 1 or not isinstance(aval.dtype, np.dtype):
                    raise UnsuitableError(name)
                results = [self._add(name, params, given, np.zeros(aval.shape, aval.dtype))]
            arrays |= zip(equation.outvars, results, strict=True)
            if len(self.calls) > _MAX_CALLS or self._products > _MAX_PRODUCTS:
                raise UnsuitableError("its size")
        return [read(var) for var in jaxpr.outvars]

    def _add(self, name: str, params: Any, given: list[np.ndarray], out: np.ndarray) -> np.ndarray:
        """Adds one operation. Returns the array of its result: a view if possible, or `out`."""

        def call(function: Callable[..., Any], *arrays: np.ndarray, **options: Any) -> np.ndarray:
            self.calls.append(functools.partial(function, *arrays, out=out, **options))
            return out

        if not out.size:
            return out
        first = given[0] if given else out
        match name:
            case "slice" if not params["strides"]:
                return first[tuple(map(slice, params["start_indices"], params["limit_indices"]))]
            case "bitcast_convert_type" if first.shape == out.shape:
                return first.view(out.dtype)
            case "broadcast_in_dim":
                kept = params["broadcast_dimensions"]
                added = [axis for axis in range(out.ndim) if axis not in kept]
                return np.broadcast_to(np.expand_dims(first, added), out.shape)
            case "reshape" | "reduce_sum" if first.size == out.size and first.flags.c_contiguous:
                if not params.get("dimensions"):
                    return first.reshape(out.shape)
            case "reduce_sum":
                return call(np.add.reduce, first, axis=params["axes"])
            case "concatenate":
                parts = [part for part in given if part.size]
                if len(parts) == 1:
                    return parts[0]
                return call(_concatenate, *parts, axis=params["dimension"])
            case "convert_element_type":
                return call(_convert, first)
            case "div" if out.dtype.kind == "f":
                return call(np.divide, *given)
            case "dot_general" if params["dimension_numbers"] == (((1,), (0,)), ((), ())):
                if all(array.ndim == 2 and array.dtype == out.dtype for array in given):
                    self._products += math.prod(out.shape) * first.shape[1]
                    return call(np.ndarray.dot, *given)
            case _ if name in _UFUNCS:
                return call(_UFUNCS[name], *given)
        raise UnsuitableError(name)


def _span_of(views: Sequence[np.ndarray], whole: np.ndarray) -> slice:
    """Returns the smallest slice of the flattened `whole` that contains all its `views`."""
    origin, _ = byte_bounds(whole)
    starts, ends = zip(*map(byte_bounds, views), strict=True)
    return slice((min(starts) - origin) // whole.itemsize, (max(ends) - origin) // whole.itemsize)


def _concatenate(*parts: np.ndarray, **options: Any) -> None:
    np.concatenate(parts, **options)


def _convert(array: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = array
