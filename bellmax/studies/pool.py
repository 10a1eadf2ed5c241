"""Where a sweep's runs happen."""

import abc
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Self

from bellmax.hardware import device, memory
from bellmax.studies.worker import Order

_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:-1]; "
    "import bellmax.studies.worker as worker; worker.main()"
)


class Pool(abc.ABC):
    """Runs up to `size` orders at a time, each known by a number."""

    size: int

    @abc.abstractmethod
    def count_sharers(self, orders: int) -> int:
        """The most of so many orders that will use one accelerator at a time."""

    @abc.abstractmethod
    def start(self, number: int, order: Order) -> None:
        """Returns at once."""

    @abc.abstractmethod
    def ended(self) -> dict[int, str | None]:
        """Those that have ended since the last call.

        Each has None if it finished, "" if its log says why not, and otherwise the reason.
        """

    @abc.abstractmethod
    def interrupt(self) -> None:
        """Asks all running orders to save and stop."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends whatever still runs."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalPool(Pool):
    """Processes on this machine: by default as many as its cores and its memory take."""

    def __init__(self, workers: int | None, *, cores: int, run_bytes: float, gpus: bool) -> None:
        fitting = min(
            device.count_cores() // cores, math.floor(memory.available_bytes() / run_bytes)
        )
        self.size = workers or max(1, fitting)
        self._gpus = _visible_gpus() if gpus else []
        self._running: dict[int, tuple[subprocess.Popen, str | None]] = {}

    def count_sharers(self, orders: int) -> int:
        return math.ceil(min(self.size, orders) / max(1, len(self._gpus)))

    def start(self, number: int, order: Order) -> None:
        in_use = [gpu for _, gpu in self._running.values()]
        gpu = min(self._gpus, key=in_use.count, default=None)
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *sys.path, json.dumps(order)],
            stdin=subprocess.DEVNULL,
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
        )
        self._running[number] = process, gpu

    def ended(self) -> dict[int, str | None]:
        codes = {number: process.poll() for number, (process, _) in self._running.items()}
        found = {}
        for number, code in codes.items():
            if code is not None:
                del self._running[number]
                killed = f"Its process was killed by signal {-code}." * (code < 0)
                found[number] = killed if code else None
        return found

    def interrupt(self) -> None:
        for process, _ in self._running.values():
            process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        for process, _ in self._running.values():
            process.kill()
            process.wait()


def _visible_gpus() -> Sequence[str]:
    """Found without JAX, which would take their memory for this process."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return listed if all(name.isdigit() for name in listed) else []
