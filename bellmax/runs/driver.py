"""Brings runs to their budgets, from wherever their folders left off."""

import contextlib
import dataclasses
import functools
import logging
import signal
import time
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from bellmax.config import Config
from bellmax.errors import Interrupted, RunError, UserError
from bellmax.hardware import hosts, memory
from bellmax.policies.policy import Policy
from bellmax.runs import curve, multi_host, resume
from bellmax.runs.introduction import introduce
from bellmax.runs.progress import Progress
from bellmax.runs.recorder import Recorder, rebuild
from bellmax.runs.signals import StopRequest
from bellmax.runs.watching import services, stopping
from bellmax.runs.watching.callbacks import Callback
from bellmax.settings import flatten
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder
from bellmax.training import starting
from bellmax.training.compiled.loop import CompiledLoop
from bellmax.training.host.offline import OfflineLoop
from bellmax.training.host.online import HostLoop
from bellmax.training.loop import Loop
from bellmax.training.tracing import trace

_SLICE_SECONDS = 0.2

_log = logging.getLogger("bellmax")


class _Job(NamedTuple):
    config: Config
    folder: RunFolder
    checkpoint: Checkpoint | None
    given: Mapping[str, Any] | None  # What the user decided when the run began, if that is known.

    @property
    def is_finished(self) -> bool:
        return stopping.is_finished(self.config, self.checkpoint.header if self.checkpoint else {})


def train(
    config: Config,
    folders: Mapping[int, RunFolder],
    progress: Progress,
    given: Mapping[str, Any],
    *,
    callback: Callback | None = None,
    dry_run: bool = False,
) -> None:
    """Starts, continues or extends the run of each seed in its folder.

    The host loop takes them in turn, and the compiled loop together. One's failure does not stop
    the others. `given` says which settings are the user's own; see `resume.continue_with`.
    A dry run stops before the first step, and writes nothing.
    """
    if config.track:
        services.require(config.track)
    if dry_run:
        trace(config)
    if hosts.size() > 1 and config.loop == "compiled":
        raise UserError(
            "--loop=compiled runs on one host's --num_devices. Use --loop=host for --num_hosts."
        )
    if hosts.size() > 1 and jax.process_index():
        return multi_host.follow(_hosted)
    failures: list[RunError] = []
    with contextlib.ExitStack() as stack:
        stack.callback(memory.give_back)
        if leader := multi_host.Leader() if hosts.size() > 1 else None:
            stack.enter_context(leader.leading())
        groups: dict[str | int, list[_Job]] = {}
        for seed, folder in folders.items():
            stack.enter_context(folder.locked())
            job = _prepare(dataclasses.replace(config, seed=seed), folder, given)
            # Seeds that were first launched with other budgets or defaults cannot run together.
            alike = repr(flatten(job.config) | {"seed": None})
            key = alike if config.loop == "compiled" else seed
            groups.setdefault(key, []).append(job)
        for jobs in groups.values():
            for job in jobs:
                if job.checkpoint and job.is_finished:
                    setting = stopping.early_stop(job.config, job.checkpoint.header)
                    limit = f"--{setting}" if setting else stopping.name_budget(job.config)
                    progress.say(f"{job.folder.path} is finished. Raise {limit} to train further.")
                    if not dry_run:
                        rebuild(job.folder, job.checkpoint, config.track)
                elif job.checkpoint and (note := resume.spent_rate(job.config)):
                    progress.say(f"{job.folder.path}: {note}")
            if not all(job.is_finished for job in jobs):
                failures += _train_together(
                    jobs, progress, leader, callback, named=len(folders) > 1, dry_run=dry_run
                )
        if failures:
            raise RunError("\n".join(map(str, failures))) from failures[0].__cause__


def _prepare(config: Config, folder: RunFolder, given: Mapping[str, Any]) -> _Job:
    saved = folder.read_config()
    checkpoint = folder.checkpoints.scan(required=bool(saved) and folder.history.path.exists())
    if checkpoint:  # Its copy has a checksum.
        saved = checkpoint.header["config"]
    if saved:
        config = resume.continue_with(config, saved, folder.path, given=given)
        return _Job(config, folder, checkpoint, saved.get("given"))
    folder.refuse_foreign_files()
    if config.start_from:  # Refuses a seed that has no source before any other is trained.
        starting.source_of(config.start_from, config.seed)
    config = dataclasses.replace(config, schedule_steps=config.run_steps)
    return _Job(config, folder, checkpoint, given)


