"""Reads the weights of a run folder or an exported policy."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from bellmax.errors import UserError
from bellmax.storage import exports
from bellmax.storage.folder import RunFolder

_log = logging.getLogger("bellmax")


def read(
    path: str | os.PathLike[str], checkpoint: str = "last"
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the header and the weights of the `last` checkpoint or the `best` evaluation."""
    if checkpoint not in ("last", "best"):
        raise UserError(f"--checkpoint must be last or best, not {checkpoint!r}.")
    folder = RunFolder(os.fspath(path))
    if exports.holds(folder.path):
        if checkpoint == "best":
            raise UserError(f"{folder.path} is an export, with one policy. Name its run instead.")
        return exports.read(folder.path)
    folder.require_run()
    part = "weights" if checkpoint == "last" else "best"
    saved = folder.require_with(part)
    if checkpoint == "last":
        return saved.header, saved.load(part)
    if not (best := saved.header["best"]):
        cause = "no evaluation has been saved yet"
        settings = saved.header["config"]["settings"]
        if saved.header["evaluation"]:
            cause = "the version of Bellmax that trained it kept none"
        elif not settings["env"] or not settings["eval_episodes"]:
            cause = "it is never evaluated, which takes --env and --eval_episodes"
        raise UserError(f"{folder.path} has no best checkpoint: {cause}. Use the last one.")
    own = {"steps": best["steps"], "updates": best["updates"], "evaluation": best}
    return saved.header | own, saved.load(part)


def check_for_use(path: str | os.PathLike[str], header: Mapping[str, Any], checkpoint: str) -> None:
    """Refuses a run's weights if they never trained, and names their step if it is not the last.

    Only a run that has finished without any update, as a smoke test does, gives untrained weights.
    """
    folder = RunFolder(os.fspath(path))
    if exports.holds(folder.path):
        return
    summary = folder.read_summary() or header
    status, steps = summary["status"], header["steps"]
    last_step = max(summary["steps"], folder.logged_steps(), steps)
    if not header["updates"] and not header["config"].get("start"):
        problem = f"The weights of {folder.path} are those of step {steps:,}, before any update"
        if status != "finished":
            raise UserError(f"{problem}. Run its train command again to train them.")
        if summary["updates"]:
            raise UserError(f"{problem}. Use --checkpoint=last.")
        _log.warning("%s. Raise --steps to train them.", problem)
    elif status == "failed" or (steps < last_step and (checkpoint, status) != ("best", "finished")):
        _log.warning(
            "Using the weights of step %s. %s reached step %s, and its status is %s.",
            f"{steps:,}",
            folder.path,
            f"{last_step:,}",
            status,
        )
