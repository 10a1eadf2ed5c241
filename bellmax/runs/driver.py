"""Trains runs up to their budgets, starting wherever their folders left off."""

import contextlib
import dataclasses
import functools
import json
import logging
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from bellmax.config import Config
from bellmax.errors import Interrupted, RunError, UserError
from bellmax.hardware import hosts, memory
from bellmax.policies.policy import Policy
from bellmax.runs import curve, multi_host, rescue, resume
from bellmax.runs.introduction import introduce
from bellmax.runs.progress import Progress
from bellmax.runs.recorder import Job, Recorder, rebuild
from bellmax.runs.watching import services, stopping, tracking
from bellmax.runs.watching.callbacks import Callback
from bellmax.settings import flatten
from bellmax.storage.folder import RunFolder
from bellmax.training import starting
from bellmax.training.compiled.loop import CompiledLoop
from bellmax.training.host.offline import OfflineLoop
from bellmax.training.host.online import HostLoop
from bellmax.training.loop import Loop
from bellmax.training.metrics import NonFiniteError
from bellmax.training.tracing import trace

_log = logging.getLogger("bellmax")


def train(
    config: Config,
    folders: Mapping[int, RunFolder],
    progress: Progress,
    given: Mapping[str, Any],
    *,
    callback: Callback | None = None,
    dry_run: bool = False,
) -> None:
    """Starts, resumes or extends the run of each seed in its folder.

    The host loop trains the seeds in turn, and the compiled loop trains them together. If one
    fails, the others go on. `given` names the settings that the user chose, as `describe_given`
    returns them. A dry run stops before the first step, and writes nothing.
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
        return multi_host.follow(_python_loop)
    leader, failures = multi_host.Leader(), list[RunError]()
    with contextlib.ExitStack() as stack:
        stack.callback(memory.give_back)
        stack.push(leader.dismiss)
        groups: dict[str | int, list[Job]] = {}
        for seed, folder in folders.items():
            stack.enter_context(folder.locked())
            job = _prepare(dataclasses.replace(config, seed=seed), folder, given)
            # Seeds that were first launched with other budgets or defaults cannot run together.
            key = repr(flatten(job.config) | {"seed": None}) if config.loop == "compiled" else seed
            groups.setdefault(key, []).append(job)
        for jobs in groups.values():
            for job in jobs:
                _report_earlier_launch(job, progress, dry_run=dry_run)
            if all(job.is_finished for job in jobs):
                continue
            with _recording(jobs, progress, leader, callback) as recorders:
                if dry_run:
                    continue
                _drive(recorders, progress, leader)
            for recorder in recorders:
                _recover_weights(recorder, progress, leader)
            failures += _report_problems(recorders, len(folders) > 1)
            try:
                _raise_if_stopped(recorders, leader.stop.signal_number, len(folders) > 1)
            except SystemExit:
                if not failures:  # Otherwise a callback's exit status would hide them.
                    raise
                break
        if failures:
            raise RunError("\n".join(map(str, failures))) from failures[0].__cause__


def _prepare(config: Config, folder: RunFolder, given: Mapping[str, Any]) -> Job:
    """Reads what the folder already holds, and checks `config` against it."""
    saved = folder.read_config()
    checkpoint = folder.checkpoints.scan(required=bool(saved) and folder.history.path.exists())
    if checkpoint:  # Its copy of config.json is safer, since it has a checksum.
        saved = checkpoint.header["config"]
    if saved:
        config = resume.continue_with(config, saved, folder.path, given=given)
        resume.require_same_task(config, saved, folder.path)
        return Job(config, folder, checkpoint, saved["given"])
    folder.refuse_foreign_files()
    if config.start_from:  # Check that every seed has a source before any is trained.
        starting.source_of(config.start_from, config.seed)
    return Job(dataclasses.replace(config, schedule_steps=config.run_steps), folder, None, given)


def _report_earlier_launch(job: Job, progress: Progress, *, dry_run: bool) -> None:
    """Tells the user if the run is already finished, or is extended past its schedules."""
    if job.checkpoint and job.is_finished:
        limit = stopping.flags_to_raise(job.config, job.checkpoint.header)
        progress.say(f"{job.folder.path} is finished. Raise {limit} to train further.")
        if not dry_run:
            rebuild(job.folder, job.checkpoint, job.config.track)
    elif job.checkpoint and (note := resume.decay_warning(job.config)):
        progress.say(f"{job.folder.path}: {note}")


def _python_loop(config: Config) -> Loop:
    return OfflineLoop(config) if config.data else HostLoop(config)


def _without_source(config: Config) -> Config:
    return dataclasses.replace(config, start_from=None, start_checkpoint="last")


@contextlib.contextmanager
def _recording(
    jobs: Sequence[Job], progress: Progress, leader: multi_host.Leader, callback: Callback | None
) -> Iterator[list[Recorder]]:
    """Builds the loop that the jobs share, and yields a recorder for each unfinished job."""
    config = jobs[0].config
    if all(job.checkpoint for job in jobs):  # The run that they started from may be gone.
        config = _without_source(config)
    loops: Sequence[Loop]
    if config.loop == "compiled":
        # Finished seeds stay in the vmap, since rounding can depend on its width.
        loops = CompiledLoop.together(config, [job.config.seed for job in jobs])
    else:
        leader.order("start", settings=json.dumps(flatten(config)))
        loops = [_python_loop(config)]
    with contextlib.ExitStack() as stack:
        stack.callback(loops[0].release)  # A notebook's traceback would keep the replay buffer.
        stack.callback(loops[0].close)
        stack.enter_context(leader.stop)
        stack.callback(progress.close)
        if loops[0].task and not (jobs[0].checkpoint or config.data or config.start_from):
            loops[0].task.refuse_flaws()
        policy = Policy(loops[0].learner, loops[0].state.weights, stochastic=config.eval_stochastic)
        recorders = [
            Recorder(job, loop, policy, progress, leader, callback)
            for job, loop in zip(jobs, loops, strict=True)
            if not job.is_finished
        ]
        first = recorders[0]
        introduce(first.loop, first.record, first.folder.path, progress, together=len(recorders))
        stack.callback(
            lambda: tracking.finish({r.tracker: r.status for r in recorders if r.tracker})
        )
        yield recorders


def _drive(recorders: Sequence[Recorder], progress: Progress, leader: multi_host.Leader) -> None:
    """Advances loops that step together. Each joins when the others reach its checkpoint."""
    waiting = sorted(recorders, key=lambda recorder: recorder.first_step)
    active: list[Recorder] = []
    config, shown = waiting[0].config, recorders[0]
    unit = "updates" if config.data else "steps"
    budget = ("episodes", config.episodes) if config.episodes else (unit, config.step_limit)
    draw = functools.partial(curve.to_png, shown.folder.history.records, shown.record["settings"])
    with _saving_weights(active):
        while True:
            while waiting and (not active or waiting[0].first_step <= active[0].loop.steps):
                waiting[0].begin()
                active.append(waiting.pop(0))
            episodes = [episode for r in active for episode in r.loop.statistics.recent]
            progress.show(active[0].loop.counts(), *budget, episodes)
            is_stopping = leader.stop()  # It is read once, so that all seeds save the same step.
            for recorder in active:
                try:
                    recorder.attend(stopping=is_stopping)
                except RunError as error:  # The other seeds go on.
                    recorder.fail(error, can_resume=True)
            active[:] = [recorder for recorder in active if recorder.status == "running"]
            progress.plot(draw, is_last=not active)
            if active:
                loop = active[0].loop
                until = min([r.next_due() for r in active] + [r.first_step for r in waiting])
                try:
                    leader.advance(loop, until)
                except RunError as error:
                    active.pop(0).fail(error, can_resume=loop.has_lost_episodes)
            if not active and (leader.stop() or not waiting):
                return


@contextlib.contextmanager
def _saving_weights(active: Sequence[Recorder]) -> Iterator[None]:
    """Saves the weights of the `active` runs if anything unforeseen ends them, and raises it."""
    try:
        yield
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        for recorder in active:
            recorder.fail(error, can_resume=False)
        if active:
            error.add_note(rescue.describe_saved(active[0].folder))
        if isinstance(error, SystemExit):  # The run has failed, whatever the status says.
            message = f"Something called sys.exit({error.code!r}) during training."
            raise RunError(" ".join([message, *getattr(error, "__notes__", ())])) from error
        raise


def _recover_weights(recorder: Recorder, progress: Progress, leader: multi_host.Leader) -> None:
    """If a NaN has overwritten a run's weights, computes the last healthy ones again."""
    failure, checkpoint = recorder.failure, recorder.folder.checkpoints.latest
    if not isinstance(failure, NonFiniteError) or not checkpoint or hosts.size() > 1:
        return
    if recorder.loop.updates <= checkpoint.header["updates"] or leader.stop():
        return
    progress.say(
        f"{recorder.folder.path} failed at step {failure.steps:,}. Training again from step "
        f"{checkpoint.header['steps']:,} to recover its last healthy weights. Ctrl-C skips this."
    )
    config = _without_source(recorder.config)
    make_loop = functools.partial(
        CompiledLoop if config.loop == "compiled" else _python_loop, config
    )
    recorder.save_weights(rescue.retrain(make_loop, checkpoint, failure.steps, leader))


