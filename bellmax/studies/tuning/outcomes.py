"""What a search reads from its runs' folders, and what it removes from them."""

import json
import shutil
from pathlib import Path

from bellmax.storage import files
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Curve


def evaluations(run: Path) -> Curve:
    """Those that a run has logged so far. It may be writing the next."""
    try:
        *lines, _unfinished = RunFolder(run).history.path.read_bytes().split(b"\n")
        records = [json.loads(line) for line in lines if b'"eval/return"' in line]
    except (OSError, ValueError):
        return []
    return [(record["steps"], record["eval/return"]) for record in records]


def final_return(run: Path) -> float | None:
    """The mean return of a finished run's last evaluation."""
    summary = RunFolder(run).read_summary() or {}
    if summary.get("status") != "finished" or not summary["evaluation"]:
        return None
    return summary["evaluation"]["mean_return"]


def own_failure(run: Path) -> str | None:
    """Why training itself failed, as when it diverged. The loss of a process is not that."""
    summary = RunFolder(run).read_summary() or {}
    return summary["error"] if summary.get("status") == "failed" else None


def drop_checkpoints(run: Path) -> None:
    """Frees the disk of a run's replay and weights. Its settings, metrics and curve stay."""
    folder = RunFolder(run)
    if not folder.checkpoints.folder.exists():
        return
    if summary := folder.read_summary():  # After a kill, only the checkpoint may hold it.
        files.replace_json(run / "summary.json", summary)
    shutil.rmtree(folder.checkpoints.folder, ignore_errors=True)
