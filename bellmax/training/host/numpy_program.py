"""Running a tiny JAX function in NumPy, where calling XLA would cost more than the arithmetic."""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from numpy.lib.array_utils import byte_bounds

_MOST_CALLS = 40
_MOST_PRODUCTS = 1 << 18  # Multiply-adds. Beyond this, NumPy's BLAS also starts threads.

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
    """The function is too large for NumPy to be quicker, or uses an operation not known here."""


class NumpyProgram:
    """`function(fixed, x)` as a list of NumPy calls on arrays that are allocated once.

    Changes of shape become views, which cost nothing when the program runs.

    Args:
      function: takes a tree and an array, and returns one array.
      fixed: the shapes of the tree, whose values `load` sets.
      x: the shape of the array.
    """

    def __init__(self, function: Callable[[Any, Any], Any], fixed: Any, x: Any) -> None:
        traced = jax.make_jaxpr(function)(fixed, x)
        self._calls: list[functools.partial] = []
        self._products = 0
        inputs = [np.zeros(aval.shape, aval.dtype) for aval in traced.in_avals]
        (self._result,) = self._add_all(traced, inputs)
        *leaves, self._x = inputs
        read = [self._result, *(array for call in self._calls for array in call.args)]
        self._used = []  # Each leaf's number, the part of it that is read, and where that is kept.
        for index, leaf in enumerate(leaves):
            if views := [array for array in read if np.may_share_memory(leaf, array)]:
                span = _span_of(views, leaf)
                self._used.append((index, span, leaf.reshape(-1)[span]))
        with np.errstate(all="ignore"):  # As in XLA. The update reports what is not finite.
            self._quietly = contextvars.copy_context().run

    def load(self, fixed: Any) -> None:
        leaves = jax.tree.leaves(fixed)
        for index, span, array in self._used:
            array[...] = np.asarray(leaves[index]).ravel()[span]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The result, which the next call overwrites."""
        self._x[...] = x
        self._quietly(self._run)
        return self._result

    def _run(self) -> None:
        for call in self._calls:
            call()

    def _add_all(self, traced: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        jaxpr = traced.jaxpr
        arrays = dict(zip(jaxpr.invars, inputs, strict=True))
        arrays |= zip(jaxpr.constvars, map(np.asarray, traced.consts), strict=True)

        def read(var: Any) -> np.ndarray:
            return arrays[var] if isinstance(var, Var) else np.array(var.val, var.aval.dtype)

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            given = [read(var) for var in equation.invars]
            if name in ("jit", "custom_jvp_call"):
                results = self._add_all(params.get("jaxpr") or params["call_jaxpr"], given)
            else:
                aval = equation.outvars[0].aval
                if len(equation.outvars) > 1 or not isinstance(aval.dtype, np.dtype):
                    raise UnsuitableError(name)
                results = [self._add(name, params, given, np.zeros(aval.shape, aval.dtype))]
            arrays |= zip(equation.outvars, results, strict=True)
            if len(self._calls) > _MOST_CALLS or self._products > _MOST_PRODUCTS:
                raise UnsuitableError("its size")
        return [read(var) for var in jaxpr.outvars]

    def _add(self, name: str, params: Any, given: list[np.ndarray], out: np.ndarray) -> np.ndarray:
        """The array that will hold one operation's result: a view if possible, or else `out`."""

        def call(function: Callable[..., Any], *arrays: np.ndarray, **options: Any) -> np.ndarray:
            self._calls.append(functools.partial(function, *arrays, out=out, **options))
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
    """The stretch of `whole`, flattened, that holds all of these views of it."""
    origin, _ = byte_bounds(whole)
    starts, ends = zip(*map(byte_bounds, views), strict=True)
    return slice((min(starts) - origin) // whole.itemsize, (max(ends) - origin) // whole.itemsize)


def _concatenate(*parts: np.ndarray, **options: Any) -> None:
    np.concatenate(parts, **options)


def _convert(array: np.ndarray, *, out: np.ndarray) -> None:
    out[...] = array
