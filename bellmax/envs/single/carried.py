"""The state that an environment carries from one episode to the next, such as a curriculum's level.

An environment or a wrapper offers it through `state_dict()` and `load_state_dict(state)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.single.building import layers


def holders(env: gymnasium.Env) -> list[Any]:
    """Lists the wrappers and the environment that offer their state, outermost first."""
    names = ("state_dict", "load_state_dict")
    return [layer for layer in layers(env) if all(hasattr(type(layer), name) for name in names)]


def save(found: Sequence[Any]) -> list[Any]:
    """Copies the state of each holder. Raises TypeError for a value that cannot be stored."""
    return [_plain_copy(holder.state_dict()) for holder in found]


def load(found: Sequence[Any], states: Sequence[Any]) -> None:
    """Gives each holder a copy of its saved state."""
    for holder, state in zip(found, states, strict=True):
        holder.load_state_dict(_plain_copy(state))


def _plain_copy(value: Any) -> Any:
    """Copies a value into the form in which it comes back from a checkpoint."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value.copy()
    if isinstance(value, list | tuple):
        return [_plain_copy(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain_copy(item) for key, item in value.items()}
    raise TypeError(
        f"a checkpoint cannot hold this {type(value).__name__}. Use numbers, strings, NumPy arrays "
        "of numbers, lists, and dicts whose keys are strings"
    )
