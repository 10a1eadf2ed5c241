"""Decides after which steps the updates run."""

from typing import NamedTuple

from bellmax.agents.rollout import RolloutAgent
from bellmax.config import Config
from bellmax.spaces.steps import AnyArray


class UpdateSchedule(NamedTuple):
    """Updates run in cycles of `cycle`. A cycle runs as soon as its last update is due."""

    first_step: int
    steps_per_update: float
    cycle: int
    slowdown_steps: int | None = None

    @classmethod
    def of(cls, config: Config) -> "UpdateSchedule":
        if config.data:
            return cls(0, 1.0, config.updates_per_cycle or 1)
        if isinstance(config.agent, RolloutAgent):
            return cls(0, config.agent.segment_steps * config.num_envs, 1)
        cycle = config.updates_per_cycle or max(1, int(config.num_envs / config.steps_per_update))
        return cls(config.warmup_steps, config.steps_per_update, cycle, config.slowdown_steps)

    def due_step(self, update: AnyArray) -> AnyArray:
        """Returns the step count at which an update, or each in an array of them, is due."""
        span = (update + 1) * self.steps_per_update
        if self.slowdown_steps:
            span = span + span**2 / (4 * self.slowdown_steps)
        steps = self.first_step + span + 1e-6
        return int(steps) if isinstance(steps, float) else steps.astype(int)

    def next_cycle(self, updates: int) -> int:
        """Returns the step count at which the next cycle runs, once `updates` are done."""
        return self.due_step(updates + self.cycle - 1)
