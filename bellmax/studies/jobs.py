"""Configures one run of a sweep or a search, and finds out how far it has got."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax import presets
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.runs import resume
from bellmax.runs.watching import stopping
from bellmax.settings import flatten
from bellmax.settings.tree import UnknownSettingError
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned


class Job(NamedTuple):
    """A planned run with its settings."""

    run: Planned
    folder: Path
    config: Config
    given: Mapping[str, Any]  # Records which of the settings the user chose.
    state: str  # "new", "unfinished" or "finished".
    edited: Sequence[str] = ()  # The plug-ins whose code has changed since the run began.


def configure(given: Mapping[str, Any], point: Mapping[str, Any]) -> tuple[Config, dict[str, str]]:
    """Configures a run at one point of a grid or a search space.

    Returns:
      The config, and the settings of `point` that its agent does not have, each with the reason.
    """
    try:
        config = presets.configure({**given, **point})
    except UnknownSettingError as error:
        if error.name not in point:
            raise
        config, skipped = configure(given, {n: v for n, v in point.items() if n != error.name})
        return config, skipped | {error.name: str(error)}
    for name, value in flatten(config).items():
        if name != "data" and isinstance(value, str) and ("__main__:" in value or "<" in value):
            raise UserError(
                f"Each run has its own process, which cannot import {value}. Put it at the top "
                "level of a file, and give it as module:Name."
            )
    return config, {}


def make_job(study: Path, run: Planned, config: Config, given: Mapping[str, Any]) -> Job:
    """Makes the job for `run`. Raises UserError if its folder holds a run with other settings."""
    config = dataclasses.replace(config, seed=run.seed)
    if config.start_from:  # The run records an absolute path, which any worker can find.
        source = Path(config.start_from).expanduser().resolve()
        config = dataclasses.replace(config, start_from=str(source))
    folder = RunFolder(study / run.folder)
    if not (saved := folder.read_config()):
        return Job(run, folder.path, config, given, "new")
    cure = "Rename the variant, or use another --out."
    config = resume.continue_with(config, saved, folder.path, given=given, cure=cure)
    is_finished = stopping.is_finished(config, folder.read_summary() or {})
    edited = resume.edited(saved.get("code", {}), resume.own_code(config))
    return Job(run, folder.path, config, given, "finished" if is_finished else "unfinished", edited)
