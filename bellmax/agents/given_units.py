"""Converts hyperparameters from the user's units of reward to the network's.

A setting declares its unit with `reward_power`. The agent's `in_reward_units` says which of them
hold the user's own numbers. The others, such as a preset's, are in the network's unit already.
"""

import copy
from typing import Any, TypeVar

from bellmax.settings import Settings
from bellmax.settings.base import fields

S = TypeVar("S", bound=Settings)


def changed_from_defaults(settings: Settings, default: Any = None) -> set[str]:
    """Names the settings with a unit whose values are not their defaults, as in `backup.omega`."""
    names = set()
    for name, field in fields(type(settings)).items():
        value = getattr(settings, name)
        usual = getattr(default, name) if type(default) is type(settings) else field.default
        if isinstance(value, Settings):
            names |= {f"{name}.{below}" for below in changed_from_defaults(value, usual)}
        elif "reward_power" in field.metadata and value != usual:
            names.add(name)
    return names


def converted(settings: S, names: set[str], unit: Any) -> S:
    """Returns a copy in which the named settings count in multiples of `unit`, a traced scalar."""
    result = copy.copy(settings)
    for name, field in fields(type(settings)).items():
        value, prefix = getattr(settings, name), f"{name}."
        if below := {other.removeprefix(prefix) for other in names if other.startswith(prefix)}:
            value = value and converted(value, below, unit)
        elif name in names and value and field.metadata["reward_power"]:  # 0 and None stay.
            value = value / unit ** field.metadata["reward_power"]
        object.__setattr__(result, name, value)
    return result
