"""The pool of workers on a Ray cluster. Importing this module needs Ray."""

import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ray

from bellmax.errors import UserError, describe
from bellmax.hardware.cores import thread_limits
from bellmax.studies import worker
from bellmax.studies.pool import Handle, Needs

_FORWARDED = re.compile("(JAX|XLA|WANDB|MLFLOW)_.*")
_PER_PROCESS = ("WANDB_SERVICE", "WANDB_RUN_ID", "MLFLOW_RUN_ID")  # No two processes may share one.
# Anyone who can see the cluster's dashboard can read a task's variables, so secrets are not sent.
_SECRET_NAME = re.compile("(WANDB|MLFLOW).*(KEY|TOKEN|SECRET|PASS|CRED|AUTH|USER|CERT|HEADER)")
_SECRET_VALUE = re.compile(r"://.*(@|[?;]\w+=)")  # A URL with a login or with parameters.

_log = logging.getLogger("bellmax")


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Connects to the cluster for the length of the block, unless the caller has connected."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                raise UserError(
                    f"There is no Ray cluster at {address} ({describe(error)[:200]}). Start one "
                    "with: ray start --head"
                ) from error
            stack.callback(ray.shutdown)
        yield


class RayPool:
    """Makes each run a Ray task. Every node must be able to see the file `marker`."""

    def __init__(self, workers: int | None, needs: Needs, marker: Path) -> None:
        self.size = workers or sys.maxsize  # Ray queues the rest, and may add nodes for them.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        # A task that asks for more memory than any node has would wait forever. Such a run gets
        # the largest node to itself, and reports there if it does not fit.
        sizes = [node.get("memory", 0) for node in nodes if node.get("CPU", 0) >= needs.cores]
        memory = max(1, int(min(needs.memory_bytes, max(sizes, default=math.inf))))
        # A GPU is shared by as many runs as its node has cores and memory for.
        loads = [
            min(node.get("CPU", 0) // needs.cores, node.get("memory", 0) // memory) / node["GPU"]
            for node in nodes
            if needs.uses_gpu and node.get("GPU")
        ]
        self._runs_per_gpu = max(1, math.ceil(max(loads, default=1)))
        self._task: Any = ray.remote(
            num_cpus=needs.cores,
            num_gpus=math.floor(1e4 / self._runs_per_gpu) / 1e4 if loads else 0,
            memory=memory,
            runtime_env={"env_vars": forwarded_variables(os.environ) | thread_limits(needs.cores)},
            max_retries=5,  # After losing its worker or node, a run resumes from its checkpoint.
            max_calls=1,  # Each run gets a fresh process.
        )(worker.run_remotely)
        self._modules, self._marker = ray.put(_user_modules()), str(marker)

    def runs_per_gpu(self, runs: int) -> int:
        return min(self._runs_per_gpu, self.size, runs)

    def start(self, order: worker.Order) -> Handle:
        return RayRun(self._task.remote(order, self._modules, self._marker))


class RayRun(NamedTuple):
    """The `Handle` of a run that is a Ray task."""

    task: ray.ObjectRef

    def is_done(self) -> bool:
        ready, _ = ray.wait([self.task], timeout=0)
        return bool(ready)

    def error(self) -> str | None:
        try:
            return ray.get(self.task)
        except ray.exceptions.TaskCancelledError:  # The run had not begun to train.
            return worker.STOPPED
        except ray.exceptions.RayError as error:
            return f"Ray gave up on the run ({describe(error)[-200:]})."

    def interrupt(self) -> None:
        ray.cancel(self.task)

    def kill(self) -> None:
        ray.cancel(self.task, force=True)


def forwarded_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Selects the environment variables of JAX, XLA and the trackers, without any secrets."""
    forwarded = {}
    for name, value in variables.items():
        if not _FORWARDED.fullmatch(name) or name in _PER_PROCESS:
            continue
        if _SECRET_NAME.match(name) or _SECRET_VALUE.search(value):
            _log.warning("%s may hold a secret, and is not sent to Ray. Set it on each node.", name)
        else:
            forwarded[name] = value
    return forwarded


def _user_modules() -> dict[str, bytes]:
    """Reads the Python files that were imported from the working folder, by relative path."""
    found = {}
    for name, module in list(sys.modules.items()):
        with contextlib.suppress(TypeError, ValueError, OSError, KeyError):
            relative = Path(vars(module)["__file__"]).relative_to(Path.cwd())
            dotted = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
            if dotted == name and name.split(".")[0] != "bellmax":
                found[relative.as_posix()] = relative.read_bytes()
    return found
