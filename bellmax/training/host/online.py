"""The host loop: environments and replay in Python, the agent compiled."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from bellmax.agents.base import ReplayLearner
from bellmax.agents.rollout import RolloutLearner
from bellmax.config import Config
from bellmax.envs.base import derive_seed
from bellmax.errors import RunError, UserError
from bellmax.hardware import device, hosts
from bellmax.replay import Replay
from bellmax.training.host.actor import Actor
from bellmax.training.host.base import HostBatchLoop
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.shared_envs import SharedEnvs
from bellmax.training.host.sources import OnlineSource, ReplaySource, RolloutSource


class HostLoop(HostBatchLoop):
    """Trains on any environment, stepping it from Python. It writes nothing to disk.

    Iterating gives the agent's state and the metrics every `log_steps`. The next iteration may
    donate that state, so copy what you keep.

        with HostLoop(config) as loop:
            for state, metrics in loop:
                ...

    Args:
      config: the run's settings, as `bellmax.configure` gives them.

    Attributes:
      envs: the training environments.
    """

    _source: OnlineSource

    def __init__(self, config: Config) -> None:
        device.current()
        config = config.in_steps()
        task = config.task()
        super().__init__(config, task, learner := config.agent.bind(task.spec))
        seed, num_envs = config.seed, config.num_envs
        self._steps = 0
        if isinstance(learner, ReplayLearner):
            self._source = ReplaySource(learner, config)
        else:
            assert isinstance(learner, RolloutLearner)
            self._source = RolloutSource(learner, config)
        env_bytes = num_envs * (1000 + 4 * math.prod(task.spec.obs_shape))
        self._start_learning({"--num_envs": env_bytes})
        exploration = Exploration(
            self._epsilon, seed=derive_seed(seed, "explore"), num_envs=num_envs
        )
        self._actor = Actor(learner, self._updater, exploration, seed=seed, num_envs=num_envs)
        self.envs = (task.open if hosts.size() == 1 else functools.partial(SharedEnvs, task))(
            num_envs=num_envs,
            seed=derive_seed(seed, "train"),
            processes=config.processes,
            metrics=config.metrics.get() if config.metrics else None,
        )

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def replay(self) -> Replay:
        """The experience of an agent that keeps a replay."""
        if not isinstance(self._source, ReplaySource):
            raise UserError(f"The {self.config.agent.choice_name} agent has no replay.")
        return self._source.replay

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        until_steps = min(until_steps, self.config.step_limit)
        episodes, due = self.config.episodes or math.inf, self.schedule.next_cycle(self.updates)
        while self._steps < until_steps and self.statistics.episodes < episodes:
            self._collect()
            while due <= self._steps:
                if not self._updater.updates:
                    self._calibrate()
                self._learn(self.schedule.cycle)
                due = self.schedule.next_cycle(self._updater.updates)
            if pause():
                break
        self.check()

    def _collect(self) -> None:
        envs, actor = self.envs, self._actor
        before = actor.memory
        actions = actor.act(envs.obs, envs.mask, self._steps, self.statistics.episodes)
        self._steps += envs.num_envs
        try:
            step = envs.step(actions)
        except RunError as error:
            raise RunError(f"Step {self._steps:,}: {error}") from error.__cause__
        extras = None if actor.extras is None else actor.step_extras(step, before, self._steps)
        self._source.add(step, before, extras)
        if self.statistics.add(step) and before is not None:
            actor.memory = self.learner.forget(actor.memory, step.done)

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "steps": self._steps,
            "envs": self.envs.snapshot(),
            "tally": self.statistics.snapshot(),
            **self._actor.snapshot(),
        }

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        super().restore(saved, load_table)
        self._steps = saved["steps"]
        self.statistics.restore(saved["tally"])
        restarted = self.envs.restore(saved["envs"])
        self._source.truncate(restarted)
        self.statistics.restart(restarted)
        self._actor.restore(saved, restarted)
        return int(restarted.sum())

    def close(self) -> None:
        super().close()
        self.envs.close()
