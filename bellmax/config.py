"""Every setting of a run."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, Literal

import jax

from bellmax.agents import Agent
from bellmax.agents.rollout import RolloutAgent
from bellmax.datasets import Dataset, Episodes
from bellmax.envs import Protocol, Task
from bellmax.envs.images import IMAGE_CHOICE_HELP, ImageChoice
from bellmax.envs.single.masks import Masks
from bellmax.errors import UserError
from bellmax.hardware.device import Numerics
from bellmax.settings import Ref, Settings, Span, override, setting
from bellmax.settings.base import MOST_COPIES, MOST_ROWS, MOST_STEPS, fields
from bellmax.settings.tree import fix_shares
from bellmax.settings.values import Call

_REPLAY_ONLY = (
    *("batch_size", "steps_per_update", "slowdown_steps", "updates_per_cycle", "warmup_steps"),
    "demos",
)
_ONLINE_ONLY = (
    *("episodes", "metrics", "loop", "num_envs", "processes", "steps_per_update", "warmup_steps"),
    *("frame_store", "env_groups", "agent.explore", "agent.replay.capacity_steps", "pictures"),
    "slowdown_steps",
)
_HOST_ONLY = (
    *("episodes", "metrics", "processes", "overlap", "frame_store", "env_groups"),
    *("wrappers", "frame_stack"),
)
_OFFLINE_ONLY = ("updates", "holdout", "holdout_by", "fold", "validation", "data_share")
# How a run uses its hardware. These may change when it resumes.
HARDWARE_SETTINGS = ("frame_store", "env_groups", "deterministic", "matmul_precision")
# When it stops, and who is told. These change nothing that is learned, so they may too.
WATCHING_SETTINGS = ("stop_at_return", "patience", "max_seconds", "track")
UNKNOWN_SOURCE = "unknown"  # The `env` or `data` of a policy from a user's own loop.
_REQUIRED = typing.cast(Any, dataclasses.MISSING)


class Config(Settings):
    """Every setting of a run: the agent, the environment or data set, the budget and the logging.

    Each field is also a flag of `bellmax train`. `bellmax.configure` builds a config from a preset,
    as `train` does; calling this class directly applies no preset. A config is frozen, so use
    `bellmax.settings.override` for a changed copy.
    """

    agent: Agent = setting(_REQUIRED, "The learning algorithm.")
    env: Ref | None = setting(
        None, "A Gymnasium id, module:Id, or module:function that builds one."
    )
    data: str | None = setting(None, "A data set to learn from. --env is then for evaluation only.")
    start_from: str | None = setting(
        None, "A run or an export whose weights, network and, unless given, task this begins with."
    )
    start_checkpoint: Literal["last", "best"] = setting("last", "Which weights of that run.")
    demos: str | None = setting(None, "A data set that fills a share of each batch.")
    demo_share: float = setting(0.25, "That share.", above=0, below=1)
    env_args: dict[str, Any] = setting({}, "Keyword arguments for the environment, as JSON.")
    max_episode_steps: int | None = setting(
        None, "A time limit, in place of the environment's own.", at_least=1, at_most=2**31 - 1
    )
    wrappers: tuple[Call, ...] = setting(
        (), "Put around the environment, innermost first: module:Name, or Gymnasium's Name(size=3)."
    )
    frame_stack: int = setting(
        1, "The latest observations that the agent sees at once.", at_least=1, at_most=128
    )
    pictures: ImageChoice = setting("auto", IMAGE_CHOICE_HELP)
    masks: Masks = setting(
        "auto", "Whether to use action masks: auto, true, false, or the name that yours has."
    )
    protocol: Protocol | None = setting(None, "The rules for an Atari game.")
    metrics: Ref | None = setting(
        None, "module:function from (obs, info) to a dict of numbers, whose means are logged."
    )
    loop: Literal["host", "compiled"] = setting(
        "host", "Where the loop runs: in Python, or compiled together with a JAX environment."
    )
    num_envs: int = setting(
        1, "Environments that collect for the one agent.", at_least=1, at_most=MOST_STEPS
    )
    processes: int = setting(
        0, "Worker processes to run them in; 0 uses this one.", at_least=0, at_most=MOST_COPIES
    )
    seed: int = setting(0, "The seed of every random stream.", at_least=0)

    steps: int | None = setting(
        100_000, "The budget, in steps over all environments.", at_least=1, at_most=MOST_STEPS
    )
    episodes: int | None = setting(None, "A budget in episodes.", at_least=1)
    max_seconds: float | None = setting(None, "A budget in time, over all launches.", above=0)
    stop_at_return: float | None = setting(
        None, "Ends the run once an evaluation's mean return reaches this."
    )
    patience: int | None = setting(
        None, "Ends it after this many evaluations in a row without a new best.", at_least=1
    )
    updates: int = setting(
        20_000,
        "The budget with --data, where a step is an update.",
        at_least=1,
        at_most=MOST_STEPS,
    )
    holdout: float = setting(
        0.2, "The share of the episodes of --data that is kept for `ope`.", at_least=0, below=1
    )
    holdout_by: Literal["random", "time"] = setting(
        "random", "Which episodes are held out: random ones, or the latest."
    )
    fold: int = setting(0, "Which such share is held out, from 0.", at_least=0, at_most=MOST_COPIES)
    validation: float | None = setting(
        None,
        "The share of the other episodes that chooses the penalty and the number of updates, "
        "unless you give them; none is 0.15 if there are enough, and 0 turns that off.",
        at_least=0,
        below=1,
    )
    data_share: float = setting(
        1.0, "The share of the other episodes that is learned from.", above=0, at_most=1
    )
    schedule_steps: int | None = setting(
        None,
        "What shares such as 20% refer to; none takes the first --steps.",
        at_least=1,
        at_most=MOST_STEPS,
    )

    batch_size: int = setting(
        64, "Steps in a batch; with a memory, sequences.", at_least=1, at_most=MOST_STEPS
    )
    steps_per_update: float = setting(
        4.0, "Steps per update; may be below 1.", at_least=1e-3, at_most=MOST_STEPS
    )
    slowdown_steps: int | None = setting(
        None,
        "Updates thin out: steps_per_update is multiplied by sqrt(1 + steps / this).",
        at_least=1,
        at_most=MOST_STEPS,
    )
    updates_per_cycle: int | None = setting(
        None,
        "Updates run together; none runs them as soon as they are due.",
        at_least=1,
        at_most=MOST_ROWS,
    )
    warmup_steps: int = setting(
        1_000, "Steps collected before learning starts.", at_least=0, at_most=MOST_STEPS
    )
    overlap: bool = setting(
        False, "Collect and sample while the updates run. Acting then lags by one cycle."
    )

    frame_store: Literal["auto", "host", "device"] = setting(
        "auto", "Where observations are kept; auto takes an accelerator if they fit there."
    )
    env_groups: int | None = setting(
        None,
        "Groups of environments that take turns; none is 2 for pictures on an accelerator.",
        at_least=1,
    )
    deterministic: bool = setting(
        True, "A GPU repeats and resumes a run bit for bit. False lets it take quicker kernels."
    )
    matmul_precision: Literal["auto", "float32", "tensorfloat32", "bfloat16"] = setting(
        "auto", "Of float32 products on an accelerator; auto is tensorfloat32 unless JAX's is set."
    )

    log_steps: Span = setting("1%", "Steps between logged records.", at_least=1)
    eval_steps: Span = setting("20%", "Steps between evaluations.", at_least=1)
    eval_episodes: int = setting(
        10, "Episodes per evaluation; 0 turns it off.", at_least=0, at_most=MOST_STEPS
    )
    eval_epsilon: float = setting(0.0, "Epsilon in evaluation.", at_least=0, at_most=1)
    eval_stochastic: bool = setting(
        False,
        "Evaluation keeps training's noisy layers and sampled actions, though not its epsilon.",
    )
    eval_episode_steps: int = setting(27_000, "Evaluation cuts longer episodes.", at_least=1)
    checkpoint_steps: Span = setting(100_000, "Steps between checkpoints.", at_least=1)
    checkpoint_seconds: float = setting(300.0, "The longest time between checkpoints.", above=0)
    track: Literal["wandb", "mlflow"] | None = setting(
        None, "Also sends each record to this service: wandb or mlflow."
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
                "another agent with a replay, or --agent=bc."
            )
        if not self.env and (self.env_args or self.max_episode_steps or self.protocol):
            raise UserError("--env_args, --max_episode_steps and --protocol need an --env.")
        if not self.env and (self.wrappers or self.frame_stack > 1 or self.masks != "auto"):
            raise UserError("--wrappers, --frame_stack and --masks need an --env.")
        if self.fold and not 0 < (self.fold + 1) * self.holdout <= 1 + 1e-9:
            raise UserError(f"--holdout={self.holdout:g} gives no --fold={self.fold}. Lower one.")
        if self.steps is None and not (self.episodes and self.schedule_steps):
            raise UserError("A run needs a budget. Give --steps, or --episodes.")
        chosen = {name: getattr(self, name) for name in ("data", "demos", "start_from")}
        for name, reason in self.unused(chosen | {"agent": type(self.agent)}).items():
            if getattr(self, name, None) != getattr(Config, name, None):
                raise UserError(f"--{name} {reason}")
        for name in _HOST_ONLY:
            if self.loop == "compiled" and getattr(self, name) != getattr(Config, name):
                raise UserError(
                    f"--{name} needs Python between steps. Remove it, or use --loop=host."
                )
        for name in ("stop_at_return", "patience"):
            if getattr(self, name) is not None and not (self.env and self.eval_episodes):
                raise UserError(f"--{name} reads evaluations. Give --env and --eval_episodes.")
        if getattr(self.agent, "demo_margin", None) is not None and not self.demos:
            raise UserError("--agent.demo_margin applies to demonstrations. Give --demos.")
        if self.demos and self.batch_size < 2:
            raise UserError("--demos share each batch. Raise --batch_size to 2 or more.")
        if (self.env_groups or 1) > self.num_envs:
            raise UserError(
                f"--env_groups={self.env_groups} is more than the {self.num_envs} environment(s) "
                "to share out. Lower it, or raise --num_envs."
            )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        def is_given(name: str) -> bool:
            return bool(fields(cls)[name].convert(name, chosen.get(name)))

        reasons = {
            name: f"is used only with --{needed}. Remove it."
            for name, needed in (("demo_share", "demos"), ("start_checkpoint", "start_from"))
            if not is_given(needed)
        }
        if is_given("data"):
            reason = "is not used with --data, where nothing is collected. Remove it."
            budget = "is not the budget with --data. Give --updates."
            return reasons | dict.fromkeys(_ONLINE_ONLY, reason) | {"steps": budget}
        reasons |= dict.fromkeys(_OFFLINE_ONLY, "is used only with --data. Remove it.")
        if issubclass(agent := chosen["agent"], RolloutAgent):
            reason = (
                f"is not used by {agent.choice_name}, which has no replay. Remove it: an update "
                "takes --agent.segment_steps steps from each of --num_envs environments."
            )
            reasons |= dict.fromkeys(_REPLAY_ONLY, reason)
            reasons["demos"] = (
                f"need a replay, and {agent.choice_name} has none. Use an agent such as dqn, or "
                "clone them with --agent=bc and give that run as --start_from."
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
        """The run length that shares such as `"20%"` refer to: `schedule_steps` or `step_limit`."""
        return self.schedule_steps or self.step_limit

    @property
    def step_limit(self) -> int:
        """The count at which the run stops: `updates` with a data set, and otherwise `steps`.

        With a budget in episodes alone, it is the largest count allowed, two billion.
        """
        return self.updates if self.data else self.steps or MOST_STEPS

    @property
    def numerics(self) -> Numerics:
        """How an accelerator computes the run: `deterministic`, and `matmul_precision` resolved."""
        precision: str = self.matmul_precision
        if precision == "auto":
            precision = jax.default_matmul_precision.value or "tensorfloat32"
        return Numerics(self.deterministic, precision)

    def in_steps(self) -> "Config":
        """A copy in which each share, such as `"20%"`, is that share of `run_steps`, in steps."""
        return fix_shares(self, self.run_steps)

    def split(self, dataset: Dataset) -> tuple[Episodes, Episodes, Episodes]:
        """The episodes of `dataset` to learn from, to validate on, and to hold out for `ope`."""
        rest, held_out = dataset.split(
            self.holdout, self.data_share, fold=self.fold, by=self.holdout_by
        )
        validates = rest.pick(self.validation or 0)
        return rest.where(~validates), rest.where(validates), held_out

    def check_copies(self) -> None:
        """Tries whether the environment can have as many copies open as training needs.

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
