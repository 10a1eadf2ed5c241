"""Searching for better settings, and confirming them on fresh seeds."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bellmax.errors import RunError, UserError
from bellmax.hardware.device import without_preallocation
from bellmax.runs.progress import Progress
from bellmax.settings import flatten, override, setting
from bellmax.settings.values import parse_seeds, to_text
from bellmax.storage import files, studies
from bellmax.studies.dispatch import PoolOptions, dispatching, locked
from bellmax.studies.tuning import confirmation, page, sampling
from bellmax.studies.tuning.problem import Problem
from bellmax.studies.tuning.search import Search, best_of

SEEDS, CONFIRM_SEEDS = "100-101", "1000-1004"

_FEWEST_AT_ONCE = 4


class TuneOptions(PoolOptions):
    """How a search runs. Each field is also a flag of `bellmax tune`."""

    trials: int = setting(30, "Settings to try, the starting point included.", at_least=1)
    prune: bool = setting(True, "Stop trials that fall behind the median.")
    add_usual: bool = setting(False, "Search the usual settings beside those of --search.")
    dry_run: bool = setting(False, "Only show the space and the starting point.")


@without_preallocation()
def tune(
    agent: Any = None,
    env: Any = None,
    *,
    out: str | os.PathLike[str],
    trials: int = 30,
    search: Mapping[str, str | Iterable[Any]] | None = None,
    start: Mapping[str, Any] | None = None,
    add_usual: bool = False,
    seeds: str | Iterable[int] = SEEDS,
    confirm_seeds: str | Iterable[int] = CONFIRM_SEEDS,
    prune: bool = True,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cores: int = 1,
    ray: str | None = None,
    dry_run: bool = False,
    device: str | None = None,
    progress: bool = True,
    **named: Any,
) -> dict[str, Any]:
    """Searches for the settings with the highest final return, and tests them on fresh seeds.

    Trial 0 is the starting point, and Optuna's TPE proposes the others. A trial's score is the
    mean over `seeds` of each run's last evaluation. The winner and the starting point then train on
    `confirm_seeds`. Calling this again with the same `out` continues, and `trials` may grow. It
    needs the `tune` extra.

    ```python
    result = bellmax.tune("dqn", "CartPole-v1", trials=30, out="runs/search")
    print(result["summary"], result["values"])
    ```

    Args:
      agent: as for `train`.
      env: as for `train`. An agent that learns from `data` needs one too, to be scored in.
      out: the folder of the search.
      trials: how many settings to try, the starting point included.
      search: the space, by dotted name: `"0.9..0.999"`, `"log:1e-5..1e-2"`, or a list of choices.
        By default it follows from the agent's parts, less the settings that are given.
      start: values of searched settings for trial 0; by default the preset's.
      add_usual: whether the default space is searched beside `search`.
      seeds: the seeds of every trial, such as `range(100, 103)` or `"100-102"`.
      confirm_seeds: the seeds of the confirmation. None may be among `seeds`.
      prune: whether to stop trials that fall behind the median of the finished ones.
      settings: flags of `bellmax train` for all trials, by dotted name.
      workers: runs at a time; by default as many as the cores and the memory allow.
      cores: cores for each run.
      ray: the address of a Ray cluster to run on, or `auto`.
      dry_run: whether to only give the `space` and the `start`, without training.
      device: as for `train`.
      progress: whether to report on standard error.
      **named: more flags for all trials, such as `steps=50_000`.

    Returns:
      A dict with the `space` and the `start`; the `winner`'s number and its `values`; the
        `verdict`, which is `better`, `unclear` or `not better`, and a `summary` of it; the
        `confirmation`'s runs; all `trials`; and the paths of the `flagfile` and the `page`.

    Raises:
      UserError: for invalid settings, or if `out` holds something else or another search.
      RunError: if no trial finishes.
      Interrupted: after a signal, once the runs in progress are saved.
    """
    own = {"trials": trials, "prune": prune, "add_usual": add_usual, "dry_run": dry_run}
    options = override(TuneOptions(), own | {"workers": workers, "cores": cores, "ray": ray})
    if not str(out).strip():
        raise UserError("--out is empty. Name a folder.")
    study = Path(out).expanduser()
    chosen = {name: value for name, value in (("agent", agent), ("env", env)) if value is not None}
    problem = Problem(
        {**chosen, **named, **(settings or {})},
        search=search or {},
        start=start or {},
        seeds=parse_seeds(seeds),
        add_usual=options.add_usual,
    )
    fresh_seeds = _parse_fresh_seeds(confirm_seeds, problem.seeds)
    _open_record(study, problem)
    question = {"space": problem.describe()["space"], "start": problem.start_point()}
    if options.dry_run:
        return question
    sampling.require_optuna()
    with locked(study, "search"), contextlib.closing(Progress(shown=progress)) as bar:
        return question | _answer(study, problem, fresh_seeds, options, device, bar)


def _parse_fresh_seeds(seeds: str | Iterable[int], used: list[int]) -> list[int]:
    try:
        fresh = parse_seeds(seeds)
    except UserError as error:
        raise UserError(str(error).replace("--seeds", "--confirm_seeds")) from None
    if shared := sorted({*fresh} & {*used}):
        raise UserError(
            f"Seed {shared[0]} is in both --seeds and --confirm_seeds, so it would not be fresh. "
            "Change one of them."
        )
    return fresh


def _open_record(study: Path, problem: Problem) -> studies.SearchRecord:
    """The search so far, if it is this one."""
    if record := studies.read_search(study):
        problem.check_against(record.problem, study)
    return record or studies.SearchRecord(problem.describe(), [])


def _answer(
    study: Path,
    problem: Problem,
    fresh_seeds: list[int],
    options: TuneOptions,
    device: str | None,
    bar: Progress,
) -> dict[str, Any]:
    """Searches, confirms, and writes the flagfile and the page."""
    record = _open_record(study, problem)  # Again, now that nobody else can write it.
    studies.write_search(study, record)
    trials = record.trials
    ended = sum(trial.state != "running" and not trial.retry for trial in trials)
    bar.say(
        f"{max(options.trials, len(trials))} trial(s) in {study}, of which {ended} have ended. "
        f"Each trains on seed(s) {to_text(problem.seeds)}, within:"
    )
    for name, dimension in problem.space.items():
        bar.say(f"  --search.{name}={dimension}")
    # Trials that all began together could learn nothing from each other.
    at_once = options.workers or max(_FEWEST_AT_ONCE, options.trials // 4)
    runs = max(at_once * len(problem.seeds), 2 * len(fresh_seeds))
    marker = study / studies.SEARCH
    with dispatching(marker, options, [problem.start], runs=runs, device=device) as dispatcher:
        search = Search(study, problem, record, dispatcher, bar)
        search.run(options.trials, at_once=at_once, prune=options.prune)
        bar.close()
        if (winner := best_of(trials)) is None:
            raise RunError(
                f"No trial finished. Trial 0 failed with: {trials[0].error} Each run has a log in "
                f"{study / studies.TRIALS}."
            )
        finalists = [trials[0], winner]
        old, new = confirmation.confirm(study, problem, finalists, fresh_seeds, dispatcher, bar)
    verdict, fresh = confirmation.judge(old, new), {"start": old, "winner": new}
    flagfile, index = study / studies.FLAGFILE, study / studies.PAGE
    best = {
        name: value for name, value in flatten(problem.config(winner)).items() if name != "seed"
    }
    studies.write_flagfile(flagfile, best, f"Trial {winner.number}. {verdict.text}")
    text = page.render(problem, trials, winner, fresh, verdict)
    files.replace(index, text.encode(errors="backslashreplace"))
    return {
        "winner": winner.number,
        "values": winner.values,
        "verdict": verdict.word,
        "summary": verdict.text,
        "confirmation": {role: [one._asdict() for one in group] for role, group in fresh.items()},
        "trials": [dataclasses.asdict(trial) for trial in trials],
        "flagfile": str(flagfile),
        "page": str(index),
    }
