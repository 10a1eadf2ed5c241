"""Deep reinforcement learning for discrete actions, in JAX and Flax."""

import lazy_loader as _lazy_loader

from bellmax.errors import Interrupted, RunError, UserError

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, which keeps JAX out of environment workers.
_import_lazily, __dir__, _ = _lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    try:
        return _import_lazily(name)
    except Exception as error:
        if name in __dir__():
            from bellmax.settings.dependencies import raise_if_broken

            raise_if_broken(error)
        raise


__all__ = [
    "Dataset",
    "Interrupted",
    "Policy",
    "Prediction",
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
    "predict",
    "report",
    "select",
    "sweep",
    "train",
    "tune",
]
