"""How steps collected on the host become an agent's batches: through a replay, or as rollouts."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import states
from bellmax.agents.base import ReplayLearner
from bellmax.agents.rollout import RolloutLearner
from bellmax.config import Config
from bellmax.replay import PrioritizedReplay
from bellmax.spec import Spec
from bellmax.structs import Batch, Rollout, Transition
from bellmax.training.host.updater import Updater
from bellmax.training.loop import CALIBRATION_STEPS
from bellmax.training.schedule import UpdateSchedule


class Feed(abc.ABC):
    """Keeps steps until they are learned from.

    Attributes:
      shapes: those of a cycle's batches, [updates, ...].
      size_flag: the flag that sets their size.
      needs: the bytes that the feed itself will take, by flag.
    """

    wants_errors = False
    shapes: Any
    size_flag: str
    needs: dict[str, float]

    @abc.abstractmethod
    def start(self) -> None:
        """Allocates what it needs."""

    @abc.abstractmethod
    def add(self, step: Transition, memory: Any) -> None:
        """Takes a step, and the actor's memory from before it."""

    @abc.abstractmethod
    def observations(self) -> np.ndarray:
        """A sample of those stored, [B, ...]."""

    @abc.abstractmethod
    def learn(self, updater: Updater, steps: int) -> None:
        """Runs one cycle of updates."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows of `tables`."""

    @property
    def tables(self) -> dict[str, Any]:
        return {}

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        """Undoes `snapshot`."""

    @abc.abstractmethod
    def truncate(self, which: np.ndarray) -> None:
        """Ends the current episodes of the environments marked in `which`, as a time limit does."""


class ReplayFeed(Feed):
    size_flag = "--batch_size"

    def __init__(self, learner: ReplayLearner, config: Config, rng: np.random.Generator) -> None:
        self._learner, self._config, self._rng = learner, config, rng
        spec, sampling = learner.spec, learner.sampling
        self._cycle = UpdateSchedule.of(config).cycle
        self.wants_errors = issubclass(sampling.replay_class, PrioritizedReplay)
        shape = (self._cycle, config.batch_size)
        self.shapes = batch_shapes(spec, shape, weighted=self.wants_errors)
        # Pages that are never written take no memory, so a short run needs only its own steps.
        kept_steps = min(sampling.capacity_steps, config.step_limit) + 2 * config.num_envs
        step_bytes = sampling.replay_class.step_bytes(spec)
        self.needs = {"--agent.replay.capacity_steps": step_bytes * kept_steps}

    def start(self) -> None:
        self.replay = self._learner.make_replay(self._config.num_envs)

    def add(self, step: Transition, memory: Any) -> None:
        self.replay.add(step)

    def observations(self) -> np.ndarray:
        replay = self.replay
        return replay.get(replay.slots()[:: len(replay) // CALIBRATION_STEPS + 1]).obs

    def learn(self, updater: Updater, steps: int) -> None:
        options = self._learner.sampling.sample_options(steps)
        slots, batches = self.replay.sample(
            self._config.batch_size, self._rng, batches=self._cycle, **options
        )
        fitted, errors, _ = updater.run(batches, self._cycle, slots)
        if fitted is not None and errors is not None:
            assert isinstance(self.replay, PrioritizedReplay)
            self.replay.update_priorities(fitted, errors)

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


class RolloutFeed(Feed):
    size_flag = "--agent.segment_steps or --num_envs"

    def __init__(self, learner: RolloutLearner, config: Config) -> None:
        self._learner, self._num_envs = learner, config.num_envs
        self._step = step_shapes(learner.spec, (config.num_envs,))
        steps = step_shapes(learner.spec, (learner.agent.segment_steps, config.num_envs))
        self.shapes = jax.eval_shape(lambda x: _one_call(Rollout(x, *self._blank())), steps)
        self.needs = {}

    def start(self) -> None:
        self._steps: list[Transition] = []
        self._memory, self._carry = jax.tree.map(np.array, self._blank())

    def _blank(self) -> tuple[Any, Any]:
        return self._learner.initial_memory(self._num_envs), self._learner.initial_carry(
            self._num_envs
        )

    def add(self, step: Transition, memory: Any) -> None:
        if not self._steps:
            self._memory = memory
        self._steps.append(step._replace(metrics=()))

    def _stacked(self) -> Transition:
        return jax.tree.map(
            lambda one, *rows: np.array(rows, one.dtype).reshape(-1, *one.shape),
            self._step,
            *self._steps,
        )

    def observations(self) -> np.ndarray:
        obs = np.concatenate([step.obs for step in self._steps])
        return obs[:: len(obs) // CALIBRATION_STEPS + 1]

    def learn(self, updater: Updater, steps: int) -> None:
        feedback = updater.run(_one_call(Rollout(self._stacked(), self._memory, self._carry)))
        self._steps, self._carry = [], jax.tree.map(np.array, feedback.carry)

    def snapshot(self) -> dict[str, Any]:
        start = states.to_leaves((self._memory, self._carry))
        return {"rollout": {"steps": self._stacked()._asdict(), "start": start}}

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> None:
        start = states.from_leaves(self._blank(), saved["rollout"]["start"])
        self._memory, self._carry = jax.tree.map(np.array, start)
        steps = Transition(**saved["rollout"]["steps"])._replace(metrics=())
        self._steps = [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(len(steps.action))]

    def truncate(self, which: np.ndarray) -> None:
        if self._steps:
            last = self._steps[-1]
            self._steps[-1] = last._replace(
                truncated=last.truncated | which, done=last.done | which
            )
        else:
            self._carry = self._learner.forget(self._carry, which)


def step_shapes(spec: Spec, shape: tuple[int, ...]) -> Transition:
    """The shapes and types of transitions with these leading axes, as agents take them."""
    obs = jax.ShapeDtypeStruct((*shape, *spec.obs_shape), spec.obs_dtype)
    mask = jax.ShapeDtypeStruct((*shape, spec.num_actions), bool) if spec.masked else None
    action, reward, flag = (jax.ShapeDtypeStruct(shape, t) for t in (np.int32, np.float32, bool))
    return Transition(obs, action, reward, obs, flag, flag, flag, mask, mask)


def batch_shapes(spec: Spec, shape: tuple[int, ...], *, weighted: bool) -> Batch:
    step = step_shapes(spec, shape)
    return Batch(
        *(step.obs, step.action, step.reward, step.reward, step.obs, step.mask, step.mask),
        weight=step.reward if weighted else None,
    )


def _one_call(rollout: Rollout) -> Rollout:
    return jax.tree.map(lambda x: x[None], rollout)
