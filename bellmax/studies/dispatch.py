"""Handing runs to a pool and hearing how they end: what a sweep and a search share."""

import collections
import contextlib
import itertools
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bellmax.agents.value.agent import ValueAgent
from bellmax.config import Config
from bellmax.errors import Interrupted, UserError, some
from bellmax.runs.signals import StopRequest
from bellmax.runs.watching import tracking
from bellmax.settings import Settings, flatten, setting
from bellmax.storage import locks
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned
from bellmax.studies.cluster import RayPool
from bellmax.studies.plan import Job
from bellmax.studies.pool import LocalPool, Pool
from bellmax.studies.worker import STOPPED, Order

_POLL_SECONDS = 0.2
_LOCK_SECONDS = 5  # A process that was killed a moment ago may still hold it.
_PROCESS_BYTES = 700e6  # The memory of one run, without its replay.


class PoolOptions(Settings):
    """Where the runs happen."""

    workers: int | None = setting(
        None, "Runs at a time; none takes as many as the cores and the memory allow.", at_least=1
    )
    cores: int = setting(1, "Cores for each run.", at_least=1)
    ray: str | None = setting(None, "The address of a Ray cluster to run on, or auto.")


class Dispatcher:
    """A queue of runs in front of a pool. `dispatching` makes one."""

    def __init__(self, pool: Pool, study: Path, stop: StopRequest, **options: Any) -> None:
        self._pool, self._study, self._stop, self._options = pool, study, stop, options
        self._waiting: collections.deque[Job] = collections.deque()
        self._running: dict[int, Job] = {}
        self._numbers = itertools.count()

    @property
    def pending(self) -> set[Planned]:
        """The runs that wait or train."""
        return {job.run for job in (*self._waiting, *self._running.values())}

    @property
    def has_room(self) -> bool:
        """Whether one more run would start at once."""
        return len(self._waiting) + len(self._running) < self._pool.size

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def cancel(self, run: Planned) -> None:
        """Drops a run without saving it. `poll` says no more of it."""
        self._waiting = collections.deque(job for job in self._waiting if job.run != run)
        for number, job in list(self._running.items()):
            if job.run == run:
                self._pool.cancel(number)
                del self._running[number]

    def poll(self) -> dict[Planned, str | None]:
        """Starts what fits, and waits a moment.

        Returns:
          The runs that have ended, each with None if it finished, and otherwise the reason.

        Raises:
          Interrupted: after a signal, once the runs in progress are saved.
        """
        while self._waiting and len(self._running) < self._pool.size and not self._stop():
            number = next(self._numbers)
            self._running[number] = self._waiting.popleft()
            self._pool.start(number, self._order(self._running[number]))
        time.sleep(_POLL_SECONDS)
        ended = {self._running.pop(n).run: reason for n, reason in self._pool.ended().items()}
        if self._stop():  # A run that the same signal has ended has not failed.
            self._save_and_stop()
        for run, reason in ended.items():
            if reason is not None:
                _note_failure(run.log(self._study), reason)
        return ended

    def count_steps(self) -> int:
        """Those that the runs in progress have logged, each up to the length expected of it."""
        return sum(
            min(RunFolder(self._study / job.run.folder).logged_steps(), job.config.run_steps)
            for job in self._running.values()
        )

    def _order(self, job: Job) -> Order:
        settings = flatten(job.config)
        for name in ("data", "demos"):  # A worker on Ray has another working folder.
            if settings.get(name):
                settings[name] = str(Path(settings[name]).expanduser().resolve())
        out, log = str(self._study / job.run.folder), str(job.run.log(self._study))
        return Order(settings, dict(job.given), out, log, **self._options)

    def _save_and_stop(self) -> None:
        self._pool.interrupt()
        unsaved = []
        while self._running:
            time.sleep(_POLL_SECONDS)
            for number, reason in self._pool.ended().items():
                run = self._running.pop(number).run
                if reason not in (None, STOPPED):
                    unsaved.append(str(run.folder))
        outcome = "with every run saved"
        if unsaved:
            outcome = f"but {some(unsaved)} could not save, and will resume from a checkpoint"
        raise Interrupted(
            f"Stopped by {signal.Signals(self._stop.signal_number).name}, {outcome}. To continue, "
            "run the same again.",
            self._stop.signal_number,
        )


@contextlib.contextmanager
def dispatching(
    marker: Path,
    options: PoolOptions,
    configs: Sequence[Config],
    *,
    runs: int,
    device: str | None,
    validates: bool = False,
) -> Iterator[Dispatcher]:
    """Opens a pool, and ends whatever still runs in it afterwards.

    Args:
      marker: a file in the study's folder, which every node must be able to see.
      options: where the runs happen.
      configs: runs of each kind, to tell how many fit in the memory.
      runs: the most that will be pending at one time.
      device: as for `train`.
      validates: whether offline runs choose their own penalty and budget, as in `train`.
    """
    marker = marker.resolve()
    cores, gpus = options.cores, device in (None, "auto", "gpu")
    for service in {config.track for config in configs if config.track}:
        tracking.connect(service)  # Creates a new store once, before workers on any node open it.
    needs: dict[str, Any] = {"cores": cores, "gpus": gpus, "run_bytes": max(map(_bytes, configs))}
    pool: Pool
    if options.ray:
        pool = RayPool(options.ray, options.workers, marker=marker, **needs)
    else:
        pool = LocalPool(options.workers, **needs)
    with pool, StopRequest() as stop:
        sharers = pool.count_sharers(runs)
        yield Dispatcher(
            pool,
            marker.parent,
            stop,
            device=device,
            cores=cores,
            sharers=sharers,
            validates=validates,
        )


def locked(study: Path, what: str) -> contextlib.AbstractContextManager:
    """Creates the folder of a sweep or a search, and keeps others out of it."""
    try:
        study.mkdir(parents=True, exist_ok=True)
        return locks.acquire(study / ".sweep.lock", wait_seconds=_LOCK_SECONDS)
    except locks.Held as held:
        raise UserError(
            f"Another {what} is running in {study}. Wait for it, or stop it.{held}"
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {study}: {error.strerror}. Use another --out.") from error


def _bytes(config: Config) -> float:
    if config.data or not isinstance(config.agent, ValueAgent):
        return _PROCESS_BYTES
    replay = config.agent.replay
    steps = min(replay.capacity_steps, config.step_limit)
    return _PROCESS_BYTES + steps * replay.replay_class.step_bytes(config.task().spec)


def _note_failure(log: Path, reason: str) -> None:
    """Makes the reason the log's last line, where a report looks for it."""
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"\n{reason}\n")
