"""A policy's network as `jax.export` programs, for any batch size and any kind of device.

The network is traced on a batch of one, and `vmap` adds the axis of unknown size. A module may
therefore call `len(x)`, or reshape by the batch size. A few operations cannot have such an axis,
such as reading the floats among a picture's bytes. A program with one takes its rows in turn.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
from jax import Array

from bellmax.agents import Learner, states
from bellmax.exporting.runtime import PROGRAM, QUANTILES, with_known_sizes
from bellmax.hardware.device import EXACT
from bellmax.policies.forward import first_memory, forward, has_output
from bellmax.storage import exports

_PLATFORMS = ("cpu", "cuda", "tpu")
_FRAMES = "jax_traceback_in_locations_limit"


def memory_shapes(learner: Learner) -> list[tuple[int, ...]]:
    """The shapes in one row of a program's `memory`, which is a list of one array or of none."""
    memory = first_memory(learner)
    return [] if memory is None else [memory.shape[1:]]


def serialize(learner: Learner, weights: Mapping[str, Any]) -> dict[str, bytes]:
    """The programs by file name. `weights` are plain, and the programs take them flattened.

    `PROGRAM` is (weights, obs, memory) -> (outputs, memory). An agent with a return distribution
    also gets `QUANTILES`, which is (weights, obs, memory, levels [L]) -> [B, L, A].
    """
    layout, arrays = exports.flatten(weights)
    live = states.weights_from_plain(weights)
    has_values = has_output(learner, live, "q_values")

    def run(arrays: Any, obs: Array, memory: list[Array], levels: Array | None) -> dict[str, Any]:
        weights = states.weights_from_plain(exports.unflatten(layout, arrays))
        before = memory[0][None] if memory else None
        outputs = forward(learner, weights, obs[None], before, has_values, levels)
        return jax.tree.map(lambda x: x[0], outputs)

    def step(arrays: Any, obs: Array, memory: list[Array]) -> tuple[dict[str, Array], list[Array]]:
        outputs = run(arrays, obs, memory, None)
        after = outputs.pop("memory")
        return outputs, jax.tree.leaves(after)

    def quantiles(arrays: Any, obs: Array, memory: list[Array], levels: Array) -> Array:
        def at(level: Array) -> Array:
            return run(arrays, obs, memory, level[None])["quantiles"][0]

        return jax.vmap(at)(levels)

    spec = learner.spec
    size, count = jax.export.symbolic_shape("batch, levels")
    obs = jax.ShapeDtypeStruct((size, *spec.obs_shape), spec.obs_dtype)
    memory = [jax.ShapeDtypeStruct((size, *shape), jnp.float32) for shape in memory_shapes(learner)]
    programs = {PROGRAM: _export_batched(step, arrays, obs, memory)}
    if has_output(learner, live, "quantiles"):
        levels = jax.ShapeDtypeStruct((count,), jnp.float32)
        programs[QUANTILES] = _export_batched(quantiles, arrays, obs, memory, levels)
    return programs


def _export_batched(function: Callable[..., Any], *arguments: Any) -> bytes:
    """`function` takes (arrays, obs, memory, ...) for one row, and the program for any number."""

    def together(arrays: Any, obs: Array, memory: list[Array], *rest: Array) -> Any:
        return jax.vmap(lambda *row: function(arrays, *row, *rest))(obs, memory)

    def in_turn(arrays: Any, obs: Array, memory: list[Array], *rest: Array) -> Any:
        return jax.lax.map(lambda row: function(arrays, *row, *rest), (obs, memory))

    try:
        return _export(together, arguments)
    except Exception:  # Which error an operation raises for an unknown size is up to it.
        return _export(in_turn, arguments)


def _export(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    with _without_locations(), jax.default_matmul_precision(EXACT.matmul_precision):
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    # Some operations fail only once the sizes are filled in, which compiling does.
    jax.jit(exported.call).lower(*jax.tree.map(with_known_sizes, arguments)).compile()
    return bytes(exported.serialize())


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """Source locations would put this machine's paths into a program."""
    frames = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES, frames)
