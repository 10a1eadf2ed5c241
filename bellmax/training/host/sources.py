"""The sources of batches on the host: a replay, a rollout, and a data set."""

import abc
import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import ReplayLearner, RolloutLearner, states
from bellmax.config import Config
from bellmax.datasets import Episodes
from bellmax.hardware.memory import available_bytes
from bellmax.replay.device import Ring, batch_shapes
from bellmax.replay.frames import FrameStore
from bellmax.replay.priorities import FIRST_PRIORITY, PrioritySampler
from bellmax.replay.resident import resident_replay
from bellmax.replay.sampling import priorities_of
from bellmax.replay.windows import Window
from bellmax.spaces.steps import Batch, Rollout, Transition
from bellmax.training.demonstrations import own_batch_size
from bellmax.training.learning import Feedback, Source, owner_of_replay, require_built_in_replay
from bellmax.training.loop import CALIBRATION_STEPS
from bellmax.training.schedule import UpdateSchedule

_PRIORITY_BYTES = 40  # For each step of a data set: the tree, and a checkpoint's copies.
_KEPT_ROWS = 8  # Of a rollout that has been learned from, as a sample of its observations.
_CALIBRATION_BYTES = 1 << 29  # Of large pictures, the input scaling is fitted to fewer.


class HostSource(Source):
    """A source of NumPy batches.

    Attributes:
      needs: the bytes that it will take, by flag.
      wants_errors: whether `learned` reads the updates' errors. It is known after `start`.
    """

    needs: dict[str, float]
    wants_errors = False

    @abc.abstractmethod
    def start(self) -> None:
        """Allocates what it needs."""

    @abc.abstractmethod
    def shapes(self, count: int) -> Any:
        """The shapes and types of a draw of `count` batches, or None if only a draw can tell."""

    @abc.abstractmethod
    def observations(self) -> np.ndarray:
        """A sample of those stored, [B, ...]."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows of `tables`."""

    @property
    def tables(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        """Undoes `snapshot`."""


class OnlineSource(HostSource):
    """A source that keeps an actor's steps until they are learned from.

    Attributes:
      frames: if they stay on the device, their store. The steps that are added and the batches that
        are drawn then hold ids for observations. `shapes` and checkpoints are the same either way.
      size_flag: the flag that sets how many steps are kept.
      wants_memory: whether the next `add` reads the actor's memory.
    """

    frames: FrameStore | None = None
    size_flag: str
    wants_memory = False

    @abc.abstractmethod
    def add(self, step: Transition, memory: Any, extras: Any) -> None:
        """Takes a step, the actor's memory from before it, and the agent's extras."""

    @abc.abstractmethod
    def truncate(self, which: np.ndarray) -> None:
        """Ends the current episodes of the environments marked in `which`, as a time limit does."""


class ReplaySource(OnlineSource):
    size_flag = "--agent.replay.capacity_steps"

    def __init__(self, learner: ReplayLearner, config: Config, *, on_device: bool = False) -> None:
        self._learner, self._config, self._batch_size = learner, config, own_batch_size(config)
        sampling, spec, num_envs = learner.sampling, learner.spec, config.num_envs
        # Pages that are never written take no memory, so a short run needs only its own steps.
        kept_steps = min(sampling.capacity_steps, config.step_limit) + 2 * num_envs
        if on_device:
            draw = self.shapes(UpdateSchedule.of(config).cycle)
            self.frames = FrameStore(
                spec, num_envs=num_envs, rows=kept_steps // num_envs, draw=draw
            )
            spec = self.frames.id_spec
        step_bytes = sampling.replay_class.step_bytes(spec) + _extras_bytes(learner)
        self.needs = {self.size_flag: step_bytes * kept_steps}
        if sampling.capacity_steps > max(kept_steps, available_bytes() / step_bytes):
            # The system may refuse even to reserve the pages that this run will never write.
            self._learner = copy.copy(learner)
            self._learner.sampling = dataclasses.replace(sampling, capacity_steps=kept_steps)

    def start(self) -> None:
        learner, num_envs = self._learner, self._config.num_envs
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
        self.wants_errors = hasattr(self.replay, "update_priorities")

    def shapes(self, count: int) -> Batch | None:
        if owner_of_replay(self._learner):
            return None
        shape = count, self._batch_size
        return _batch_shapes(self._learner, shape, weighted=self.wants_errors)

    def add(self, step: Transition, memory: Any, extras: Any) -> None:
        if extras is None:  # A user's own replay need not know of them.
            self._add(step)
        else:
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


class RolloutSource(OnlineSource):
    size_flag = batch_flag = "--agent.segment_steps or --num_envs"

    def __init__(self, learner: RolloutLearner, config: Config, *, on_device: bool = False) -> None:
        self._learner, self._num_envs = learner, config.num_envs
        spec = learner.spec
        if on_device:
            rows = learner.agent.segment_steps
            self.frames = FrameStore(spec, num_envs=self._num_envs, rows=rows, draw=self.shapes(1))
            spec = self.frames.id_spec
        self._row_shapes = Ring.shapes(spec, (self._num_envs,), learner.initial_extras(1))
        self.needs = {}

    @property
    def wants_memory(self) -> bool:  # type: ignore[override]
        return not self._rows

    def start(self) -> None:
        self._rows: list[Ring] = []
        self._learned_rows: list[Ring] = []
        self._memory, self._carry = jax.tree.map(np.array, self._blank())

    def shapes(self, count: int) -> Rollout:
        learner = self._learner
        shape = learner.agent.segment_steps, self._num_envs
        ring = Ring.shapes(learner.spec, shape, learner.initial_extras(1))
        return jax.eval_shape(lambda ring: _as_draw(ring, *self._blank()), ring)

    def add(self, step: Transition, memory: Any, extras: Any) -> None:
        if not self._rows:
            self._memory = jax.device_get(memory)
        self._rows.append(Ring(step._replace(metrics=()), extras))

    def observations(self) -> np.ndarray:
        if not (rows := self._rows or self._learned_rows):
            return np.zeros(0)
        obs = np.concatenate([row.steps.obs for row in rows])
        obs = obs[:: len(obs) // CALIBRATION_STEPS + 1]
        return self.frames.read(obs) if self.frames else obs

    def draw(self, random: Any, steps: int, count: int | None) -> tuple[Rollout, None]:
        return _as_draw(self._stacked(), self._memory, self._carry), None

    def learned(self, feedback: Feedback) -> None:
        self._learned_rows = self._rows[-_KEPT_ROWS:]
        self._rows, self._carry = [], jax.tree.map(np.array, feedback.carry)

    def snapshot(self) -> dict[str, Any]:
        steps, extras = self._stacked()
        if self.frames:
            steps = _map_observations(self.frames.read, steps)
        start = states.to_leaves((self._memory, self._carry))
        return {"rollout": {"steps": steps._asdict(), "extras": extras, "start": start}}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        rollout = saved["rollout"]
        start = states.from_leaves(self._blank(), rollout["start"])
        self._memory, self._carry = jax.tree.map(np.array, start)
        steps = Transition(**rollout["steps"])._replace(metrics=())
        if self.frames:
            steps = _map_observations(self.frames.add_observations, steps)
        ring = Ring(steps, rollout.get("extras"))
        self._rows = [jax.tree.map(lambda x, t=t: x[t], ring) for t in range(len(steps.action))]

    def truncate(self, which: np.ndarray) -> None:
        if not self._rows:
            self._carry = self._learner.forget(self._carry, which)
            return
        last, extras = self._rows[-1]
        last = last._replace(truncated=last.truncated | which, done=last.done | which)
        self._rows[-1] = Ring(last, extras)

    def _blank(self) -> tuple[Any, Any]:
        memory = self._learner.initial_memory(self._num_envs)
        return memory, self._learner.initial_carry(self._num_envs)

    def _stacked(self) -> Ring:
        def stack(row: jax.ShapeDtypeStruct, *values: np.ndarray) -> np.ndarray:
            return np.array(values, row.dtype).reshape(-1, *row.shape)

        return jax.tree.map(stack, self._row_shapes, *self._rows)


class DatasetSource(HostSource):
    """Draws from the steps of `episodes`, by their ranks."""

    def __init__(self, learner: ReplayLearner, config: Config, episodes: Episodes) -> None:
        require_built_in_replay(learner, "--data", "Use --agent.replay=uniform or prioritized.")
        self._learner, self._batch_size, self._episodes = learner, own_batch_size(config), episodes
        self._priorities = priorities_of(learner.sampling)
        self._sampler: PrioritySampler | None = None
        self.wants_errors = self._priorities is not None
        priority_bytes = self.wants_errors * episodes.steps * _PRIORITY_BYTES
        self.needs = {"--data_share, or use --agent.replay=uniform": priority_bytes}

    def start(self) -> None:
        if self._priorities is not None:
            self._sampler = PrioritySampler(self._episodes.steps, self._priorities)
            self._sampler.set_priorities(self._all_ranks(), np.array(FIRST_PRIORITY))

    def shapes(self, count: int) -> Batch:
        return _batch_shapes(self._learner, (count, self._batch_size), weighted=self.wants_errors)

    def observations(self) -> np.ndarray:
        ranks = self._episodes.sample(CALIBRATION_STEPS)
        return self._episodes.obs(self._episodes.locate(ranks).row)

    def draw(self, random: Any, steps: int, count: int | None) -> tuple[Batch, np.ndarray]:
        assert count
        shape, weight = (count, self._batch_size), None
        if self._sampler:
            beta = self._learner.sampling.sample_options(steps)["beta"]
            ranks, weight = self._sampler.draw(shape, random, beta, self._episodes.steps)
        else:
            ranks = (random.random(shape) * self._episodes.steps).astype(np.intp)
        batch = self._episodes.windows(ranks, **self._learner.window_options())
        return batch._replace(weight=weight), ranks

    def learned(self, feedback: Feedback) -> None:
        if self._sampler and feedback.errors is not None:
            self._sampler.set_errors(feedback.slots, feedback.errors)

    def snapshot(self) -> dict[str, Any]:
        return {"priorities": self._sampler and self._sampler.tree.get(self._all_ranks())}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        if self._sampler:
            self._sampler.set_priorities(self._all_ranks(), saved["priorities"])

    def _all_ranks(self) -> np.ndarray:
        return np.arange(self._episodes.steps)


def _batch_shapes(learner: ReplayLearner, shape: tuple[int, ...], *, weighted: bool) -> Batch:
    window = Window.of(learner.window_options())
    shapes = batch_shapes(learner.spec, window, shape, learner.initial_extras(1))
    return shapes._replace(weight=shapes.reward if weighted else None)


def _extras_bytes(learner: ReplayLearner) -> int:
    return states.count_bytes(learner.initial_extras(1))


def _map_observations(
    function: Callable[[np.ndarray], np.ndarray], steps: Transition
) -> Transition:
    return steps._replace(obs=function(steps.obs), next_obs=function(steps.next_obs))


def _as_draw(ring: Ring, memory: Any, carry: Any) -> Rollout:
    """A rollout is always the only batch of its draw."""
    rollout = Rollout(ring.steps, memory, carry, extras=ring.extras)
    return jax.tree.map(lambda x: x[None], rollout)
