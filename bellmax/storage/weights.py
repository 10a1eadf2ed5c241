"""Reads the weights of a run folder or an exported policy."""

import os
from typing import Any

from bellmax.errors import UserError
from bellmax.storage import exports
from bellmax.storage.folder import RunFolder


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
    saved = folder.checkpoints.require(part)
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
    return saved.header | {"steps": best["steps"], "updates": best["updates"]}, saved.load(part)
