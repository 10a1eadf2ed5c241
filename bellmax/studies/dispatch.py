"""Queues the runs of a sweep or a search, and follows them until they end."""

import contextlib
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from bellmax.agents.value.agent import ValueAgent
from bellmax.config import Config
from bellmax.errors import Interrupted, some
from bellmax.runs.progress import Progress
from bellmax.runs.signals import StopRequest
from bellmax.runs.watching import tracking
from bellmax.settings import dependencies, flatten
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned
from bellmax.studies.arguments import checked
from bellmax.studies.jobs import Job
from bellmax.studies.pool import Handle, LocalPool, Needs, Pool
from bellmax.studies.worker import STOPPED, Order

_POLL_SECONDS = 0.2
_PROCESS_BYTES = 700e6  # The memory that one run needs, apart from its replay buffer.


class Dispatcher:
    """Starts queued jobs as a pool has room for them, and shows their progress.

    The keyword arguments are those of `sweep`. Jobs can be submitted inside `open`.

    Attributes:
      pending: the jobs that are queued or training.
      errors: why each failed run failed.
    """

    def __init__(
        self,
        study: Path,
        bar: Progress,
        *,
        workers: int | None,
        cores: int,
        ray: str | None,
        device: str | None,
    ) -> None:
        self.study, self.bar, self._ray, self._device = study, bar, ray, device
        self.workers = checked("workers", workers, int | None, at_least=1)
        self._cores = checked("cores", cores, int, at_least=1)
        self.pending: dict[Planned, Job] = {}
        self.errors: dict[Planned, str] = {}
        self._handles: dict[Planned, Handle] = {}
        self._submitted_steps = self._ended_steps = 0

    @contextlib.contextmanager
    def open(
        self, marker: str, configs: Collection[Config], *, max_runs: int, validates: bool = False
    ) -> Iterator[None]:
        """Opens the pool, and afterwards kills whatever still runs in it.

        Args:
          marker: the name of a file in the study's folder, which every node must be able to see.
          configs: one config of each kind of run, to tell how many runs fit in memory.
          max_runs: the most runs that will be pending at one time.
          validates: whether offline runs tune their own penalty and budget, as in `train`.
        """
        for service in {config.track for config in configs if config.track}:
            tracking.connect(service)  # Creates a new store before several workers race to do so.
        uses_gpu = self._device in (None, "auto", "gpu")
        needs = Needs(self._cores, max(map(_memory_bytes, configs)), uses_gpu)
        with contextlib.ExitStack() as stack:
            self._pool: Pool
            if self._ray:
                dependencies.require("ray", extra="ray", needed_by="--ray")
                from bellmax.studies import cluster

                stack.enter_context(cluster.connected(self._ray))
                self._pool = cluster.RayPool(self.workers, needs, (self.study / marker).resolve())
            else:
                self._pool = LocalPool(self.workers, needs)
            self._runs_per_gpu, self._validates = self._pool.runs_per_gpu(max_runs), validates
            self._stop = stack.enter_context(StopRequest())
            try:
                yield
            finally:
                for run in list(self._handles):
                    self.cancel(run)

    @property
    def has_room(self) -> bool:
        """Whether one more job would start at once."""
        return len(self.pending) < self._pool.size

    def submit(self, job: Job) -> None:
        """Adds a job to the end of the queue."""
        self.pending[job.run] = job
        self._submitted_steps += job.config.run_steps

    def cancel(self, run: Planned) -> None:
        """Drops a run without saving it, if it is pending."""
        if run in self._handles:
            self._handles[run].kill()
        if run in self.pending:
            self._remove(run)

    def poll(self, later_steps: int = 0) -> list[Job]:
        """Starts the jobs that fit, waits a moment, and returns those that have ended.

        Args:
          later_steps: the steps of jobs that are yet to be submitted, for the progress bar.

        Raises:
          Interrupted: after a signal, once the runs in progress are saved.
        """
        for run, job in self.pending.items():
            if len(self._handles) >= self._pool.size or self._stop():
                break
            if run not in self._handles:
                self._handles[run] = self._pool.start(self._order(job))
        ended = self._collect()
        if self._stop():  # The signal may have ended some runs too, and they have not failed.
            self._save_and_stop()
        for job in ended:
            if job.run in self.errors:
                _append_line(job.run.log(self.study), self.errors[job.run])  # A report shows it.
        steps = self._ended_steps
        for job in (self.pending[run] for run in self._handles):
            steps += min(RunFolder(job.folder).logged_steps(), job.config.run_steps)
        self.bar.show({"steps": steps}, "steps", self._submitted_steps + later_steps, ())
        return ended

    def run_all(self, jobs: Iterable[Job]) -> Iterator[Job]:
        """Trains the jobs under a new progress bar, and yields each one when it ends."""
        self.bar.close()
        self._submitted_steps = self._ended_steps = 0
        for job in jobs:
            self.submit(job)
        while self.pending:
            yield from self.poll()

    def _order(self, job: Job) -> Order:
        settings = flatten(job.config)
        for name in ("data", "demos"):  # A worker on Ray has another working folder.
            if settings.get(name):
                settings[name] = str(Path(settings[name]).expanduser().resolve())
        out, log = job.folder.resolve(), job.run.log(self.study).resolve()
        return Order(
            settings, job.given, out, log, self._device, self._runs_per_gpu, self._validates
        )

    def _collect(self) -> list[Job]:
        """Waits a moment, and then removes and returns the jobs that have ended."""
        time.sleep(_POLL_SECONDS)
        ended = [run for run, handle in self._handles.items() if handle.is_done()]
        self.errors |= {run: error for run in ended if (error := self._handles[run].error())}
        return [self._remove(run) for run in ended]

    def _remove(self, run: Planned) -> Job:
        self._handles.pop(run, None)
        self._ended_steps += self.pending[run].config.run_steps
        return self.pending.pop(run)

    def _save_and_stop(self) -> None:
        """Has every run in progress save and stop, and then raises Interrupted."""
        runs = list(self._handles)
        for handle in self._handles.values():
            handle.interrupt()
        while self._handles:
            self._collect()
        outcome = "with every run saved"
        if unsaved := [run.folder for run in runs if self.errors.get(run, STOPPED) != STOPPED]:
            outcome = f"but {some(unsaved)} could not save, and will resume from a checkpoint"
        number = self._stop.signal_number
        message = f"Stopped by {signal.Signals(number).name}, {outcome}. Run it again to continue."
        raise Interrupted(message, number)


def _memory_bytes(config: Config) -> float:
    """Estimates the memory that a run needs."""
    if config.data or not isinstance(config.agent, ValueAgent):
        return _PROCESS_BYTES
    replay = config.agent.replay
    steps = min(replay.capacity_steps, config.step_limit)
    return _PROCESS_BYTES + steps * replay.replay_class.step_bytes(config.task().spec)


def _append_line(log: Path, line: str) -> None:
    with contextlib.suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"\n{line}\n")
