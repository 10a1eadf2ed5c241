"""Where a study's runs happen."""

import abc
import contextlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple, Self

from bellmax.hardware import memory
from bellmax.hardware.cores import count_cores
from bellmax.studies.worker import ANSWER, Order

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

        Each has None if it finished, and otherwise the reason.
        """

    @abc.abstractmethod
    def cancel(self, number: int) -> None:
        """Ends one order without saving it. `ended` does not list it."""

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


class _Worker(NamedTuple):
    process: subprocess.Popen
    gpu: str | None
    answer: IO[bytes]  # Its standard output, where it says how its run has ended.

    def reap(self) -> str | None:
        """Waits for the process, and gives what `Pool.ended` does."""
        self.process.communicate()
        code = self.process.returncode
        with self.answer:
            self.answer.seek(0)
            _, marker, answer = self.answer.read().rpartition(ANSWER)
        if marker and answer.endswith(b"\n"):
            return json.loads(answer)
        if code < 0:
            return f"Its process was killed by signal {-code}."
        return f"Its process exited with status {code}."


class LocalPool(Pool):
    """Processes on this machine: by default as many as its cores and its memory take."""

    def __init__(self, workers: int | None, *, cores: int, run_bytes: float, gpus: bool) -> None:
        fitting = min(count_cores() // cores, math.floor(memory.available_bytes() / run_bytes))
        self.size = workers or max(1, fitting)
        self._gpus = _visible_gpus() if gpus else []
        self._running: dict[int, _Worker] = {}

    def count_sharers(self, orders: int) -> int:
        return math.ceil(min(self.size, orders) / max(1, len(self._gpus)))

    def start(self, number: int, order: Order) -> None:
        in_use = [worker.gpu for worker in self._running.values()]
        gpu = min(self._gpus, key=in_use.count, default=None)
        answer = tempfile.TemporaryFile()  # noqa: SIM115 (`reap` closes it.)
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, *sys.path, json.dumps(order)],
            stdin=subprocess.PIPE,  # The worker stops if this is written to, or if it closes.
            stdout=answer,
            env=os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
        )
        self._running[number] = _Worker(process, gpu, answer)

    def ended(self) -> dict[int, str | None]:
        numbers = [n for n, worker in self._running.items() if worker.process.poll() is not None]
        return {number: self._running.pop(number).reap() for number in numbers}

    def cancel(self, number: int) -> None:
        worker = self._running.pop(number)
        worker.process.kill()
        worker.reap()

    def interrupt(self) -> None:
        for worker in self._running.values():
            assert worker.process.stdin
            with contextlib.suppress(OSError):  # It has ended already.
                os.write(worker.process.stdin.fileno(), b"stop")  # On Windows a signal would kill.

    def close(self) -> None:
        for number in list(self._running):
            self.cancel(number)


def _visible_gpus() -> Sequence[str]:
    """Found without JAX, which would take their memory for this process."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    listed = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return listed if all(name.isdigit() for name in listed) else []
