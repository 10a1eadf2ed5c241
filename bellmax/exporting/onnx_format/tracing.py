"""Reduces a function to the plain array operations that depend on its inputs.

While jax2onnx traces, it replaces much of JAX and Flax with its own versions. A function that is
already a jaxpr calls none of those, so a user's network computes what it did in training.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from bellmax.exporting.onnx_format.rewrites import REWRITES

# Primitives that only wrap a jaxpr, and the parameter that holds it.
_WRAPPERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_MOST_UNROLLED = 32  # Enough for a binary search, as in `jnp.interp`.


def simplify(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., list[Any]]:
    """Inlines nested calls, eliminates common subexpressions, and folds constants.

    Scores, values and quantiles then share one torso. Spectral norms, distorted levels and their
    cosines become constants, whatever operations a user's own risk measure uses.

    Args:
      function: maps arrays to a list of arrays.
      inputs: the shape and type of each argument.

    Returns:
      The same function, for arguments of exactly those shapes.
    """
    nested = jax.make_jaxpr(function)(*inputs)
    flat = jax.make_jaxpr(lambda *arrays: _Interpreter().run(nested, arrays))(*inputs)
    return core.jaxpr_as_fun(flat)


class _Interpreter:
    """Evaluates jaxprs on constants and tracers, and caches the results of each operation."""

    def __init__(self) -> None:
        # The operands are kept too, so that no other object gets the `id` of one.
        self._known: dict[Hashable, tuple[list[Any], Sequence[Any]]] = {}

    def run(self, program: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*constants, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            results = self._apply(equation, read(equation.invars))
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name in _WRAPPERS:
            return self.run(params[_WRAPPERS[primitive.name]], operands)
        if primitive.name == "call_hi_primitive":  # JAX expands these only when it compiles.
            expansion = functools.partial(primitive.to_lojax, **params)
            return self.run(jax.make_jaxpr(expansion)(*operands), operands)
        if params.get("branches_platforms"):  # In `platform_dependent`, the default comes last.
            return self.run(params["branches"][-1], operands[1:])
        if primitive.name == "scan" and _is_short_repetition(equation):
            return self._unroll(equation, operands)
        key = (primitive, *params.items(), *map(_identify, operands))
        if key not in self._known:
            self._known[key] = operands, _compute(primitive, operands, params)
        return self._known[key][1]

    def _unroll(self, scan: Any, operands: list[Any]) -> list[Any]:
        split = len(operands) - len(scan.outvars)
        constants, carry = operands[:split], operands[split:]
        for _ in range(scan.params["length"]):
            carry = self.run(scan.params["jaxpr"], [*constants, *carry])
        return carry


def _compute(primitive: Any, operands: list[Any], params: dict[str, Any]) -> Sequence[Any]:
    if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
        with jax.ensure_compile_time_eval():
            results = primitive.bind(*operands, **params)
    elif primitive.name in REWRITES:
        results = REWRITES[primitive.name](primitive, *operands, **params)
    else:
        results = primitive.bind(*operands, **params)
    return results if primitive.multiple_results else [results]


def _identify(operand: Any) -> Hashable:
    """Returns a cache key: the value of a constant, or the identity of a tracer or random key."""
    dtype = jax.typeof(operand).dtype
    if isinstance(operand, jax.core.Tracer) or jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return id(operand)
    array = np.asarray(operand, dtype)
    return dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _is_short_repetition(scan: Any) -> bool:
    """Checks that a scan has few steps, and has no stacked inputs or outputs."""
    body = scan.params["jaxpr"]
    outer = [atom.aval.shape for atom in (*scan.invars, *scan.outvars)]
    inner = [aval.shape for aval in (*body.in_avals, *body.out_avals)]
    return outer == inner and scan.params["length"] <= _MOST_UNROLLED
