"""Compiles the update, and allocates the agent's state once everything is known to fit."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import sizes, states
from bellmax.hardware import device, memory
from bellmax.training.demonstrations import mix
from bellmax.training.host.device_actor import DevicePolicy
from bellmax.training.host.overlap import OverlappingUpdater
from bellmax.training.host.sources.base import HostSource
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop


def make_updater(loop: Loop, source: HostSource) -> Updater:
    kind = OverlappingUpdater if loop.config.overlap else Updater
    return kind(
        loop.learner,
        loop.schedule,
        seed=loop.config.seed,
        wants_errors=source.wants_errors,
        numerics=loop.config.numerics,
    )


def allocate_state(
    loop: Loop,
    source: HostSource,
    updater: Updater,
    policy: DevicePolicy | None = None,
    env_needs: Mapping[str, float] | None = None,
    frame_needs: Mapping[str, float] | None = None,
) -> None:
    """Raises UserError if memory is short. The needs map the flags that set a size to its bytes."""
    flag, batches = source.batch_flag, _batch_shapes(loop, source)
    if loop.schedule.cycle > loop.config.batch_size:
        flag = f"--updates_per_cycle or {flag}"
    host_needs = memory.add(source.needs, env_needs or {})
    optional = bool(frame_needs) and loop.config.frame_store == "auto"
    needs = memory.add(
        frame_needs or {},
        sizes.memory_needs(loop.learner, updater.template),
        {flag: 2 * states.count_bytes(batches)},
    )
    device.require_memory(needs, host_needs, optional=optional)  # Compiling can take long.
    if batches is not None:  # Otherwise the first update compiles.
        size = policy.compile_update(batches) if policy else updater.compile(batches).scratch_bytes
        needs = memory.add(needs, {sizes.scratch_flags(loop.learner, flag): size})
    if policy:  # An update and the call that is queued behind it hold their memory together.
        needs = memory.add(needs, {"--num_envs": policy.compile_acting()})
    device.require_memory(needs, host_needs, optional=optional)
    updater.start()


def _batch_shapes(loop: Loop, source: HostSource) -> Any:
    """Returns the shapes of one cycle's batches, with any demonstrations."""
    cycle, demos = loop.schedule.cycle, loop.demos
    if not demos:
        return source.shapes(cycle)
    example = demos.windows(np.zeros((1, demos.batch_size), int))
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((cycle, *x.shape[1:]), x.dtype), example)
    return jax.eval_shape(mix, source.shapes(cycle), shapes)
