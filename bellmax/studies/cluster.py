"""A study's runs on a Ray cluster."""

import contextlib
import logging
import math
import os
import sys
from pathlib import Path
from typing import Any

from bellmax.errors import UserError, describe
from bellmax.studies import worker
from bellmax.studies.pool import Pool

_RETRIES = 5  # After the loss of a worker or a node. A run's own error is final.


class RayPool(Pool):
    """Each run is a task in a fresh worker. A lost one starts again, and so resumes.

    Args:
      address: the cluster's, or `auto`.
      marker: a file that every node must be able to see.
    """

    def __init__(
        self, address: str, workers: int | None, *, cores: int, gpus: bool, marker: Path
    ) -> None:
        try:
            import ray
        except ImportError:
            raise UserError(
                "--ray needs a package that is not installed: pip install ray"
            ) from None
        self._ray, self._connected_here = ray, not ray.is_initialized()
        if self._connected_here:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"There is no Ray cluster at {address} ({describe(error)[:200]}). Start one "
                    "with: ray start --head"
                ) from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.size = workers or sys.maxsize  # Ray queues the rest, and may add nodes for them.
        # A GPU is shared by as many runs as its node has cores for.
        loads = [n.get("CPU", 0) // cores / n["GPU"] for n in nodes if gpus and n.get("GPU")]
        self._sharers = max(1, math.ceil(max(loads, default=1)))
        share = math.floor(1e4 / self._sharers) / 1e4 if loads else 0
        options: dict[str, Any] = {
            "num_cpus": cores,
            "num_gpus": share,
            "max_retries": _RETRIES,
            "max_calls": 1,
        }
        self._task: Any = ray.remote(**options)(worker.run_remotely)
        self._shipped, self._marker = ray.put(_own_modules()), str(marker)
        self._running: dict[Any, int] = {}

    def count_sharers(self, orders: int) -> int:
        return min(self._sharers, self.size, orders)

    def start(self, number: int, order: worker.Order) -> None:
        self._running[self._task.remote(order, self._shipped, self._marker)] = number

    def ended(self) -> dict[int, str | None]:
        waiting, found = list(self._running), {}
        for task in self._ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]:
            try:
                reason = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                reason = f"Ray gave it up ({describe(error)[-200:]})."
            found[self._running.pop(task)] = reason
        return found

    def cancel(self, number: int) -> None:
        task = next(task for task, own in self._running.items() if own == number)
        del self._running[task]
        self._ray.cancel(task, force=True)

    def interrupt(self) -> None:
        for task in self._running:
            self._ray.cancel(task)

    def close(self) -> None:
        for task in self._running:
            self._ray.cancel(task, force=True)
        if self._connected_here:
            self._ray.shutdown()


def _own_modules() -> dict[str, bytes]:
    """The Python files that have been imported from the working folder, by their relative path."""
    found = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(TypeError, ValueError, OSError, KeyError):
            relative = Path(vars(module)["__file__"]).relative_to(Path.cwd())
            dotted = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
            if dotted == name and name.split(".")[0] != "bellmax":
                found[relative.as_posix()] = relative.read_bytes()
    return found
