"""Runs a sweep: many training runs in parallel, on this machine or on a Ray cluster."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import UserError
from bellmax.hardware.device import without_preallocation
from bellmax.runs.progress import Progress
from bellmax.settings.values import parse_seeds
from bellmax.storage import studies
from bellmax.storage.folder import RunFolder
from bellmax.studies import plan
from bellmax.studies.arguments import listed
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.jobs import Job
from bellmax.training.tracing import trace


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
    finished runs and resumes the others. A run that fails does not stop the rest. Use `report` to
    compare the results.

    ```python
    bellmax.sweep(["dqn", "iqn"], ["CartPole-v1"], seeds=range(5), out="runs/study")
    ```

    Args:
      agents: the agents to train, such as `dqn,iqn` or `module:Name`. Each is a method.
      envs: the environments, such as `CartPole-v1,Acrobot-v1` or `module:Name`.
      out: the folder of the sweep.
      seeds: the seeds, such as `0-4` or `0,3,7`.
      grid: the values to try, by the setting's dotted name. Each method runs with every combination
        of the settings that it has and does not fix itself.
      variants: more methods, each with a name and settings. A variant that names no `agent` or
        `preset` is applied to each of `agents`.
      settings: flags of `bellmax train` for all runs, by dotted name.
      workers: how many runs train at a time. By default, as many as the cores and memory allow.
      cores: the CPU cores for each run.
      ray: the address of a Ray cluster to run on, or `auto`.
      dry_run: whether to only list the runs and trace each method's loss, without training.
      device: where the networks run: `cpu`, `gpu`, `gpu:1` or `tpu`. By default, JAX chooses.
      progress: whether to report progress on standard error.
      **named: more flags for all runs, such as `steps=50_000`.

    Returns:
      A dict for each run, with its `method`, `env`, `seed`, `path` and `status`. The status is
        `finished`, or `failed` with an `error`. In a dry run it may also be `new` or `unfinished`.

    Raises:
      UserError: for invalid settings, or if `out` holds a single run or is in use by another sweep.
      Interrupted: after a signal, once the runs in progress are saved.
    """
    study, bar = Path(out).expanduser(), Progress(shown=progress)
    dispatcher = Dispatcher(study, bar, workers=workers, cores=cores, ray=ray, device=device)
    if not str(out).strip() or RunFolder(study).read_config() or (study / studies.SEARCH).exists():
        raise UserError("A sweep needs a folder of its own. Use another --out.")
    jobs = plan.list_jobs(
        study,
        plan.list_methods(listed(agents), variants or {}),
        listed(envs),
        parse_seeds(seeds),
        {name: listed(values) for name, values in (grid or {}).items()},
        {**named, **(settings or {})},
    )
    planned = studies.with_earlier_runs(study, (job.run for job in jobs))
    if dry_run:
        _trace_each_method(jobs)
        return [_describe(job, job.state) for job in jobs]
    with studies.lock(study, "sweep"), contextlib.closing(bar):
        studies.write_sweep(study, planned)
        left = [job for job in jobs if job.state != "finished"]
        bar.say(f"{len(jobs)} run(s) in {study}, of which {len(left)} are left to train.")
        if left:
            _train(dispatcher, left, bar)
    return [_describe(job, "finished", dispatcher.errors.get(job.run)) for job in jobs]


def _trace_each_method(jobs: Iterable[Job]) -> None:
    """Raises UserError if a method's first update would fail. Each is tried on one environment."""
    for job in {job.run.method: job for job in jobs}.values():
        try:
            trace(job.config)
        except UserError as error:
            raise UserError(f"{job.run.method} on {job.run.env}: {error}") from error


def _train(dispatcher: Dispatcher, jobs: Sequence[Job], bar: Progress) -> None:
    """Trains the jobs, and prints a line about each when it ends."""
    configs = {(job.run.method, job.run.env): job.config for job in jobs}.values()
    with dispatcher.open(studies.MANIFEST, configs, max_runs=len(jobs), validates=True):
        for number, job in enumerate(dispatcher.run_all(jobs), start=1):
            if job.run in dispatcher.errors:
                outcome = f"FAILED. {dispatcher.errors[job.run]}"
            elif evaluation := (RunFolder(job.folder).read_summary() or {}).get("evaluation"):
                outcome = f"mean return {evaluation['mean_return']:.4g}"
            else:
                outcome = "finished"
            bar.say(f"[{number}/{len(jobs)}] {job.run.title}: {outcome}")


def _describe(job: Job, status: str, error: str | None = None) -> dict[str, Any]:
    run = {"method": job.run.method, "env": job.run.env, "seed": job.run.seed}
    outcome = {"status": "failed", "error": error} if error else {"status": status}
    return {**run, "path": str(job.folder), **outcome}
