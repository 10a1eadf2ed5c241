"""Hyperparameter search, with a test of the winner on fresh seeds."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bellmax.errors import RunError, UserError
from bellmax.hardware.device import without_preallocation
from bellmax.runs.progress import Progress
from bellmax.settings import dependencies, flatten
from bellmax.spaces import limits
from bellmax.storage import studies
from bellmax.studies.arguments import checked
from bellmax.studies.dispatch import Dispatcher
from bellmax.studies.tuning import confirmation, page
from bellmax.studies.tuning.problem import Problem
from bellmax.studies.tuning.search import Search, best_of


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
    seeds: str | Iterable[int] = "100-101",
    confirm_seeds: str | Iterable[int] = "1000-1004",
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
    """Searches for the hyperparameters with the best final return, and tests them on fresh seeds.

    Trial 0 is the starting point, and Optuna's TPE sampler proposes the others. A trial's score is
    its runs' last evaluation, averaged over `seeds`. The winner and the starting point then train
    on `confirm_seeds`. Calling this again with the same `out` continues the search, and `trials`
    may grow. It needs the `tune` extra.

    ```python
    result = bellmax.tune("dqn", "CartPole-v1", trials=30, out="runs/search")
    print(result["summary"], result["values"])
    ```

    Args:
      agent: the agent, as for `train`.
      env: the environment, as for `train`. An offline agent needs one too, to be scored in.
      out: the folder of the search.
      trials: how many trials to run, including the starting point.
      search: the search space, by dotted name: `"0.9..0.999"`, `"log:1e-5..1e-2"`, or a list of
        choices. By default it holds the agent's usual hyperparameters, except those that you fix.
      start: trial 0's values of the searched hyperparameters. By default they are the preset's.
      add_usual: whether to search the default space in addition to your own.
      seeds: the seeds that every trial trains on, such as `100-102`.
      confirm_seeds: the fresh seeds on which the winner is compared with the starting point.
      prune: whether to stop trials that fall behind the median of the finished ones.
      settings: flags of `bellmax train` for all trials, by dotted name.
      workers: how many runs train at a time. By default, as many as the cores and memory allow.
      cores: the CPU cores for each run.
      ray: the address of a Ray cluster to run on, or `auto`.
      dry_run: whether to only show the search space and the starting point, without training.
      device: where the networks run: `cpu`, `gpu`, `gpu:1` or `tpu`. By default, JAX chooses.
      progress: whether to report progress on standard error.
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
    if not str(out).strip():
        raise UserError("--out is empty. Name a folder.")
    study, bar = Path(out).expanduser(), Progress(shown=progress)
    dispatcher = Dispatcher(study, bar, workers=workers, cores=cores, ray=ray, device=device)
    trials = checked("trials", trials, int, at_least=1, at_most=limits.MOST_RUNS)
    chosen = {name: value for name, value in (("agent", agent), ("env", env)) if value is not None}
    given = {**chosen, **named, **(settings or {})}
    problem = Problem(study, given, search or {}, start or {}, seeds, confirm_seeds, add_usual)
    result = {"space": problem.read_record().problem["space"], "start": problem.start_point()}
    if dry_run:
        return result
    dependencies.require("optuna", extra="tune", needed_by="Tuning")
    # If all trials began at the same time, none could learn from the results of the others.
    parallel_trials = dispatcher.workers or max(4, trials // 4)
    max_runs = max(parallel_trials * len(problem.seeds), 2 * len(problem.confirm_seeds))
    with (
        studies.lock(study, "search"),
        contextlib.closing(bar),
        dispatcher.open(studies.SEARCH, [problem.start], max_runs=max_runs),
    ):
        ended = Search(problem, dispatcher, prune=prune).run(trials, parallel_trials)
        return result | _conclude(problem, ended, dispatcher)


def _conclude(
    problem: Problem, trials: list[studies.Trial], dispatcher: Dispatcher
) -> dict[str, Any]:
    """Tests the best trial on the fresh seeds, and writes its flagfile and the page."""
    if (winner := best_of(trials)) is None:
        raise RunError(
            f"No trial finished. Trial 0 failed with: {trials[0].error} Each run has a log in "
            f"{problem.study / studies.TRIALS}."
        )
    fresh = confirmation.confirm(problem, trials[0], winner, dispatcher)
    verdict = confirmation.compare(fresh["start"], fresh["winner"])
    best = flatten(problem.config(winner))
    del best["seed"]
    flagfile, index = problem.study / studies.FLAGFILE, problem.study / studies.PAGE
    studies.write_flagfile(flagfile, best, f"Trial {winner.number}. {verdict.text}")
    page.write(index, problem, trials, winner, fresh, verdict)
    return {
        "winner": winner.number,
        "values": winner.values,
        "verdict": verdict.word,
        "summary": verdict.text,
        "confirmation": {role: [run._asdict() for run in runs] for role, runs in fresh.items()},
        "trials": [dataclasses.asdict(trial) for trial in trials],
        "flagfile": str(flagfile),
        "page": str(index),
    }
