"""The messages and warnings that a run prints before its first step."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.agents.base import ReplayLearner
from bellmax.envs.images import describe_reading
from bellmax.hardware import device
from bellmax.runs import curve
from bellmax.runs.progress import Progress
from bellmax.settings.values import to_text
from bellmax.training import starting
from bellmax.training.loop import Loop

_log = logging.getLogger("bellmax")


def count_parameters(loop: Loop) -> int:
    """Counts the trainable parameters of the loop's agent."""
    return sum(leaf.size for leaf in jax.tree.leaves(loop.state.weights.params))


def introduce(
    loop: Loop, record: Mapping[str, Any], folder: Path, progress: Progress, *, together: int
) -> None:
    """Describes what is about to be trained. `together` counts the seeds that share the loop."""
    config, spec = loop.config, loop.learner.spec
    rules = f" ({config.protocol.choice_name} protocol)" if config.protocol else ""
    seeds, where = f"seed {config.seed}", folder
    if together > 1:
        seeds, where = f"{together} seeds at once", where.parent
    progress.say(
        f"{curve.title(record['settings'])}{rules}, {seeds}: "
        f"{count_parameters(loop):,} parameters on {record['device']}, in {where}"
    )
    if (execution := record["execution"]) and device.platform() != "cpu":
        flags = (f"--{name}={to_text(value)}" for name, value in execution.items())
        progress.say(f"The accelerator runs with {' '.join(flags)}.")
    if not config.protocol and (reading := describe_reading(spec)):
        flag = "Importing with --pictures" if config.data else "--pictures"
        progress.say(f"Reading {reading}. {flag} changes that.")
    if used := record.get("data_steps"):
        progress.say("Learning from {training:,} of the {all:,} steps.".format(**used))
    if "start" in record:
        progress.say(starting.describe(record["start"]))
    if demos := record.get("demos"):
        progress.say(
            f"{demos['steps_per_batch']} of each batch's {config.batch_size} steps come from the "
            f"{demos['steps']:,} in {config.demos}."
        )
    branches, interacts = (
        record["settings"].get(f"agent.{n}") for n in ("branching", "interactions")
    )
    if branches and not interacts and len(spec.action_sizes) > 1:
        message = f"The {len(spec.action_sizes)} parts of an action are scored separately."
        if spec.lists_actions:
            message += " If the best value of one depends on the others, try"
            message += " --agent.interactions."
        progress.say(message)
    _warn_if_always_greedy(loop, record["settings"])
    if not config.data and config.step_limit < (first := loop.schedule.next_cycle(0)):
        replays = isinstance(loop.learner, ReplayLearner)
        _log.warning(
            "The budget ends before the first update, at step %s, so nothing will be learned. "
            "Raise --steps or lower %s.",
            f"{first:,}",
            "--warmup_steps" if replays else "--agent.segment_steps",
        )


def _warn_if_always_greedy(loop: Loop, settings: Mapping[str, Any]) -> None:
    """Warns if the agent is fully greedy, as Rainbow is when its noisy layers are turned off."""
    config, rule = loop.config, loop.learner.explore
    has_noise = settings.get("agent.noise") or settings.get("agent.ensemble")
    if has_noise or not (rule and rule.is_greedy):
        return
    if config.eval_stochastic:
        _log.warning("--eval_stochastic has no effect: this agent has no noise, and is greedy.")
    if config.data:
        return
    floors, start = rule.floors(config.num_envs, np.random.default_rng(0)), np.zeros(())
    if not np.any(rule.epsilon(floors, start, start)):
        _log.warning(
            "Nothing explores after the warm-up: epsilon is 0, and there is no --agent.noise. "
            "To explore, add --agent.explore=epsilon_greedy --agent.explore.floor=0.01."
        )
