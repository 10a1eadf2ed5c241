"""Serializes a policy's network with `jax.export`, for any batch size and any kind of device.

The network is traced on a batch of one, and `vmap` adds the batch axis, whose size is symbolic. So
a module may call `len(x)`, or reshape by the batch size. A few operations do not support a symbolic
size, such as the bitcast that reads floats packed beside an image. Such programs loop over rows.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
from jax import Array

from bellmax.agents import Learner, states
from bellmax.exporting.runtime import PROGRAM, QUANTILES, SAMPLER, with_known_sizes
from bellmax.hardware.device import EXACT
from bellmax.policies.forward import first_memory, forward, has_output, sample
from bellmax.storage import exports

_PLATFORMS = ("cpu", "cuda", "tpu")
_FRAMES = "jax_traceback_in_locations_limit"


def memory_shapes(learner: Learner) -> list[tuple[int, ...]]:
    """Returns the row shapes of a program's `memory`, which is a list of at most one array."""
    memory = first_memory(learner)
    return [] if memory is None else [memory.shape[1:]]


def serialize(learner: Learner, weights: Mapping[str, Any], stochastic: bool) -> dict[str, bytes]:
    """Returns the programs by file name. They take the plain `weights` as a flat dict of arrays.

    `PROGRAM` is (weights, obs, memory) -> (outputs, memory). An agent with a return distribution
    also gets `QUANTILES`, which is (weights, obs, memory, levels [L]) -> [B, L, A]. A `stochastic`
    policy gets `SAMPLER`, which is (weights, obs, memory after obs, mask, seeds) -> indices [B].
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

    def sampler(arrays: Any, obs: Array, memory: list[Array], mask: Array, seed: Array) -> Array:
        weights = states.weights_from_plain(exports.unflatten(layout, arrays))
        return sample(learner, weights, obs, memory[0] if memory else None, mask, seed)

    spec = learner.spec
    size, count = jax.export.symbolic_shape("batch, levels")
    obs = jax.ShapeDtypeStruct((size, *spec.obs_shape), spec.obs_dtype)
    memory = [jax.ShapeDtypeStruct((size, *shape), jnp.float32) for shape in memory_shapes(learner)]
    programs = {PROGRAM: _export_batched(step, arrays, (obs, memory))}
    if has_output(learner, live, "quantiles"):
        levels = jax.ShapeDtypeStruct((count,), jnp.float32)
        programs[QUANTILES] = _export_batched(quantiles, arrays, (obs, memory), levels)
    if stochastic:
        mask = jax.ShapeDtypeStruct((size, sum(spec.choices)), bool)
        seeds = jax.ShapeDtypeStruct((size,), jnp.uint32)
        programs[SAMPLER] = _export_batched(sampler, arrays, (obs, memory, mask, seeds))
    return programs


def map_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Works as `jax.vmap` does, but with a loop over the rows."""
    return lambda *batches: jax.lax.map(lambda row: function(*row), batches)


def _export_batched(
    function: Callable[..., Any], arrays: Any, batches: tuple[Any, ...], *shared: Any
) -> bytes:
    """Exports `function`, which takes `arrays`, a row of each of `batches`, and `shared`."""
    arguments = (arrays, *batches, *shared)

    def batched(over_rows: Any, arrays: Any, *rest: Any) -> Any:
        own, common = rest[: len(batches)], rest[len(batches) :]
        return over_rows(lambda *row: function(arrays, *row, *common))(*own)

    try:
        return _export(functools.partial(batched, jax.vmap), arguments)
    except Exception:  # Each operation raises its own kind of error for a symbolic size.
        return _export(functools.partial(batched, map_rows), arguments)


def _export(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    with _without_locations(), jax.default_matmul_precision(EXACT.matmul_precision):
        exported = jax.export.export(jax.jit(function), platforms=_PLATFORMS)(*arguments)
    # Some operations fail only once the sizes are filled in, which compiling does.
    jax.jit(exported.call).lower(*jax.tree.map(with_known_sizes, arguments)).compile()
    return bytes(exported.serialize())


@contextlib.contextmanager
def _without_locations() -> Iterator[None]:
    """Turns off source locations, which would put this machine's paths into a program."""
    frames = jax.config.values[_FRAMES]
    jax.config.update(_FRAMES, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES, frames)
