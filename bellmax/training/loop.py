"""What the host, compiled and offline loops have in common."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from bellmax.agents import Learner
from bellmax.agents.base import ReplayLearner
from bellmax.config import Config
from bellmax.envs import Task
from bellmax.envs.seeds import derive_seed
from bellmax.envs.statistics import EpisodeStatistics, logged_envs
from bellmax.errors import UserError
from bellmax.hardware import device, memory, sharding
from bellmax.spaces.steps import AnyArray
from bellmax.training import starting
from bellmax.training.demonstrations import Demonstrations
from bellmax.training.schedule import UpdateSchedule

CALIBRATION_STEPS = 4096  # The most observations that the input scaling is fitted to.
ENV_BYTES = 100  # The least that a loop keeps for each environment.


class Loop(abc.ABC):
    """Trains an agent, and writes nothing to disk.

        with HostLoop(config) as loop:
            for state, metrics in loop:
                ...

    Each iteration covers `log_steps`. The next one may donate the state, so copy what you keep.
    Where the loop is paused has no effect on what it computes.

    Attributes:
      config: the settings, with every span in steps.
      learner: the agent's functions.
      task: the environment, which a loop that learns from data may lack.
    """

    def __init__(self, config: Config, task: Task | None, learner: Learner) -> None:
        config.agent.check_actions(learner.spec)
        memory.require({"--num_envs": config.num_envs * ENV_BYTES})
        flag, size = "num_envs", config.num_envs
        if isinstance(learner, ReplayLearner):
            flag, size = "batch_size", config.batch_size
        if size % sharding.count():
            raise UserError(
                f"{sharding.count()} devices need a --{flag} that is a multiple of that."
            )
        self.config, self.task, self.learner = config, task, learner
        self.schedule = UpdateSchedule.of(config)
        self.statistics = EpisodeStatistics(config.num_envs)
        self._rng = np.random.default_rng(derive_seed(config.seed, "host"))
        self.floors = np.zeros(config.num_envs)
        if learner.explore:
            self.floors = learner.explore.floors(config.num_envs, self._rng)
        self._demos = None
        if config.demos and isinstance(learner, ReplayLearner):
            self._demos = Demonstrations(learner, config)
        self._start_record: dict[str, Any] | None = None

    def _started(self, fresh: Any) -> Any:
        """A fresh state, with the weights of `start_from`."""
        state, self._start_record = starting.start(self.config, self.learner.spec, fresh)
        return state

    @property
    def _keeps_scaling(self) -> bool:
        return bool(self._start_record and self._start_record["keeps_scaling"])

    @property
    @abc.abstractmethod
    def steps(self) -> int:
        """Steps taken, over all environments."""

    @property
    @abc.abstractmethod
    def updates(self) -> int:
        """Updates done."""

    @property
    @abc.abstractmethod
    def state(self) -> Any:
        """The agent's state."""

    @abc.abstractmethod
    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        """Trains until `until_steps` is reached, the budget is spent, or `pause()` is true."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raises RunError if something has stopped being finite."""

    @abc.abstractmethod
    def recent_observations(self) -> np.ndarray:
        """Some packed ones that it has learned from, [B, ...]. There may be none."""

    @property
    def largest_reward(self) -> float:
        """The largest size of a raw reward so far."""
        return self.statistics.largest_reward

    @property
    def finished(self) -> bool:
        """Whether the budget of steps, updates or episodes is spent."""
        episodes = self.config.episodes or math.inf
        return self.steps >= self.config.step_limit or self.statistics.episodes >= episodes

    def __iter__(self) -> Iterator[tuple[Any, dict[str, float]]]:
        period = int(self.config.log_steps)
        while not self.finished:
            self.advance((self.steps // period + 1) * period)
            yield self.state, self.drain()

    def counts(self) -> dict[str, int]:
        """The `steps`, `updates` and `episodes` so far."""
        return {"steps": self.steps, "updates": self.updates, "episodes": self.statistics.episodes}

    def drain(self) -> dict[str, float]:
        """The counters, the schedules' values, and the metrics' means since the last call."""
        record: dict[str, float] = dict(self.counts())
        if self.learner.explore:
            epsilon = self._epsilon(self.steps, self.statistics.episodes).tolist()
            record["epsilon"] = sum(epsilon) / len(epsilon)
            record |= {f"worker/{env}/epsilon": epsilon[env] for env in logged_envs(len(epsilon))}
        if isinstance(self.learner, ReplayLearner):
            record |= self.learner.sampling.sample_options(self.steps)
        return record | self._drain_updates() | self.statistics.drain()

    @abc.abstractmethod
    def _drain_updates(self) -> dict[str, float]:
        """The means of the updates' metrics since the last call."""

    def _epsilon(self, steps: AnyArray, episodes: int) -> np.ndarray:
        if not self.learner.explore:
            return self.floors
        learning_steps = np.maximum(0, steps - self.schedule.first_step)
        return self.learner.explore.epsilon(self.floors, learning_steps, episodes)

    # What a checkpoint needs.

    def task_record(self) -> dict[str, Any]:
        """What the run's record says of the task."""
        record: dict[str, Any] = {"spec": dataclasses.asdict(self.learner.spec)}
        if self._demos:
            record["demos"] = {
                "fingerprint": self._demos.dataset.fingerprint,
                "steps": len(self._demos.dataset),
                "steps_per_batch": self._demos.batch_size,
            }
        return record | ({"start": self._start_record} if self._start_record else {})

    def execution(self) -> dict[str, Any]:
        """The settings of the hardware that can change the run's numbers, as they were resolved."""
        return {} if device.platform() == "cpu" else self.config.numerics._asdict()

    def describe_restored(self, restarted: int) -> str:
        """What `restore` brought back beyond the agent."""
        count, kept = self.config.num_envs, "the rollout so far"
        if isinstance(self.learner, ReplayLearner):
            kept = f"a replay of {min(self.steps, self.learner.sampling.capacity_steps):,} steps"
        return f"{kept} and {count - restarted} of {count} environment(s)"

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows of `tables`."""

    @property
    @abc.abstractmethod
    def tables(self) -> dict[str, Any]:
        """What is too long to be saved whole each time."""

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        """Undoes `snapshot`. Gives the number of environments that had to begin a new episode."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends any processes and threads."""

    @abc.abstractmethod
    def release(self) -> None:
        """After `close`, frees the stored experience now, whatever still refers to the loop."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
