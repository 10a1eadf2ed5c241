"""Running a sweep: many training runs in parallel, on this machine or on a Ray cluster."""

import collections
import contextlib
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from bellmax.agents.value import ValueAgent
from bellmax.config import Config
from bellmax.errors import Interrupted, UserError
from bellmax.hardware.device import without_preallocation
from bellmax.runs.progress import Progress
from bellmax.runs.signals import StopRequest
from bellmax.settings import Settings, flatten, override, setting
from bellmax.settings.values import parse_seeds
from bellmax.storage import studies
from bellmax.storage.folder import RunFolder, last_line
from bellmax.studies import plan
from bellmax.studies.cluster import RayPool
from bellmax.studies.pool import LocalPool, Pool
from bellmax.studies.worker import Order

_POLL_SECONDS = 0.2
_PROCESS_BYTES = 700e6  # The memory of one run, without its replay.


class SweepOptions(Settings):
    """Where the runs happen. Each field is also a flag of `bellmax sweep`."""

    workers: int | None = setting(
        None, "Runs at a time; none takes as many as the cores and the memory allow.", at_least=1
    )
    cores: int = setting(1, "Cores for each run.", at_least=1)
    ray: str | None = setting(None, "The address of a Ray cluster to run on, or auto.")
    dry_run: bool = setting(False, "Only list the runs.")


