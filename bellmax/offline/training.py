"""Training a run, after choosing on validation episodes what the user has left open."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from bellmax.agents.value.agent import ValueAgent
from bellmax.config import Config
from bellmax.errors import RunError
from bellmax.hardware import hosts
from bellmax.presets import PRESETS
from bellmax.runs import driver
from bellmax.runs.progress import Progress
from bellmax.runs.watching.callbacks import Callback
from bellmax.storage.folder import VALIDATION, RunFolder


def train(
    config: Config,
    folders: Mapping[int, RunFolder],
    progress: Progress,
    given: Mapping[str, Any],
    *,
    callback: Callback | None = None,
    dry_run: bool = False,
) -> None:
    """Calls `driver.train`, after validation for each new run that learns from a data set."""
    if dry_run or not _may_validate(config, given):
        return driver.train(config, folders, progress, given, callback=callback, dry_run=dry_run)
    failures: dict[int, RunError] = {}
    for seed, folder in folders.items():
        try:
            _train_one(dataclasses.replace(config, seed=seed), folder, progress, given, callback)
        except RunError as error:  # One seed's failure does not stop the others.
            if len(folders) == 1:
                raise
            failures[seed] = error
    if failures:
        lines = [f"Seed {seed}: {error}" for seed, error in failures.items()]
        raise RunError("\n".join(lines)) from next(iter(failures.values())).__cause__


def _train_one(
    config: Config,
    folder: RunFolder,
    progress: Progress,
    given: Mapping[str, Any],
    callback: Callback | None,
) -> None:
    from bellmax.offline import validation  # It imports scikit-learn.

    trials = folder.path / VALIDATION
    with folder.locked():
        is_new = not folder.read_config() and not folder.checkpoints.newest()
        if is_new:
            folder.refuse_foreign_files()
        if is_new and (choice := validation.choose(config, given, trials, progress)):
            config, given = choice.config, choice.given
            if choice.trial and not callback:  # A callback has to see its run train.
                folder.take_over(choice.trial)
                progress = Progress(shown=False)
                for notice in choice.notices:
                    logging.getLogger("bellmax").handle(notice)
    driver.train(config, {config.seed: folder}, progress, given, callback=callback)
    validation.remove_trials(trials)


def _may_validate(config: Config, given: Mapping[str, Any]) -> bool:
    """Returns whether to validate. Published presets and the user's stopping rules prevent it."""
    has_own_stop = config.max_seconds or config.patience or config.stop_at_return is not None
    is_published = given["preset"] and PRESETS[given["preset"]].published
    is_wanted = config.data and config.validation != 0 and isinstance(config.agent, ValueAgent)
    return bool(is_wanted and not has_own_stop and not is_published and hosts.size() == 1)
