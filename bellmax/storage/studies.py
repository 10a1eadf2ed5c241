"""A sweep's list of the runs that should exist, and a search's record of its trials."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from bellmax.errors import UserError, describe
from bellmax.settings.values import to_text
from bellmax.storage import files
from bellmax.storage.flagfiles import flag_line

FORMAT_VERSION = 1
MANIFEST = "sweep.json"

SEARCH_FORMAT_VERSION = 1
# What the folder of a search holds.
SEARCH, TRIALS, CONFIRMATION = "tune.json", "trials", "confirmation"
FLAGFILE, PAGE = "best.flags", "index.html"

Curve: TypeAlias = list[tuple[int, float]]
"""A run's evaluations, each as its step count and its mean return."""


class Planned(NamedTuple):
    """One run. Its `folder` is relative to the study's."""

    method: str
    env: str
    seed: int
    folder: str

    @classmethod
    def of(cls, method: str, env: str, seed: int) -> "Planned":
        return cls(method, env, seed, f"{_file_name(method)}/{_file_name(env)}/seed-{seed}")

    @classmethod
    def of_trial(cls, stage: str, number: int, env: str, seed: int) -> "Planned":
        return cls(f"trial {number}", env, seed, f"{stage}/trial-{number}/seed-{seed}")

    @property
    def title(self) -> str:
        return f"{self.method} on {self.env}, seed {self.seed}"

    def log(self, study: Path) -> Path:
        """What the run has printed. Its last line says why it failed."""
        return study / f"{self.folder}.log"


@dataclasses.dataclass
class Trial:
    """One choice of settings in a search.

    Attributes:
      number: its place in the search. Trial 0 is the starting point.
      point: the value that was drawn for each searched setting.
      values: those of them that its parts have.
      state: running, finished, pruned or failed.
      score: once it has finished, the mean over the seeds of each run's last evaluation.
      curves: once it has ended, the evaluations of each seed.
      error: why it failed.
      retry: whether that was not for training's own sake, so that a rerun tries it again.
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
    """What a search was asked, and its trials so far."""

    problem: dict[str, Any]
    trials: list[Trial]


def _file_name(text: str) -> str:
    """Harmless on any system. A hash keeps apart the names that lose characters."""
    plain = re.sub(r"[/: ]", "-", text)
    safe = re.sub(r"[^A-Za-z0-9_+=,.-]", "_", plain).strip(".-=+")[:80]
    if safe == plain != MANIFEST:
        return safe
    return f"{safe or '_'}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def read(study: Path) -> list[Planned]:
    if not (path := study / MANIFEST).is_file():
        return []
    try:
        record = json.loads(path.read_bytes())
        files.check_version(record, study, FORMAT_VERSION)
        return [Planned(**run) for run in record["runs"]]
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({describe(error)}). Remove it and run the sweep again, which "
            "keeps the runs."
        ) from error


def merged(study: Path, runs: Iterable[Planned]) -> list[Planned]:
    """The runs that earlier sweeps into `study` planned, and then the new ones."""
    by_folder: dict[str, Planned] = {}
    for run in (*read(study), *runs):
        if (other := by_folder.setdefault(run.folder.casefold(), run)) != run:
            raise UserError(f"{run.title} and {other.title} would share a folder. Rename one.")
    return list(by_folder.values())


def write(study: Path, runs: Iterable[Planned]) -> None:
    record = {"format_version": FORMAT_VERSION, "runs": [run._asdict() for run in runs]}
    files.replace_json(study / MANIFEST, record)


def read_search(study: Path) -> SearchRecord | None:
    """None if a search can begin in this folder."""
    if not (path := study / SEARCH).is_file():
        for name in (TRIALS, CONFIRMATION, FLAGFILE, PAGE, MANIFEST, "config.json"):
            if (study / name).exists():
                raise UserError(f"{study} holds {name}, but no search. Use another --out.")
        return None
    try:
        record = json.loads(path.read_bytes())
        files.check_version(record, study, SEARCH_FORMAT_VERSION)
        problem = {name: record["problem"][name] for name in ("seeds", "space", "settings", "code")}
        trials = [Trial(**trial) for trial in record["trials"]]
        for trial in trials:
            trial.curves = [[(steps, score) for steps, score in curve] for curve in trial.curves]
        return SearchRecord(problem, trials)
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({describe(error)}). Restore it from a copy, or use another --out."
        ) from error


def write_search(study: Path, search: SearchRecord) -> None:
    trials = [dataclasses.asdict(trial) for trial in search.trials]
    record = {"format_version": SEARCH_FORMAT_VERSION, "problem": search.problem, "trials": trials}
    files.replace_json(study / SEARCH, record)


def write_flagfile(path: Path, settings: Mapping[str, Any], comment: str) -> None:
    lines = [f"# {' '.join(comment.split())}"]
    lines += [flag_line(name, to_text(value)) for name, value in settings.items()]
    files.replace(path, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
