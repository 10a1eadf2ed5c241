"""Reads and writes the list of a sweep's runs, and the trials of a hyperparameter search."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from bellmax.errors import UserError
from bellmax.storage import files, flagfiles, locks, migrations

FORMAT_VERSION = 2
MANIFEST = "sweep.json"

SEARCH_FORMAT_VERSION = 2
# The files and folders of a search.
SEARCH, TRIALS, CONFIRMATION = "tune.json", "trials", "confirmation"
FLAGFILE, PAGE = "best.flags", "index.html"

Curve: TypeAlias = list[tuple[int, float]]
"""A run's evaluations, each as its step count and its mean return."""


class Planned(NamedTuple):
    """One run of a sweep or a search. Its `folder` is relative to the study's folder."""

    method: str
    env: str
    seed: int
    folder: str

    @classmethod
    def of(cls, method: str, env: str, seed: int) -> "Planned":
        return cls(method, env, seed, f"{_file_name(method)}/{_file_name(env)}/seed-{seed}")

    @classmethod
    def of_trial(cls, stage: str, number: int, seed: int) -> "Planned":
        return cls(f"trial {number}", "", seed, f"{stage}/trial-{number}/seed-{seed}")

    @property
    def title(self) -> str:
        return f"{self.method} on {self.env}, seed {self.seed}"

    def log(self, study: Path) -> Path:
        """Returns the file with the run's output. If the run failed, the last line says why."""
        return study / f"{self.folder}.log"


@dataclasses.dataclass
class Trial:
    """One choice of hyperparameters in a search.

    Attributes:
      number: the trial's index. Trial 0 is the starting point.
      point: the value that was drawn for each hyperparameter of the space.
      values: the values of `point` that apply to the parts that this trial chose.
      state: running, finished, pruned or failed.
      score: for a finished trial, its runs' last evaluations averaged over the seeds.
      curves: for a trial that has ended, the evaluations of each seed.
      error: why the trial failed.
      retry: whether a process was lost, so that the next launch tries the trial again.
    """

    number: int
    point: dict[str, Any]
    values: dict[str, Any]
    state: str = "running"
    score: float | None = None
    curves: list[Curve] = dataclasses.field(default_factory=list)
    error: str | None = None
    retry: bool = False


class SearchRecord(NamedTuple):
    """The definition of a search, and its trials so far."""

    problem: dict[str, Any]
    trials: list[Trial]


def lock(study: Path, kind: str) -> contextlib.AbstractContextManager:
    """Creates the folder of a sweep or a search, and keeps other processes out of it."""
    try:
        study.mkdir(parents=True, exist_ok=True)
        # A process that was killed a moment ago may still hold the lock.
        return locks.acquire(study / ".sweep.lock", wait_seconds=5)
    except locks.Held as held:
        message = f"Another {kind} is running in {study}. Wait for it, or stop it.{held}"
        raise UserError(message) from None
    except OSError as error:
        raise UserError(f"Cannot write to {study}: {error.strerror}. Use another --out.") from error


def read_sweep(study: Path) -> list[Planned]:
    """Returns the runs that were planned in this folder, if any."""
    if not (path := study / MANIFEST).is_file():
        return []
    cure = "Remove it and run the sweep again, which keeps the runs."
    with files.reading_json(path, FORMAT_VERSION, cure) as record:
        if record["format_version"] == 1:
            record = migrations.sweep_from_format_1(record)
        runs = [Planned(**run) for run in record["runs"]]
        for run in runs:
            if Path(run.folder).anchor or ".." in Path(run.folder).parts:
                raise ValueError(f"{run.folder} lies outside the sweep")
        return runs


def with_earlier_runs(study: Path, runs: Iterable[Planned]) -> list[Planned]:
    """Returns the runs that earlier sweeps planned in this folder, followed by the new ones."""
    by_folder: dict[str, Planned] = {}
    for run in (*read_sweep(study), *runs):
        if (other := by_folder.setdefault(run.folder.casefold(), run)) != run:
            raise UserError(f"{run.title} and {other.title} would share a folder. Rename one.")
    return list(by_folder.values())


def write_sweep(study: Path, runs: Iterable[Planned]) -> None:
    record = {"format_version": FORMAT_VERSION, "runs": [run._asdict() for run in runs]}
    files.replace_json(study / MANIFEST, record)


def read_search(study: Path) -> SearchRecord | None:
    """Returns the search in this folder, or None if a new search can begin in it."""
    if not (path := study / SEARCH).is_file():
        for name in (TRIALS, CONFIRMATION, FLAGFILE, PAGE, MANIFEST, "config.json"):
            if (study / name).exists():
                raise UserError(f"{study} holds {name}, but no search. Use another --out.")
        return None
    cure = "Restore it from a copy, or use another --out."
    with files.reading_json(path, SEARCH_FORMAT_VERSION, cure) as record:
        if record["format_version"] == 1:
            record = migrations.search_from_format_1(record)
        problem = {name: record["problem"][name] for name in ("seeds", "space", "settings", "code")}
        trials = [Trial(**trial) for trial in record["trials"]]
        for trial in trials:
            trial.curves = [[(steps, score) for steps, score in curve] for curve in trial.curves]
        return SearchRecord(problem, trials)


def write_search(study: Path, search: SearchRecord) -> None:
    trials = [dataclasses.asdict(trial) for trial in search.trials]
    record = {"format_version": SEARCH_FORMAT_VERSION, "problem": search.problem, "trials": trials}
    files.replace_json(study / SEARCH, record)


def write_flagfile(path: Path, settings: Mapping[str, Any], comment: str) -> None:
    flagfiles.write(path, settings, [comment])


def _file_name(text: str) -> str:
    """Makes a name that is safe on any file system. A hash is added if characters were lost."""
    plain = re.sub(r"[/: ]", "-", text)
    safe = re.sub(r"[^A-Za-z0-9_+=,.-]", "_", plain).strip(".-=+")[:80]
    if safe == plain != MANIFEST:
        return safe
    return f"{safe or '_'}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"
