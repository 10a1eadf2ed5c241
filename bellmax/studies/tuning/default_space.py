"""The default search space: the usual hyperparameters of an agent, around its preset's values."""

from collections.abc import Mapping
from typing import Any

from bellmax import presets
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.presets.resolve import describe_given
from bellmax.settings import flatten, override
from bellmax.settings.tree import walk
from bellmax.studies.tuning.space import Choice, Range, Space

# These are searched on a log scale, within this factor of the preset's value.
_FACTORS = {
    "agent.optimizer.learning_rate": 10,
    "agent.target.period_steps": 5,
    "agent.target.rate": 5,
    "agent.explore.schedule.decay_steps": 4,
    "agent.explore.schedule.half_life_steps": 4,
    "agent.explore.floor": 4,
    "agent.explore.temperature": 10,
    "agent.noise": 3,
    "agent.ensemble.prior_scale": 10,
    "agent.backup.omega": 10,
    "agent.backup.temperature": 10,
    "agent.regularizer.alpha": 10,
    "agent.replay.alpha": 1.5,
    "agent.entropy.weight": 10,
    "agent.clip_ratio": 2,
}
# These are chosen from common values and the preset's value.
_CHOICES: dict[str, tuple[float, ...]] = {
    "agent.gamma": (0.95, 0.98, 0.99, 0.995, 0.998),
    "agent.n_step": (1, 2, 3, 5, 8, 16),
    "agent.trace_lambda": (0.5, 0.65, 0.8, 0.9, 0.95),
    "agent.epochs": (1, 2, 4, 8),
}
# These are halved, kept or doubled.
_SIZES = ("batch_size", "agent.segment_steps", "agent.memory.sequence_steps")


def default_space(given: Mapping[str, Any]) -> Space:
    """Returns the usual hyperparameters that this run has and that `given` does not fix."""
    config = presets.configure(given)
    learns_from_rewards = "agent.reward_scale" in flatten(config)
    fixed = _fixed(given)
    whole_parts = tuple(name for name in fixed if name.endswith("."))
    space: Space = {}
    for name, field, value in walk(config):
        is_unused = name == "agent.gamma" and not learns_from_rewards
        if name in fixed or name.startswith(whole_parts) or is_unused:
            continue
        if name in _FACTORS:
            found = _around(value, _FACTORS[name], field.metadata.get("at_most"))
            if found and all(_accepts(config, name, end) for end in found.extremes):
                space[name] = found
        elif name in (*_CHOICES, *_SIZES) and type(value) in (int, float):
            wanted = _CHOICES.get(name, (value // 2, value * 2))
            values = sorted(one for one in {value, *wanted} if _accepts(config, name, one))
            if len(values) > 1:
                space[name] = Choice(values)
    return space


def _fixed(given: Mapping[str, Any]) -> list[str]:
    """Lists the settings that flags fix. A preset or an agent object only sets the start."""
    flags = [key for key in given if key.startswith("agent.") or key in ("epsilon", *_SIZES)]
    return describe_given({key: given[key] for key in flags})["names"]


def _around(value: Any, factor: float, limit: float | None) -> Range | None:
    """Returns a range around `value`, or None if the setting is turned off or is not a number."""
    percent, integer = isinstance(value, str) and value.endswith("%"), type(value) is int
    if percent:
        value, limit = float(value[:-1]), 100
    if type(value) not in (int, float) or value <= 0:
        return None
    low, high = (float(f"{end:.3g}") for end in (value / factor, value * factor))
    if integer:
        low, high = max(1, round(low)), round(high)
    high = min(high, limit or high)
    return Range(low, high, log=True, integer=integer, percent=percent) if low < high else None


def _accepts(config: Config, name: str, value: Any) -> bool:
    try:
        override(config, {name: value})
    except UserError:
        return False
    return True
