"""The interface of a pool of workers, and the pool of processes on this machine."""

import contextlib
import functools
import math
import os
import shutil
import subprocess
from typing import NamedTuple, Protocol

from bellmax.hardware import memory
from bellmax.hardware.cores import count_cores, thread_limits
from bellmax.hardware.workers import Worker
from bellmax.studies.worker import SAVE_SECONDS, Order, serve


class Needs(NamedTuple):
    """The resources that one run needs."""

    cores: int
    memory_bytes: float
    uses_gpu: bool


class Handle(Protocol):
    """A run that a pool has started."""

    def is_done(self) -> bool:
        """Returns whether the run has ended, without waiting."""

    def error(self) -> str | None:
        """Once the run has ended, returns why it failed, or None if it finished."""

    def interrupt(self) -> None:
        """Asks the run to save and stop."""

    def kill(self) -> None:
        """Ends the run without saving it."""


class Pool(Protocol):
    """Trains up to `size` runs at a time."""

    size: int

    def runs_per_gpu(self, runs: int) -> int:
        """Returns how many of `runs` pending runs may share one GPU at a time."""

    def start(self, order: Order) -> Handle:
        """Starts a run, without waiting for it."""


class LocalPool:
    """Starts a process for each run. By default, as many run at once as cores and memory allow."""

    def __init__(self, workers: int | None, needs: Needs) -> None:
        by_memory = math.floor(memory.available_bytes() / needs.memory_bytes)
        self.size = workers or max(1, min(count_cores() // needs.cores, by_memory))
        self._cores = needs.cores
        self._gpus = _visible_gpus() if needs.uses_gpu else []
        self._runs: list[LocalRun] = []

    def runs_per_gpu(self, runs: int) -> int:
        return math.ceil(min(self.size, runs) / max(1, len(self._gpus)))

    def start(self, order: Order) -> Handle:
        self._runs = [run for run in self._runs if run.process.is_alive()]
        in_use = [run.gpu for run in self._runs]
        least_used = min(self._gpus, key=in_use.count, default="")
        self._runs.append(LocalRun(order, self._cores, least_used))
        return self._runs[-1]


class LocalRun(Worker):
    """The `Handle` of a run in a process on this machine."""

    def __init__(self, order: Order, cores: int, gpu: str) -> None:
        variables = thread_limits(cores) | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        target = functools.partial(serve, order)
        super().__init__(target, variables=variables, grace_seconds=SAVE_SECONDS)
        self.gpu = gpu
        self._answers: list[str | None] = []

    def is_done(self) -> bool:
        has_ended = not self.process.is_alive()
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                self._answers.append(self.receive())
        return has_ended

    def error(self) -> str | None:
        self.stop()
        return self._answers[0] if self._answers else f"The run's process {self.describe_exit()}."

    def interrupt(self) -> None:
        self.send("stop")  # On Windows, a signal would kill the process at once.

    def kill(self) -> None:
        self.stop(wait_seconds=0)


def _visible_gpus() -> list[str]:
    """Lists the GPUs without JAX, which would reserve their memory for this process."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return listed if all(name.isdigit() for name in listed) else []
