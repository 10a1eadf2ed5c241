"""Running a sweep: many training runs in parallel, on this machine or on a Ray cluster."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import UserError
from bellmax.hardware.device import without_preallocation
from bellmax.runs.progress import Progress
from bellmax.settings import override, setting
from bellmax.settings.values import parse_seeds
from bellmax.storage import studies
from bellmax.storage.folder import RunFolder
from bellmax.studies import plan
from bellmax.studies.dispatch import Dispatcher, PoolOptions, dispatching, locked
from bellmax.studies.plan import listed


class SweepOptions(PoolOptions):
    """Where the runs happen. Each field is also a flag of `bellmax sweep`."""

    dry_run: bool = setting(False, "Only list the runs, and trace each method's loss.")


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
      dry_run: whether to only list the runs and trace each method's loss, without training.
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
    if not str(out).strip() or RunFolder(study).read_config() or (study / studies.SEARCH).exists():
        raise UserError("A sweep needs a folder of its own. Use another --out.")
    jobs = plan.jobs(
        study,
        agents=listed(agents),
        envs=listed(envs),
        seeds=parse_seeds(seeds),
        grid={name: listed(values) for name, values in (grid or {}).items()},
        variants=variants or {},
        common={**named, **(settings or {})},
    )
    planned, errors = studies.merged(study, (job.run for job in jobs)), {}
    if options.dry_run:
        plan.trace_methods(jobs)
    else:
        with locked(study, "sweep"), contextlib.closing(Progress(shown=progress)) as bar:
            studies.write(study, planned)
            left = [job for job in jobs if job.state != "finished"]
            bar.say(f"{len(jobs)} run(s) in {study}, of which {len(left)} are left to train.")
            if left:
                marker = study / studies.MANIFEST
                kinds = list({job.run[:2]: job.config for job in left}.values())
                with dispatching(
                    marker, options, kinds, runs=len(left), device=device, validates=True
                ) as queue:
                    errors = _drive(queue, left, study, bar)
    return [
        {"method": run.method, "env": run.env, "seed": run.seed, "path": str(study / run.folder)}
        | {"status": state if options.dry_run else "failed" if run in errors else "finished"}
        | ({"error": errors[run]} if run in errors else {})
        for run, _, _, state, _ in jobs
    ]


def _drive(
    dispatcher: Dispatcher, jobs: Sequence[plan.Job], study: Path, bar: Progress
) -> dict[studies.Planned, str]:
    """Runs the jobs until all have ended. Returns the error of each that failed."""
    sizes = {job.run: job.config.run_steps for job in jobs}
    total_steps = sum(sizes.values())
    errors, ended, ended_steps = {}, 0, 0
    for job in jobs:
        dispatcher.submit(job)
    while ended < len(jobs):
        for run, reason in dispatcher.poll().items():
            ended, ended_steps = ended + 1, ended_steps + sizes[run]
            if reason is not None:
                errors[run] = reason
            outcome = _score(study, run) if reason is None else f"FAILED. {reason}"
            bar.say(f"[{ended}/{len(jobs)}] {run.title}: {outcome}")
        bar.show({"steps": ended_steps + dispatcher.count_steps()}, "steps", total_steps, ())
    return errors


def _score(study: Path, run: studies.Planned) -> str:
    evaluation = (RunFolder(study / run.folder).read_summary() or {}).get("evaluation")
    return f"mean return {evaluation['mean_return']:.4g}" if evaluation else "finished"
