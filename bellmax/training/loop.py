"""`Loop`, the base class of the host, compiled and offline loops."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from bellmax.agents import Learner, ReplayLearner, units
from bellmax.config import Config
from bellmax.envs import Task
from bellmax.envs.base import Snapshot
from bellmax.envs.seeds import derive_seed
from bellmax.envs.statistics import EpisodeStatistics, logged_envs
from bellmax.errors import UserError
from bellmax.hardware import device, memory, sharding
from bellmax.training import starting
from bellmax.training.demonstrations import Demonstrations
from bellmax.training.schedule import UpdateSchedule

CALIBRATION_STEPS = 4096  # The normalization is fitted to at most this many observations.
_ENV_BYTES = 100  # A loop needs at least this much memory for each environment.


class Loop(abc.ABC):
    """Trains an agent, and writes nothing to disk.

    Iterating yields the agent's state and the metrics every `log_steps`. Pausing a loop never
    changes what it computes.

    Attributes:
      config: the settings, with every percentage converted to steps.
      learner: the agent's pure functions.
      task: the environment, or None for an offline loop without one.
      has_lost_episodes: whether an environment has failed in `advance`. A snapshot is then still
        valid, and starts new episodes when it is restored.
    """

    has_lost_episodes = False

    def __init__(self, config: Config, task: Task | None, learner: Learner) -> None:
        config.agent.check_actions(learner.spec)
        memory.require({"--num_envs": config.num_envs * _ENV_BYTES})
        flag, size = "num_envs", config.num_envs
        if isinstance(learner, ReplayLearner):
            flag, size = "batch_size", config.batch_size
        if size % sharding.count():
            raise UserError(f"--{flag} must be a multiple of the {sharding.count()} devices.")
        self.config, self.task, self.learner = config, task, learner
        self.schedule = UpdateSchedule.of(config)
        self.statistics = EpisodeStatistics(config.num_envs)
        self._rng = np.random.default_rng(derive_seed(config.seed, "host"))
        self.floors = np.zeros(config.num_envs)  # Each environment's final epsilon.
        if learner.explore:
            self.floors = learner.explore.floors(config.num_envs, self._rng)
        self.demos = None
        if config.demos and isinstance(learner, ReplayLearner):
            self.demos = Demonstrations(learner, config)
        self._start_record: dict[str, Any] | None = None

    def _with_source_weights(self, fresh: Any) -> Any:
        """Copies the weights of `--start_from` into a fresh state."""
        state, self._start_record = starting.start(self.config, self.learner, fresh)
        return state

    def _with_own_reward_unit(self) -> Any:
        """Returns a fine-tuned state whose unit of reward suits the rewards seen so far."""
        return units.forget_other_rewards(self.state, self.learner.agent, self.largest_reward)

    @property
    def _keeps_scaling(self) -> bool:
        return bool(self._start_record and self._start_record["keeps_scaling"])

    @property
    @abc.abstractmethod
    def steps(self) -> int:
        """The number of steps so far, summed over all environments."""

    @property
    @abc.abstractmethod
    def updates(self) -> int:
        """The number of updates so far."""

    @property
    @abc.abstractmethod
    def state(self) -> Any:
        """The agent's state."""

    @abc.abstractmethod
    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        """Trains until `until_steps` is reached, the budget is spent, or `pause()` is true."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raises RunError if the loss has become NaN or infinite."""

    @abc.abstractmethod
    def recent_observations(self) -> np.ndarray:
        """Returns some packed training observations, [B, ...]. There may be none."""

    @property
    def largest_reward(self) -> float:
        """The largest absolute raw reward so far."""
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
        """Returns the numbers of `steps`, `updates` and `episodes` so far."""
        return {"steps": self.steps, "updates": self.updates, "episodes": self.statistics.episodes}

    def drain(self) -> dict[str, float]:
        """Returns the counters, the schedules' values, and mean metrics since the last call."""
        record: dict[str, float] = dict(self.counts())
        if explore := self.learner.explore:
            steps = np.maximum(0, self.steps - self.schedule.first_step)
            epsilon = explore.epsilon(self.floors, steps, self.statistics.episodes).tolist()
            record["epsilon"] = sum(epsilon) / len(epsilon)
            record |= {f"worker/{env}/epsilon": epsilon[env] for env in logged_envs(len(epsilon))}
        if isinstance(self.learner, ReplayLearner):
            record |= self.learner.sampling.sample_options(self.steps)
        return record | self._drain_updates() | self.statistics.drain()

    @abc.abstractmethod
    def _drain_updates(self) -> dict[str, float]:
        """Returns the means of the updates' metrics since the last call."""

    def task_record(self) -> dict[str, Any]:
        """Describes the task and its data, for the run's `config.json`."""
        record: dict[str, Any] = {"spec": dataclasses.asdict(self.learner.spec)}
        if self.demos:
            record["demos"] = {
                "fingerprint": self.demos.dataset.fingerprint,
                "steps": len(self.demos.dataset),
                "steps_per_batch": self.demos.batch_size,
            }
        return record | ({"start": self._start_record} if self._start_record else {})

    def execution(self) -> dict[str, Any]:
        """Returns the resolved hardware settings that can change the run's results."""
        return {} if device.platform() == "cpu" else self.config.numerics._asdict()

    def first_env(self) -> Snapshot | None:
        """Returns a snapshot of the first environment, if it may carry state between episodes."""
        return None

    def describe_restored(self, restarted: int) -> str:
        """Describes what `restore` brought back besides the agent."""
        count, kept = self.config.num_envs, "the rollout so far"
        if isinstance(self.learner, ReplayLearner):
            stored = min(self.steps, self.learner.sampling.capacity_steps)
            kept = f"a replay buffer of {stored:,} steps"
        return f"{kept} and {count - restarted} of {count} environment(s)"

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Returns what a checkpoint needs, apart from the rows of `tables`."""

    @property
    @abc.abstractmethod
    def tables(self) -> dict[str, Any]:
        """The large tables, such as the replay buffer, which checkpoints save incrementally."""

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        """Restores a snapshot. Returns how many environments had to start a new episode."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends any processes and threads."""

    @abc.abstractmethod
    def release(self) -> None:
        """After `close`, frees the stored steps even if something still refers to the loop."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
