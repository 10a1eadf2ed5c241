"""A study's runs on a Ray cluster."""

import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.errors import UserError, describe
from bellmax.settings import dependencies
from bellmax.studies import worker
from bellmax.studies.pool import Pool

_RETRIES = 5  # After the loss of a worker or a node. A run's own error is final.
_FORWARDED = re.compile("(JAX|XLA|WANDB|MLFLOW)_.*")
# Whoever can see the cluster's dashboard can read a task's variables. The second pattern matches
# an address that holds a login or parameters.
_SECRET_NAME = re.compile("(WANDB|MLFLOW).*(KEY|TOKEN|SECRET|PASS|CRED|AUTH|USER|CERT|HEADER)")
_SECRET_VALUE = re.compile(r"://.*(@|[?;]\w+=)")
# These name something of this process's own, which no other may share.
_OWN = ("WANDB_SERVICE", "WANDB_RUN_ID", "MLFLOW_RUN_ID")

_log = logging.getLogger("bellmax")


class RayPool(Pool):
    """Each run is a task in a fresh worker. A lost one starts again, and so resumes.

    Args:
      address: the cluster's, or `auto`.
      run_bytes: the memory that Ray sets aside for each run.
      marker: a file that every node must be able to see.
    """

    def __init__(
        self,
        address: str,
        workers: int | None,
        *,
        cores: int,
        gpus: bool,
        run_bytes: float,
        marker: Path,
    ) -> None:
        ray = dependencies.require("ray", extra="ray", needed_by="--ray")
        self._ray, self._connected_here = ray, not ray.is_initialized()
        if self._connected_here:
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"There is no Ray cluster at {address} ({describe(error)[:200]}). Start one "
                    "with: ray start --head"
                ) from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        self.size = workers or sys.maxsize  # Ray queues the rest, and may add nodes for them.
        # A task that asks for more than any node has would wait for ever. Such a run gets the
        # largest node to itself, and says there if it does not fit.
        sizes = [node.get("memory", 0) for node in nodes if node.get("CPU", 0) >= cores]
        run_bytes = max(1, int(min(run_bytes, max(sizes, default=run_bytes))))
        # A GPU is shared by as many runs as its node has cores and memory for.
        loads = [
            min(node.get("CPU", 0) // cores, node.get("memory", 0) // run_bytes) / node["GPU"]
            for node in nodes
            if gpus and node.get("GPU")
        ]
        self._sharers = max(1, math.ceil(max(loads, default=1)))
        share = math.floor(1e4 / self._sharers) / 1e4 if loads else 0
        options: dict[str, Any] = {
            "num_cpus": cores,
            "num_gpus": share,
            "memory": run_bytes,
            "runtime_env": {"env_vars": forwarded_variables(os.environ)},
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
            except self._ray.exceptions.TaskCancelledError:  # It had not begun to train.
                reason = worker.STOPPED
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


def forwarded_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The settings of JAX, XLA and the trackers among `variables`, without any secret."""
    forwarded = {}
    for name, value in variables.items():
        if not _FORWARDED.fullmatch(name) or name in _OWN:
            continue
        if _SECRET_NAME.match(name) or _SECRET_VALUE.search(value):
            _log.warning("%s may hold a secret, and is not sent to Ray. Set it on each node.", name)
        else:
            forwarded[name] = value
    return forwarded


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
