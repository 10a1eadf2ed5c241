"""Reads the results of a search's runs from their folders, and deletes their checkpoints."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from bellmax.storage import files
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Curve
from bellmax.studies.jobs import Job


class Outcome(NamedTuple):
    """The mean return of a run's last evaluation, or the reason why it has none."""

    seed: int
    path: str
    score: float | None
    error: str | None = None
    retry: bool = False  # Whether the run can go on. A run that diverged cannot.


def read_outcome(job: Job, error: str | None = None) -> Outcome:
    """Reads how a run ended. `error` is what the pool reported, if anything."""
    seed, path = job.run.seed, str(job.folder)
    summary = RunFolder(path).read_summary() or {}
    if summary.get("status") == "failed":
        return Outcome(seed, path, None, summary["error"])
    if summary.get("status") == "finished" and summary["evaluation"]:
        return Outcome(seed, path, summary["evaluation"]["mean_return"])
    return Outcome(seed, path, None, error or "The run ended without an evaluation.", retry=True)


def read_curve(job: Job) -> Curve:
    """Reads the evaluations that a run has logged so far, even while it writes the next."""
    try:
        *lines, _unfinished = RunFolder(job.folder).history.path.read_bytes().split(b"\n")
        records = [json.loads(line) for line in lines if b'"eval/return"' in line]
    except (OSError, ValueError):
        return []
    return [(record["steps"], record["eval/return"]) for record in records]


def delete_checkpoints(run: Path) -> None:
    """Deletes a run's replay buffer and weights. Its settings, metrics and curve stay."""
    folder = RunFolder(run)
    if not folder.checkpoints.folder.exists():
        return
    if summary := folder.read_summary():  # After a kill, only the checkpoint may hold it.
        files.replace_json(run / "summary.json", summary)
    shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)
