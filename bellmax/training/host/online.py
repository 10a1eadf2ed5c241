"""The host loop: environments and replay in Python, the agent compiled."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from bellmax.agents import states
from bellmax.agents.base import ReplayLearner
from bellmax.agents.rollout import RolloutLearner
from bellmax.config import Config
from bellmax.envs.base import derive_seed
from bellmax.errors import RunError, UserError
from bellmax.hardware import device, hosts
from bellmax.replay import Replay
from bellmax.training.host.actor import Actor
from bellmax.training.host.base import HostedLoop
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.shared_envs import SharedEnvs
from bellmax.training.host.sources import Feed, ReplayFeed, RolloutFeed


class HostLoop(HostedLoop):
    """A `Loop` for any environment.

    Attributes:
      envs: the training environments.
    """

    def __init__(self, config: Config) -> None:
        device.current()
        config = config.in_steps()
        task = config.task()
        super().__init__(config, task, learner := config.agent.bind(task.spec))
        seed, num_envs = config.seed, config.num_envs
        self._steps = 0
        if isinstance(learner, ReplayLearner):
            self._feed: Feed = ReplayFeed(learner, config, self._rng)
        else:
            assert isinstance(learner, RolloutLearner)
            self._feed = RolloutFeed(learner, config)
        feed = self._feed
        env_bytes = num_envs * (1000 + 4 * math.prod(task.spec.obs_shape))
        needs = feed.needs | {"--num_envs": env_bytes}
        self._make_updater(feed.shapes, feed.size_flag, needs, wants_errors=feed.wants_errors)
        exploration = Exploration(
            self._epsilon, seed=derive_seed(seed, "explore"), num_envs=num_envs
        )
        self._actor = Actor(learner, self._updater, exploration, seed=seed, num_envs=num_envs)
        feed.start()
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
        if not isinstance(self._feed, ReplayFeed):
            raise UserError(f"The {self.config.agent.choice_name} agent has no replay.")
        return self._feed.replay

    def advance(self, until_steps: int, *, pause: Callable[[], bool] = lambda: False) -> None:
        until_steps = min(until_steps, self.config.step_limit)
        episodes, due = self.config.episodes or math.inf, self.schedule.next_cycle(self.updates)
        while self._steps < until_steps and self.statistics.episodes < episodes:
            self._collect()
            while due <= self._steps:
                self._learn()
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
        self._feed.add(step, before)
        if self.statistics.add(step) and before is not None:
            actor.memory = self.learner.forget(actor.memory, step.done)

    def _learn(self) -> None:
        if self._needs_calibration:
            self._calibrate(self._feed.observations())
        self._feed.learn(self._updater, self._steps)

    def snapshot(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "rng": self._rng.bit_generator.state,
            "agent": self._updater.snapshot(),
            "memory": states.to_leaves(self._actor.memory),
            "envs": self.envs.snapshot(),
            "tally": self.statistics.snapshot(),
            **self._feed.snapshot(),
        }

    @property
    def tables(self) -> dict[str, Any]:
        return self._feed.tables

    def restore(self, saved: Mapping[str, Any], load_table: Callable[[str, Any], None]) -> int:
        self._steps, self._rng.bit_generator.state = saved["steps"], saved["rng"]
        self._updater.restore(saved["agent"])
        self.statistics.restore(saved["tally"])
        self._feed.restore(saved, load_table)
        restarted = self.envs.restore(saved["envs"])
        self._feed.truncate(restarted)
        self.statistics.restart(restarted)
        kept = jax.tree.map(np.array, states.from_leaves(self._actor.memory, saved["memory"]))
        self._actor.memory = self.learner.forget(kept, restarted)
        return int(restarted.sum())

    def close(self) -> None:
        super().close()
        self.envs.close()
