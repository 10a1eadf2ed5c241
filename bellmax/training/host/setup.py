"""Builds the parts of a `HostLoop`."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable

import jax

from bellmax.agents import ReplayLearner, RolloutLearner, states
from bellmax.config import Config
from bellmax.envs import Envs, Task
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import hosts, memory
from bellmax.hardware.packing import Packed
from bellmax.training.host import allocation, numpy_program, placement
from bellmax.training.host.actor import Actor, NumpyActor
from bellmax.training.host.device_actor import DeviceActor, DevicePolicy
from bellmax.training.host.device_frames import FrameActor, FramePolicy
from bellmax.training.host.shared_envs import SharedEnvs
from bellmax.training.host.sources.base import OnlineSource
from bellmax.training.host.sources.replay import ReplaySource
from bellmax.training.host.sources.rollout import RolloutSource
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop

_log = logging.getLogger("bellmax")


def allocate(loop: Loop, groups: int) -> tuple[OnlineSource, Updater, DevicePolicy]:
    """Allocates the replay buffer or rollout and the agent's state, if they fit in memory."""
    on_device = placement.wants_frames_on_device(loop.config, loop.learner)
    try:
        return _allocate(loop, groups, on_device=on_device)
    except memory.AcceleratorShortageError:
        if not on_device or loop.config.frame_store != "auto":
            raise
    source, updater, policy = _allocate(loop, groups, on_device=False)
    _log.warning(
        "The frames do not fit on the accelerator, so they stay on the host, which is slower. "
        "Lower %s to move them there.",
        source.size_flag,
    )
    return source, updater, policy


def _allocate(
    loop: Loop, groups: int, *, on_device: bool
) -> tuple[OnlineSource, Updater, DevicePolicy]:
    config, learner = loop.config, loop.learner
    env_needs = {"--num_envs": config.num_envs * (1000 + 4 * math.prod(learner.spec.obs_shape))}
    memory.require(env_needs)
    if isinstance(learner, ReplayLearner):
        source: OnlineSource = ReplaySource(learner, config, on_device=on_device)
    else:
        assert isinstance(learner, RolloutLearner)
        source = RolloutSource(learner, config, on_device=on_device)
    updater, size = allocation.make_updater(loop, source), math.ceil(config.num_envs / groups)
    if frames := source.frames:
        policy: DevicePolicy = FramePolicy(loop, updater, size, frames)
        frame_needs = {source.size_flag: states.count_bytes(frames.template)}
        allocation.allocate_state(loop, source, updater, policy, env_needs, frame_needs)
        frames.start()
    else:
        policy = DevicePolicy(loop, updater, size)
        allocation.allocate_state(loop, source, updater, policy, env_needs)
    return source, updater, policy


def open_envs(config: Config, task: Task, groups: int) -> Envs:
    start: Callable[..., Envs] = task.open
    if hosts.size() > 1:
        start = functools.partial(SharedEnvs, task)
    elif groups > 1:
        start = functools.partial(task.open, groups=groups)
    return start(
        num_envs=config.num_envs,
        seed=derive_seed(config.seed, "train"),
        processes=config.processes,
        metrics=config.metrics.get() if config.metrics else None,
    )


def make_actor(
    loop: Loop, updater: Updater, policy: DevicePolicy, envs: Envs, part: slice
) -> Actor:
    """Returns the fastest kind of actor that can run the agent's network."""
    if isinstance(policy, FramePolicy):
        return FrameActor(loop, updater, envs, part, policy)
    learner, spec = loop.learner, loop.learner.spec

    def scores(acting: Packed, obs: jax.Array) -> jax.Array:
        return learner.scores(updater.weights_of(acting), obs)

    if learner.acts_greedily:
        obs = jax.ShapeDtypeStruct((envs.num_envs, *spec.obs_shape), spec.obs_dtype)
        with contextlib.suppress(numpy_program.UnsuitableError):
            program = numpy_program.translate(scores, updater.acting_template, obs)
            return NumpyActor(loop, updater, envs, part, program)
    return DeviceActor(loop, updater, envs, part, policy)