def _report_problems(recorders: Sequence[Recorder], has_seeds: bool) -> list[RunError]:
    """Logs the runs' warnings, and returns their failures."""
    failures = []
    for recorder in recorders:
        seed = f"Seed {recorder.config.seed}: " if has_seeds else ""
        for problem in recorder.problems:
            _log.warning("%s%s", seed, problem)
        if recorder.failure:
            saved = rescue.describe_saved(recorder.folder)
            failures.append(RunError(f"{seed}{recorder.failure} {saved}"))
            failures[-1].__cause__ = recorder.failure.__cause__
    return failures


def _raise_if_stopped(recorders: Sequence[Recorder], signal_number: int, has_seeds: bool) -> None:
    """Raises if a callback's exception or a signal has ended training."""
    for recorder in recorders:
        if error := recorder.callback_error:
            saved = rescue.describe_saved(recorder.folder)
            if isinstance(error, SystemExit):  # Python prints no notes for it.
                _log.warning("The callback called sys.exit. %s", saved)
            error.add_note(saved)
            raise error
    if unfinished := [r for r in recorders if r.status in ("running", "interrupted")]:
        out = unfinished[0].folder.path
        raise Interrupted(
            f"Stopped by {signal.Signals(signal_number).name} and saved at step "
            f"{unfinished[0].loop.steps:,}. To continue, run the same again with "
            f"--out={out.parent if has_seeds else out}.",
            signal_number,
        )
