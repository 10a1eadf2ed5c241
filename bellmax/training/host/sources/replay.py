"""Stores steps in a replay buffer on the host, and samples batches from it."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import numpy as np

from bellmax.agents import ReplayLearner, states
from bellmax.config import Config
from bellmax.hardware.memory import available_bytes, require
from bellmax.replay.frames import FrameStore
from bellmax.replay.resident import resident_replay
from bellmax.spaces.steps import Batch, Transition
from bellmax.training.demonstrations import own_batch_size
from bellmax.training.host.sources.base import OnlineSource, draw_shapes
from bellmax.training.learning import Feedback, owner_of_replay
from bellmax.training.loop import CALIBRATION_STEPS
from bellmax.training.schedule import UpdateSchedule

_CALIBRATION_BYTES = 1 << 29  # Limits the sample of large images for the observation normalization.


@runtime_checkable
class _TakesErrors(Protocol):
    def update_priorities(self, slots: Any, errors: Any) -> None: ...


class ReplaySource(OnlineSource):
    size_flag = "--agent.replay.capacity_steps"

    def __init__(self, learner: ReplayLearner, config: Config, *, on_device: bool = False) -> None:
        self._learner, self._batch_size = learner, own_batch_size(config)
        sampling, spec, num_envs = learner.sampling, learner.spec, config.num_envs
        # Pages that are never written take no memory, so a short run needs only its own steps.
        kept_steps = min(sampling.capacity_steps, config.step_limit) + 2 * num_envs
        if on_device:
            draw = self.shapes(UpdateSchedule.of(config).cycle)
            self.frames = FrameStore(
                spec, num_envs=num_envs, rows=kept_steps // num_envs, draw=draw
            )
            spec = self.frames.id_spec
        extras_bytes = states.count_bytes(learner.initial_extras(1))
        step_bytes = sampling.replay_class.step_bytes(spec) + extras_bytes
        self.needs = {self.size_flag: step_bytes * kept_steps}
        require(self.needs)
        if sampling.capacity_steps > max(kept_steps, available_bytes() / step_bytes):
            # The system may refuse even to reserve the pages that this run will never write.
            learner = copy.copy(learner)
            learner.sampling = dataclasses.replace(sampling, capacity_steps=kept_steps)
        self.replay: Any
        if self.frames:
            options = learner.window_options() | {"extras": learner.initial_extras(num_envs)}
            self.replay = resident_replay(
                learner.sampling, self.frames, num_envs=num_envs, **options
            )
            self._add, self._sample = self.replay.add_ids, self.replay.sample_ids
        else:
            self.replay = learner.make_replay(num_envs)
            self._add, self._sample = self.replay.add, self.replay.sample
        self.wants_errors = isinstance(self.replay, _TakesErrors)

    def shapes(self, count: int) -> Batch | None:
        if owner_of_replay(self._learner):
            return None
        shape = count, self._batch_size
        return draw_shapes(self._learner, shape, weighted=self.wants_errors)

    def add(self, step: Transition, actor_states: list[Any], extras: Any = None) -> None:
        self._add(step, extras=extras)

    def observations(self) -> np.ndarray:
        spec = self._learner.spec
        fitting = _CALIBRATION_BYTES // (math.prod(spec.obs_shape) * spec.obs_dtype.itemsize)
        stride = len(self.replay) // min(CALIBRATION_STEPS, fitting + 1) + 1
        slots = self.replay.slots()[::stride]
        if owner_of_replay(self._learner):
            return self.replay.get(slots).obs
        return self.replay._observations(slots)

    def draw(self, random: Any, steps: int, count: int | None) -> tuple[Batch, np.ndarray]:
        options = self._learner.sampling.sample_options(steps)
        slots, batch = self._sample(self._batch_size, random, batches=count, **options)
        return batch, slots

    def learned(self, feedback: Feedback) -> None:
        if feedback.errors is not None:
            self.replay.update_priorities(feedback.slots, feedback.errors)

    def snapshot(self) -> dict[str, Any]:
        return {"replay": self.replay.snapshot()}

    @property
    def tables(self) -> dict[str, Any]:
        return {"replay": self.replay}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        self.replay.restore(saved["replay"])
        load_table("replay", self.replay)

    def truncate(self, which: np.ndarray) -> None:
        self.replay.truncate(which)