def _hosted(config: Config) -> Loop:
    return OfflineLoop(config) if config.data else HostLoop(config)


def _train_together(
    jobs: Sequence[_Job],
    progress: Progress,
    leader: multi_host.Leader | None,
    callback: Callback | None,
    *,
    named: bool,
    dry_run: bool,
) -> list[RunError]:
    config, stop = jobs[0].config, StopRequest()
    if all(job.checkpoint for job in jobs):  # The run that they started from may be gone.
        config = dataclasses.replace(config, start_from=None, start_checkpoint="last")
    loops: Sequence[Loop]
    if config.loop == "compiled":
        # Finished seeds keep their places, since rounding can depend on the width of a vmap.
        loops = CompiledLoop.together(config, [job.config.seed for job in jobs])
    elif leader:
        led = multi_host.LedLoop(leader, _hosted, config, jobs[0].checkpoint, stop)
        loops = [typing.cast(Loop, led)]
    else:
        loops = [_hosted(config)]
    with _closing(loops[0]), stop, contextlib.closing(progress):
        policy = Policy(loops[0].learner, loops[0].state.weights)
        recorders = [
            Recorder(*job, loop, policy, progress, stop, callback)
            for job, loop in zip(jobs, loops, strict=True)
            if not job.is_finished
        ]
        first = recorders[0]
        introduce(first.loop, first.record, first.folder.path, progress, together=len(recorders))
        if dry_run:
            return []
        try:
            failed = _drive(recorders, progress, stop)
        finally:
            Recorder.close_all(recorders)
    for recorder in recorders:
        if error := recorder.callback_error:
            error.add_note(f"The run is saved at step {recorder.loop.steps:,}, and can resume.")
            raise error
        for problem in recorder.problems:
            _log.warning("%s%s", f"Seed {recorder.config.seed}: " * named, problem)
    if unfinished := [r for r in recorders if r.status in ("running", "interrupted")]:
        out = unfinished[0].folder.path
        raise Interrupted(
            f"Stopped by {signal.Signals(stop.signal_number).name} and saved at step "
            f"{unfinished[0].loop.steps:,}. To continue, run the same again with "
            f"--out={out.parent if named else out}.",
            stop.signal_number,
        )
    return [recorder.explain(error, named=named) for recorder, error in failed.items()]


@contextlib.contextmanager
def _closing(loop: Loop) -> Iterator[None]:
    """Closes the loop and frees its replay buffer, which a notebook's traceback would keep."""
    try:
        yield
    finally:
        loop.close()
        loop.release()


def _drive(
    recorders: Sequence[Recorder], progress: Progress, stop: StopRequest
) -> dict[Recorder, RunError]:
    """Runs loops that advance together. Each joins when the others reach its checkpoint."""
    waiting = sorted(recorders, key=lambda recorder: recorder.first_step)
    active: list[Recorder] = []
    failed: dict[Recorder, RunError] = {}
    config = waiting[0].config
    unit = "updates" if config.data else "steps"
    budget = ("episodes", config.episodes) if config.episodes else (unit, config.step_limit)
    while active or (waiting and (not stop() or len(waiting) == len(recorders))):
        while waiting and (not active or waiting[0].first_step <= active[0].loop.steps):
            active.append(waiting.pop(0))
            active[-1].begin()
        loop = active[0].loop
        progress.show(loop.counts(), *budget, [e for r in active for e in r.loop.statistics.recent])
        is_stopping = stop()  # Read once, so that all save the same step.
        for recorder in list(active):
            try:
                recorder.attend(stopping=is_stopping)
            except RunError as error:
                failed[recorder] = error
                recorder.note_failure(error)
            if recorder.status != "running":
                active.remove(recorder)
        shown = recorders[0]
        progress.plot(
            functools.partial(curve.draw, shown.folder.history.records, shown.record["settings"]),
            is_last=not active,
        )
        if active:
            until = min([r.next_due() for r in active] + [r.first_step for r in waiting])
            try:
                active[0].loop.advance(until, pause=_for_a_moment(stop))
            except RunError as error:
                failed[active[0]] = error
                active.pop(0).note_failure(error)
    return failed


def _for_a_moment(stop: StopRequest) -> Callable[[], bool]:
    deadline = time.monotonic() + _SLICE_SECONDS
    return lambda: stop() or time.monotonic() > deadline
