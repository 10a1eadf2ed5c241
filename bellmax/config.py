"""Every setting of a run."""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from typing import Any, Literal

import jax

from bellmax.agents import Agent
from bellmax.agents.rollout import RolloutAgent
from bellmax.datasets import Dataset, Episodes
from bellmax.envs import Protocol, Task
from bellmax.envs.backend import Masks
from bellmax.envs.images import IMAGE_CHOICE_HELP, ImageChoice
from bellmax.errors import UserError
from bellmax.hardware.device import Numerics
from bellmax.settings import Ref, Settings, Span, override, setting
from bellmax.settings.base import Need, Role, fields
from bellmax.settings.references import Call
from bellmax.settings.tree import fix_shares
from bellmax.spaces import limits

UNKNOWN_SOURCE = "unknown"  # The `env` or `data` of a policy that a user's own loop trained.
_REQUIRED = typing.cast(Any, dataclasses.MISSING)

# Four kinds of setting that recur below.
_task = functools.partial(setting, role="task", after_training=True)
_count = functools.partial(setting, at_least=1, at_most=limits.MOST_STEPS)
_rows = functools.partial(setting, at_least=1, at_most=limits.MOST_ROWS)
_offline = functools.partial(setting, needs=("offline",))


class Config(Settings):
    """Every setting of a run: the agent, the environment or data set, the budget and the logging.

    Each field is also a flag of `bellmax train`. `bellmax.configure` builds a config from a preset,
    as `train` does; calling this class directly applies no preset. A config is frozen, so use
    `bellmax.settings.override` for a changed copy.
    """

    agent: Agent = setting(_REQUIRED, "The learning algorithm.", identifies_run=True)
    env: Ref | None = _task(
        None, "A Gymnasium id, module:Id, or module:function that builds one.", identifies_run=True
    )
    data: str | None = setting(
        None,
        "A data set for offline RL. --env is then used only for evaluation.",
        identifies_run=True,
    )
    start_from: str | None = setting(
        None,
        "A run or an export to fine-tune. By default, its task is used too.",
        identifies_run=True,
    )
    start_checkpoint: Literal["last", "best"] = setting("last", "Which checkpoint to start from.")
    demos: str | None = setting(
        None, "Demonstrations to mix into each batch.", identifies_run=True, needs=("replay",)
    )
    demo_share: float = setting(0.25, "The fraction of each batch from --demos.", above=0, below=1)
    env_args: dict[str, Any] = _task({}, "Keyword arguments for the environment, as JSON.")
    max_episode_steps: int | None = _task(
        None,
        "A time limit in place of the environment's.",
        at_least=1,
        at_most=limits.LONGEST_PERIOD,
    )
    env_may_change: bool = setting(
        False, "Resume even if the environment's code or values have changed.", role="reporting"
    )
    wrappers: tuple[Call, ...] = _task(
        (), "Wrappers, innermost first: module:Name, or Gymnasium's Name(size=3).", needs=("host",)
    )
    frame_stack: int = _task(
        1,
        "How many recent observations are stacked.",
        at_least=1,
        at_most=limits.MOST_STACKED_FRAMES,
        needs=("host",),
    )
    pictures: ImageChoice = setting("auto", IMAGE_CHOICE_HELP, role="task", needs=("online",))
    masks: Masks = _task(
        "auto", "Whether to use action masks: auto, true, false, or the name of your mask."
    )
    protocol: Protocol | None = _task(None, "The rules and preprocessing of an Atari game.")
    metrics: Ref | None = setting(
        None,
        "A module:function that maps (obs, info) to a dict of numbers. Their means are logged.",
        role="reporting",
        needs=("online", "host"),
    )
    loop: Literal["host", "compiled"] = setting(
        "host",
        "The training loop: host runs in Python, and compiled needs a JAX environment.",
        needs=("online",),
    )
    num_envs: int = _rows(
        1, "The number of parallel environments.", after_training=True, needs=("online",)
    )
    processes: int = setting(
        0,
        "The number of worker processes for the environments; 0 uses this process.",
        at_least=0,
        at_most=limits.MOST_PROCESSES,
        role="hardware",
        needs=("online", "host"),
    )
    seed: int = setting(0, "The seed of every random stream.", at_least=0, identifies_run=True)

    steps: int | None = _count(
        100_000, "The training budget in steps, summed over all environments.", role="budget"
    )
    episodes: int | None = setting(
        None, "A training budget in episodes.", at_least=1, role="budget", needs=("online", "host")
    )
    max_seconds: float | None = setting(
        None, "Stop after this many seconds, summed over all launches.", above=0, role="stopping"
    )
    stop_at_return: float | None = setting(
        None, "Stop once an evaluation's mean return reaches this.", role="stopping"
    )
    patience: int | None = setting(
        None, "Stop after this many evaluations without a new best.", at_least=1, role="stopping"
    )
    updates: int = _count(
        20_000, "The budget with --data, in updates.", role="budget", needs=("offline",)
    )
    holdout: float = _offline(
        0.2, "The fraction of episodes held out for off-policy evaluation.", at_least=0, below=1
    )
    holdout_by: Literal["random", "time"] = _offline(
        "random", "Hold out random episodes, or the latest ones."
    )
    fold: int = _offline(0, "The index of the held-out fold.", at_least=0, at_most=limits.MOST_RUNS)
    validation: float | None = _offline(
        None,
        "The fraction of the remaining episodes on which the penalty and the number of updates are "
        "tuned, unless you give them. none takes 0.15 if there are enough, and 0 turns it off.",
        at_least=0,
        below=1,
    )
    data_share: float = _offline(
        1.0, "Train on this fraction of the other episodes.", above=0, at_most=1
    )
    schedule_steps: int | None = _count(
        None, "The run length that percentages such as 20% refer to; none takes the first --steps."
    )

    batch_size: int = _rows(
        64, "The batch size, in steps. With an RNN it counts sequences.", needs=("replay",)
    )
    steps_per_update: float = setting(
        4.0,
        "Environment steps per gradient update: the inverse of the replay ratio. May be below 1.",
        at_least=1e-3,
        at_most=limits.MOST_STEPS,
        needs=("online", "replay"),
    )
    slowdown_steps: int | None = _count(
        None,
        "Lowers the replay ratio over time, by dividing it by sqrt(1 + steps / this).",
        needs=("online", "replay"),
    )
    updates_per_cycle: int | None = setting(
        None,
        "Gradient updates per compiled call; none runs updates as soon as they are due.",
        at_least=1,
        at_most=limits.MOST_ROWS,
        needs=("replay",),
    )
    warmup_steps: int = setting(
        1_000,
        "Steps that fill the replay buffer before learning starts.",
        at_least=0,
        at_most=limits.MOST_STEPS,
        needs=("online", "replay"),
    )
    overlap: bool = setting(
        False,
        "Step the environments while updates run, acting with the previous update cycle's weights.",
        needs=("host",),
    )

    frame_store: Literal["auto", "host", "device"] = setting(
        "auto",
        "Where the replay buffer keeps observations; auto uses the accelerator if they fit.",
        role="hardware",
        needs=("online", "host"),
    )
    env_groups: int | None = setting(
        None,
        "Split the environments into this many groups, which take turns to step. none chooses 2 "
        "for images on an accelerator, and otherwise 1.",
        at_least=1,
        role="hardware",
        needs=("online", "host"),
    )
    deterministic: bool = setting(
        True, "Make GPU runs exactly reproducible. false allows faster kernels.", role="hardware"
    )
    matmul_precision: Literal["auto", "float32", "tensorfloat32", "bfloat16"] = setting(
        "auto",
        "The precision of float32 matmuls on an accelerator; auto uses JAX's setting if there is "
        "one, and otherwise tensorfloat32.",
        role="hardware",
    )

    log_steps: Span = setting("1%", "Steps between logged records.", at_least=1, role="reporting")
    eval_steps: Span = setting("20%", "Steps between evaluations.", at_least=1, role="reporting")
    eval_episodes: int = setting(
        10,
        "Episodes per evaluation; 0 turns evaluation off.",
        at_least=0,
        at_most=limits.MOST_EVALUATION_EPISODES,
        role="reporting",
    )
    eval_epsilon: float = setting(0.0, "Epsilon during evaluation.", at_least=0, at_most=1)
    eval_stochastic: bool = setting(
        False,
        "The trained policy samples as in training. By default, an actor-critic does if better.",
        after_training=True,
    )
    eval_episode_steps: int = setting(
        27_000,
        "Evaluation truncates episodes at this length. The default yields to a longer time limit.",
        at_least=1,
        after_training=True,
    )
    checkpoint_steps: Span = setting(
        100_000, "Steps between checkpoints.", at_least=1, role="reporting"
    )
    checkpoint_seconds: float = setting(
        300.0, "The longest time between checkpoints.", above=0, role="reporting"
    )
    track: Literal["wandb", "mlflow"] | None = setting(
        None, "Also send the logged records to wandb or mlflow.", role="reporting"
    )

    def check(self) -> None:
        agent = self.agent.choice_name
        if not self.data and not self.env:
            raise UserError("Choose an environment, such as --env=CartPole-v1, or give --data.")
        if not self.data and self.agent.needs_data:
            raise UserError(f"The {agent} agent learns from a data set. Give one with --data.")
        if self.data and isinstance(self.agent, RolloutAgent):
            raise UserError(
                f"The {agent} agent learns from its own actions, not from --data. Use --agent=cql, "
                "another agent with a replay buffer, or --agent=bc."
            )
        if not self.env and (self.env_args or self.max_episode_steps or self.protocol):
            raise UserError("--env_args, --max_episode_steps and --protocol need an --env.")
        if not self.env and (self.wrappers or self.frame_stack > 1 or self.masks != "auto"):
            raise UserError("--wrappers, --frame_stack and --masks need an --env.")
        if self.fold and not 0 < (self.fold + 1) * self.holdout <= 1 + 1e-9:
            raise UserError(f"--holdout={self.holdout:g} gives no --fold={self.fold}. Lower one.")
        if self.steps is None and not (self.episodes and self.schedule_steps):
            raise UserError("A run needs a budget. Give --steps, or --episodes.")
        refused = dict(self.unused(vars(self) | {"agent": type(self.agent)}))
        if self.loop == "compiled":
            reason = "needs Python between steps. Remove it, or use --loop=host."
            refused = _needing("host", reason) | refused
        for name, field in fields(Config).items():
            if name in refused and vars(self)[name] != field.default:
                raise UserError(f"--{name} {refused[name]}")
        for name in ("stop_at_return", "patience"):
            if vars(self)[name] is not None and not (self.env and self.eval_episodes):
                raise UserError(f"--{name} reads evaluations. Give --env and --eval_episodes.")
        if vars(self.agent).get("demo_margin") is not None and not self.demos:
            raise UserError("--agent.demo_margin applies to demonstrations. Give --demos.")
        if self.demos and self.batch_size < 2:
            raise UserError("--demos share each batch. Raise --batch_size to 2 or more.")
        if (self.env_groups or 1) > self.num_envs:
            raise UserError(
                f"--env_groups={self.env_groups} is more than the {self.num_envs} environment(s) "
                "to divide. Lower it, or raise --num_envs."
            )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        reasons = {}
        if not read_setting("demos", chosen):
            reasons["demo_share"] = "is used only with --demos. Remove it."
        if not read_setting("start_from", chosen):
            reasons["start_checkpoint"] = "is used only with --start_from. Remove it."
        if read_setting("data", chosen):
            reason = "is not used with --data, where nothing is collected. Remove it."
            reasons |= _needing("online", reason)
            reasons |= {"agent.explore": reason, "agent.replay.capacity_steps": reason}
            return reasons | {"steps": "is not the budget with --data. Give --updates."}
        reasons |= _needing("offline", "is used only with --data. Remove it.")
        if issubclass(agent := chosen["agent"], RolloutAgent):
            reasons |= _needing(
                "replay",
                f"is not used by {agent.choice_name}, which has no replay buffer. Remove it: an "
                "update takes --agent.segment_steps steps from each of --num_envs environments.",
            )
            reasons["demos"] = (
                f"need a replay buffer, and {agent.choice_name} has none. Use an agent such as "
                "dqn, or clone them with --agent=bc and give that run as --start_from."
            )
        if agent.on_policy:
            reasons["overlap"] = (
                f"would make {agent.choice_name} learn from an older policy's actions. Remove it."
            )
        return reasons

    @classmethod
    def from_flat(cls, flat: Mapping[str, Any]) -> "Config":
        """Rebuilds a config from the result of `flatten`. No preset is applied.

        Args:
          flat: values by dotted name. It must hold `agent` and `env`, though `env` may be None.

        Returns:
          The config, with defaults for any settings that `flat` lacks.

        Raises:
          UserError: if a name is unknown, or a value or a combination is invalid.
        """
        return override(cls(agent=flat["agent"], env=flat["env"], data=flat.get("data")), flat)

    @property
    def run_steps(self) -> int:
        """The run length that percentages refer to: `schedule_steps`, or else `step_limit`."""
        return self.schedule_steps or self.step_limit

    @property
    def step_limit(self) -> int:
        """The count at which the run stops: `updates` with a data set, and otherwise `steps`.

        If the only budget is in episodes, this is the largest count allowed, two billion.
        """
        return self.updates if self.data else self.steps or limits.MOST_STEPS

    @property
    def numerics(self) -> Numerics:
        """The values of `deterministic` and `matmul_precision`, with `auto` resolved."""
        precision: str = self.matmul_precision
        if precision == "auto":
            precision = jax.default_matmul_precision.value or "tensorfloat32"
        return Numerics(self.deterministic, precision)

    def in_steps(self) -> "Config":
        """Returns a copy in which each percentage, such as `"20%"`, is a number of steps."""
        return fix_shares(self, self.run_steps)

    def split(self, dataset: Dataset) -> tuple[Episodes, Episodes, Episodes]:
        """Splits a data set into training, validation and held-out episodes."""
        rest, held_out = dataset.split(
            self.holdout, self.data_share, fold=self.fold, by=self.holdout_by
        )
        validates = rest.pick(self.validation or 0)
        return rest.where(~validates), rest.where(validates), held_out

    def episode_cap(self, task: Task) -> int | None:
        """Returns the length at which evaluation truncates, or None if the task's limit does."""
        is_default = self.eval_episode_steps == Config.eval_episode_steps
        is_longer = is_default and (task.time_limit or 0) > self.eval_episode_steps
        return None if is_longer else self.eval_episode_steps

    def check_copies(self) -> None:
        """Checks that the environment can be opened as many times as training needs.

        Raises:
          UserError: if it cannot, as with a simulator that allows one connection.
        """
        if not self.data and self.loop == "host":
            count = self.num_envs + min(self.eval_episodes, self.num_envs)
            self.task().check_copies(count, in_workers=self.processes == self.num_envs)

    def task(self) -> Task:
        """Looks up the run's environment.

        Returns:
          The task for `env`, with the run's arguments, wrappers and other settings for it.

        Raises:
          UserError: if the run has no environment, or it is not found or cannot take these
            settings.
        """
        if not self.env:
            raise UserError(
                "This run learned from data and has no environment. Name one with --env."
            )
        if self.env.name == UNKNOWN_SOURCE:
            raise UserError("This policy does not know its environment. Name one with --env.")
        # Without a protocol, an older id such as Pong-v4 is played as Gymnasium builds it.
        no_protocol: Literal[False] | None = None if "ALE/" in self.env.name else False
        return Task(
            self.env,
            args=self.env_args,
            protocol=self.protocol or no_protocol,
            max_episode_steps=self.max_episode_steps,
            wrappers=self.wrappers,
            frame_stack=self.frame_stack,
            pictures=self.pictures,
            masks=self.masks,
        )


def read_setting(name: str, given: Mapping[str, Any]) -> Any:
    """Returns a top-level setting from `given`, converted to its type, or else its default."""
    field = fields(Config)[name]
    return field.convert(name, given.get(name, field.default))


def names_with_role(*roles: Role) -> list[str]:
    """Lists the top-level settings that have any of these roles."""
    return [name for name, field in fields(Config).items() if field.role in roles]


def _needing(need: Need, reason: str) -> dict[str, str]:
    """Maps each top-level setting whose `needs` include this one to `reason`."""
    return {name: reason for name, f in fields(Config).items() if need in f.metadata["needs"]}