@without_preallocation()
def sweep(
    agents: str | Iterable[Any] = (),
    envs: str | Iterable[Any] = (),
    *,
    out: str | os.PathLike[str],
    seeds: str | Iterable[int] = "0",
    grid: Mapping[str, Iterable[Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cores: int = 1,
    ray: str | None = None,
    dry_run: bool = False,
    device: str | None = None,
    progress: bool = True,
    **named: Any,
) -> list[dict[str, Any]]:
    """Trains every method on every environment with every seed, in parallel processes.

    A method is an agent with particular settings. Calling this again with the same `out` skips the
    finished runs and resumes the others. A run that fails does not stop the rest. `report` compares
    the results.

    ```python
    bellmax.sweep(["dqn", "iqn"], ["CartPole-v1"], seeds=range(5), out="runs/study")
    ```

    Args:
      agents: agent names or `module:Name`, as a list or separated by commas. Each is a method.
      envs: environment ids or `module:Name`, in the same form.
      out: the folder of the sweep.
      seeds: the seeds, such as `range(16)` or `"0-3,7"`.
      grid: values to try, by dotted name. Each method runs with each combination of those settings
        that it has and does not fix itself.
      variants: more methods, each a name and its settings. One without an `agent` or a `preset` of
        its own is applied to each of `agents`.
      settings: flags of `bellmax train` for all runs, by dotted name.
      workers: runs at a time; by default as many as the cores and the memory allow.
      cores: cores for each run.
      ray: the address of a Ray cluster to run on, or `auto`.
      dry_run: whether to only list the runs, without training.
      device: as for `train`.
      progress: whether to report on standard error.
      **named: more flags for all runs, such as `steps=50_000`.

    Returns:
      A dict for each run, with its `method`, `env`, `seed`, `path` and `status`. The status is
        `finished`, or `failed` with an `error`; in a dry run it may also be `new` or `unfinished`.

    Raises:
      UserError: for invalid settings, or if `out` holds a single run or is in use by another sweep.
      Interrupted: after a signal, once the runs in progress are saved.
    """
    given = {"workers": workers, "cores": cores, "ray": ray, "dry_run": dry_run}
    options, study = override(SweepOptions(), given), Path(out).expanduser()
    if not str(out).strip() or RunFolder(study).read_config():
        raise UserError("A sweep needs a folder of its own. Use another --out.")
    jobs = plan.jobs(
        study,
        agents=_listed(agents),
        envs=_listed(envs),
        seeds=parse_seeds(seeds),
        grid={name: _listed(values) for name, values in (grid or {}).items()},
        variants=variants or {},
        common={**named, **(settings or {})},
    )
    planned, errors = studies.merged(study, (job.run for job in jobs)), {}
    if not options.dry_run:
        with _locked(study), contextlib.closing(Progress(shown=progress)) as bar:
            studies.write(study, planned)
            left = [job for job in jobs if job.state != "finished"]
            bar.say(f"{len(jobs)} run(s) in {study}, of which {len(left)} are left to train.")
            if left:
                with _pool(options, left, study, device) as pool:
                    errors = _drive(pool, left, study, bar, device=device, cores=options.cores)
    return [
        {"method": run.method, "env": run.env, "seed": run.seed, "path": str(study / run.folder)}
        | {"status": state if options.dry_run else "failed" if run in errors else "finished"}
        | ({"error": errors[run]} if run in errors else {})
        for run, _, _, state, _ in jobs
    ]


def _listed(items: Any) -> list[Any]:
    """Text is split at semicolons if it has any, so that its items may hold commas."""
    if isinstance(items, str):
        return [item.strip() for item in items.split(";" if ";" in items else ",") if item.strip()]
    return list(items) if isinstance(items, Iterable) else [items]


def _locked(study: Path) -> contextlib.AbstractContextManager:
    try:
        study.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(study / ".sweep.lock", blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(f"Another sweep is running in {study}. Wait for it, or stop it.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {study}: {error.strerror}. Use another --out.") from error


def _pool(options: SweepOptions, jobs: Sequence[plan.Job], study: Path, device: str | None) -> Pool:
    common: dict[str, Any] = {"cores": options.cores, "gpus": device in (None, "auto", "gpu")}
    if options.ray:
        marker = study.resolve() / studies.MANIFEST
        return RayPool(options.ray, options.workers, marker=marker, **common)
    configs = {job.run[:2]: job.config for job in jobs}.values()
    return LocalPool(options.workers, run_bytes=max(map(_bytes, configs)), **common)


def _bytes(config: Config) -> float:
    if config.data or not isinstance(config.agent, ValueAgent):
        return _PROCESS_BYTES
    replay = config.agent.replay
    steps = min(replay.capacity_steps, config.step_limit)
    return _PROCESS_BYTES + steps * replay.replay_class.step_bytes(config.task().spec)


def _drive(
    pool: Pool, jobs: Sequence[plan.Job], study: Path, bar: Progress, **options: Any
) -> dict[studies.Planned, str]:
    """Runs the jobs in the pool until all have ended. Returns the error of each that failed."""
    waiting, running, errors = collections.deque(range(len(jobs))), set[int](), {}
    options["sharers"] = pool.count_sharers(len(jobs))
    sizes = [job.config.run_steps for job in jobs]
    ended = ended_steps = 0
    with StopRequest() as stop:
        interrupted = False
        while running or (waiting and not stop()):
            while waiting and len(running) < pool.size and not stop():
                running.add(number := waiting.popleft())
                pool.start(number, _order(jobs[number], study.resolve(), **options))
            if stop() and not interrupted:
                interrupted = True
                pool.interrupt()
            time.sleep(_POLL_SECONDS)
            for number, reason in pool.ended().items():
                running.remove(number)
                run, ended, ended_steps = jobs[number].run, ended + 1, ended_steps + sizes[number]
                if reason is not None:
                    errors[run] = _note_failure(run.log(study), reason)
                if not stop():
                    outcome = f"FAILED. {errors[run]}" if run in errors else _score(study, run)
                    bar.say(f"[{ended}/{len(jobs)}] {run.title}: {outcome}")
            steps = sum(RunFolder(study / jobs[n].run.folder).logged_steps() for n in running)
            bar.show({"steps": ended_steps + steps}, "steps", sum(sizes), ())
    if stop() and (errors or waiting):
        raise Interrupted(
            f"Stopped by {signal.Signals(stop.signal_number).name}, with every run saved. To "
            "continue, run the same again.",
            stop.signal_number,
        )
    return errors


def _order(job: plan.Job, study: Path, **options: Any) -> Order:
    settings = flatten(job.config)
    if job.config.data:
        settings["data"] = str(Path(job.config.data).expanduser().resolve())
    out, log = str(study / job.run.folder), str(job.run.log(study))
    return Order(settings, dict(job.given), out, log, **options)


def _note_failure(log: Path, reason: str) -> str:
    if reason:
        with contextlib.suppress(OSError):
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("a") as file:
                file.write(f"\n{reason}\n")
    return reason or last_line(log)


def _score(study: Path, run: studies.Planned) -> str:
    evaluation = (RunFolder(study / run.folder).read_summary() or {}).get("evaluation")
    return f"mean return {evaluation['mean_return']:.4g}" if evaluation else "finished"
