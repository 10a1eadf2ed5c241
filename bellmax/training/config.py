"""Every setting of a run."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, Literal

from bellmax.agents import Agent
from bellmax.agents.rollout import RolloutAgent
from bellmax.envs import Protocol, Task
from bellmax.errors import UserError
from bellmax.settings import Ref, Settings, Span, override, setting
from bellmax.settings.tree import fix_shares

_MOST_STEPS = 2_000_000_000  # Agents count steps in 32 bits.
_REPLAY_ONLY = ("batch_size", "steps_per_update", "updates_per_cycle", "warmup_steps")
_REQUIRED = typing.cast(Any, dataclasses.MISSING)


class Config(Settings):
    """Every setting of a run. Each field is also a flag of `bellmax train`."""

    agent: Agent = setting(_REQUIRED, "The learning algorithm.")
    env: Ref = setting(_REQUIRED, "A Gymnasium id, module:Id, or module:function that builds one.")
    env_args: dict[str, Any] = setting({}, "Keyword arguments for the environment, as JSON.")
    max_episode_steps: int | None = setting(
        None, "A time limit, in place of the environment's own.", at_least=1
    )
    protocol: Protocol | None = setting(None, "The rules for an ALE/ game.")
    metrics: Ref | None = setting(
        None, "module:function from (obs, info) to a dict of numbers, whose means are logged."
    )
    loop: Literal["host", "compiled"] = setting(
        "host", "Where the loop runs: in Python, or compiled together with a JAX environment."
    )
    num_envs: int = setting(1, "Environments that collect for the one agent.", at_least=1)
    processes: int = setting(0, "Worker processes to run them in; 0 uses this one.", at_least=0)
    seed: int = setting(0, "The seed of every random stream.", at_least=0)

    steps: int | None = setting(
        100_000, "The budget, in steps over all environments.", at_least=1, at_most=_MOST_STEPS
    )
    episodes: int | None = setting(None, "A budget in episodes.", at_least=1)
    schedule_steps: int | None = setting(
        None, "What shares such as 20% refer to; none takes the first --steps.", at_least=1
    )

    batch_size: int = setting(64, "Steps in a batch.", at_least=1)
    steps_per_update: float = setting(4.0, "Steps per update; may be below 1.", at_least=1e-3)
    updates_per_cycle: int | None = setting(
        None, "Updates run together; none runs them as soon as they are due.", at_least=1
    )
    warmup_steps: int = setting(1_000, "Steps collected before learning starts.", at_least=0)

    log_steps: Span = setting("1%", "Steps between logged records.", at_least=1)
    eval_steps: Span = setting("20%", "Steps between evaluations.", at_least=1)
    eval_episodes: int = setting(10, "Episodes per evaluation; 0 turns it off.", at_least=0)
    eval_epsilon: float = setting(0.0, "Epsilon in evaluation.", at_least=0, at_most=1)
    eval_episode_steps: int = setting(27_000, "Evaluation cuts longer episodes.", at_least=1)
    checkpoint_steps: Span = setting(100_000, "Steps between checkpoints.", at_least=1)
    checkpoint_seconds: float = setting(300.0, "The longest time between checkpoints.", above=0)

    def check(self) -> None:
        if self.steps is None and not (self.episodes and self.schedule_steps):
            raise UserError("A run needs a budget. Give --steps, or --episodes.")
        for name, reason in self.unused({"agent": type(self.agent)}).items():
            if getattr(self, name) != getattr(Config, name):
                raise UserError(f"--{name} {reason}")
        for name in ("episodes", "metrics", "processes"):
            if self.loop == "compiled" and getattr(self, name):
                raise UserError(
                    f"--{name} needs Python between steps. Remove it, or use --loop=host."
                )

    @classmethod
    def unused(cls, parts: Mapping[str, type]) -> Mapping[str, str]:
        if not issubclass(agent := parts["agent"], RolloutAgent):
            return {}
        reason = (
            f"is not used by {agent.choice_name}, which has no replay. Remove it: an update takes "
            "--agent.segment_steps steps from each of --num_envs environments."
        )
        return dict.fromkeys(_REPLAY_ONLY, reason)

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Config":
        """Undoes `flatten`."""
        return override(cls(agent=flat["agent"], env=flat["env"]), flat)

    @property
    def run_steps(self) -> int:
        """The length of the run, as schedules see it."""
        return self.schedule_steps or self.steps or 0

    @property
    def step_limit(self) -> int:
        return self.steps or _MOST_STEPS

    def in_steps(self) -> "Config":
        """A copy with every share of the run as a number of steps."""
        return fix_shares(self, self.run_steps)

    def task(self) -> Task:
        return Task(
            self.env,
            args=self.env_args,
            protocol=self.protocol,
            max_episode_steps=self.max_episode_steps,
        )
