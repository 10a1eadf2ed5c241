"""Deep reinforcement learning for discrete actions, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

from bellmax._version import __version__
from bellmax.errors import Interrupted, RunError, UserError

if TYPE_CHECKING:
    from bellmax.analysis.reporting import Report, report
    from bellmax.api import Policy, Run, configure, evaluate, load, train
    from bellmax.checking import check
    from bellmax.datasets import Dataset
    from bellmax.exporting import export
    from bellmax.importing import import_data
    from bellmax.importing.collecting import collect
    from bellmax.importing.inspecting import inspect_data, plot_data
    from bellmax.off_policy import ope
    from bellmax.studies.sweeping import sweep

__all__ = [
    "Dataset",
    "Interrupted",
    "Policy",
    "Report",
    "Run",
    "RunError",
    "UserError",
    "__version__",
    "check",
    "collect",
    "configure",
    "evaluate",
    "export",
    "import_data",
    "inspect_data",
    "load",
    "ope",
    "plot_data",
    "report",
    "sweep",
    "train",
]

_HOMES = {
    "Dataset": "datasets",
    "check": "checking",
    "collect": "importing.collecting",
    "export": "exporting",
    "import_data": "importing",
    "inspect_data": "importing.inspecting",
    "ope": "off_policy",
    "plot_data": "importing.inspecting",
    "report": "analysis.reporting",
    "Report": "analysis.reporting",
    "sweep": "studies.sweeping",
}
_PACKAGES = ("agents", "envs", "losses", "networks", "replay", "settings", "training")


def __getattr__(name: str) -> Any:
    # Importing on first use keeps JAX out of environment workers.
    if name in __all__:
        return getattr(importlib.import_module(f"bellmax.{_HOMES.get(name, 'api')}"), name)
    if name in _PACKAGES:
        return importlib.import_module(f"bellmax.{name}")
    raise AttributeError(f"module 'bellmax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
