"""Deep reinforcement learning for discrete actions, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from bellmax._version import __version__
from bellmax.errors import Interrupted, RunError, UserError

if TYPE_CHECKING:
    from bellmax.api import Policy, Run, configure, evaluate, load, train

__all__ = [
    "Interrupted",
    "Policy",
    "Run",
    "RunError",
    "UserError",
    "__version__",
    "configure",
    "evaluate",
    "load",
    "train",
]

_PACKAGES = ("agents", "envs", "losses", "networks", "replay", "settings", "training")


def __getattr__(name: str) -> Any:
    # Importing on first use keeps JAX out of environment workers.
    if name in __all__:
        return getattr(importlib.import_module("bellmax.api"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"bellmax.{name}")
    raise AttributeError(f"module 'bellmax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
