"""Choosing an offline run's penalty and number of updates, by off-policy evaluation.

Trials learn from most of the training episodes, and their checkpoints are scored on the others. The
scores are noisy, so the trials are in order of preference, and one replaces an earlier choice only
if it is significantly better. Training is deterministic, so a run with the chosen settings ends
with the very weights that were scored.
"""

import contextlib
import dataclasses
import logging
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.errors import Interrupted
from bellmax.offline.evaluation.candidates import chooser
from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Question
from bellmax.policies.policy import Policy
from bellmax.presets.offline import FEWEST_VALIDATION_UNITS, VALIDATION_SHARE
from bellmax.runs import driver
from bellmax.runs.progress import Progress
from bellmax.runs.watching.callbacks import Callback
from bellmax.settings import flatten, override
from bellmax.storage import files
from bellmax.storage.folder import RunFolder

_ALPHA = "agent.regularizer.alpha"
_DECAY = "agent.optimizer.weight_decay"
_MAX_SCORED_STEPS = 100_000
_CHECKPOINTS = (0.05, 0.15, 0.35, 0.65, 1.0)  # Shares of the budget.
_ONE_STEP_ALPHAS = (15.0, 3.0)
_ALPHA_FACTORS = (1, 5, 0.2)
# In a table, a rare action's value cannot be learned from similar states, so caution comes first.
_TABLE_ALPHA_FACTORS = (5, 1, 0.2)
_HEAVY_DECAY = 20.0  # It leaves a network little more than each action's mean.
_ONE_STEP_PASSES = 60
_MOST_EXTRA_UPDATES = 15_000
_SCORES = "scores.npz.zst"


class Choice(NamedTuple):
    """The settings that won.

    Attributes:
      config: the run's configuration.
      given: what the user decided, with the names of what was `chosen` here.
      trial: a finished run with exactly these settings, if there is one.
      notices: the warnings from that run's training, which have not been shown.
    """

    config: Config
    given: Mapping[str, Any]
    trial: RunFolder | None
    notices: list[logging.LogRecord]


class _Score(NamedTuple):
    """A checkpoint's estimated value, and each validation unit's influence on the estimate, [U]."""

    value: float
    influence: np.ndarray
    trial: int
    updates: int


def choose(
    config: Config, given: Mapping[str, Any], folder: Path, progress: Progress
) -> Choice | None:
    """Runs the trials in `folder`, or resumes them. Returns None if nothing can be chosen."""
    assert config.data
    dataset = Dataset(config.data)
    config = dataclasses.replace(config, validation=config.validation or VALIDATION_SHARE)
    training, validation, _ = config.split(dataset)
    is_open = {name: not _is_given(name, given) for name in (_ALPHA, _DECAY, "updates")}
    if not is_open["updates"] and not (is_open[_ALPHA] and flatten(config).get(_ALPHA)):
        return None
    units = validation.num_independent_units
    if dataset.spec.has_images or units < FEWEST_VALIDATION_UNITS:
        cause = f"it needs {FEWEST_VALIDATION_UNITS} episodes or clusters, and would get {units}"
        cause = "it cannot score images" if dataset.spec.has_images else cause
        progress.say(f"There is no validation, since {cause}. The preset's values are used.")
        return None
    question = Question.of(dataset.episodes, config.agent.gamma, None)
    if is_open["updates"] and question.horizon == 1:
        # Without bootstrapping nothing diverges, and validation can stop a run that overfits.
        wanted = int(round(_ONE_STEP_PASSES * training.steps / config.batch_size, -3))
        updates = max(config.updates, min(wanted, _MOST_EXTRA_UPDATES))
        config = dataclasses.replace(config, updates=updates)
    config = dataclasses.replace(config, schedule_steps=config.run_steps)
    estimator = Estimator(validation.at_most(_MAX_SCORED_STEPS), question, config.seed, training)
    variants = _variants(flatten(config), is_open, estimator)
    names = sorted({name for variant in variants for name in variant})
    given = {**given, "chosen": [*names, "updates"] if is_open["updates"] else names}

    best_of_each, folders, notices = [], [], []
    for number, variant in enumerate(variants):
        trial = dataclasses.replace(override(config, variant), track=None)
        progress.say(f"Validation, trial {number + 1} of {len(variants)}: {_flags(variant)}")
        folders.append(RunFolder(folder / f"trial-{number + 1}"))
        scores, warnings = _run(trial, given, folders[-1], estimator, progress)
        notices.append(warnings)
        # Weight decay needs the whole budget to make a policy simple.
        may_stop_early = is_open["updates"] and _DECAY not in variant
        latest_first = sorted(scores, reverse=True)[: None if may_stop_early else 1]
        checkpoints = [_Score(scores[n][0], scores[n][1], number, n) for n in latest_first]
        best_of_each.append(_best(checkpoints, estimator))
    best = _best(best_of_each, estimator)
    changes = variants[best.trial] | {"updates": best.updates}
    progress.say(f"Validation on {len(validation):,} episodes chose {_flags(changes)}.")
    finished = folders[best.trial] if best.updates == config.updates else None
    return Choice(override(config, changes), given, finished, notices[best.trial])


def remove_trials(folder: Path) -> None:
    """Removes what `choose` has left in `folder`, and the folder if that is all."""
    for scores in list(folder.glob(f"trial-*/{_SCORES}")):
        shutil.rmtree(scores.parent, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _is_given(name: str, given: Mapping[str, Any]) -> bool:
    return any(
        name == own or (own.endswith(".") and name.startswith(own)) for own in given["names"]
    )


def _variants(
    settings: Mapping[str, Any], is_open: Mapping[str, bool], estimator: Estimator
) -> list[dict[str, Any]]:
    """Returns each trial's changes to the `settings`, the preferred one first."""
    variants: list[dict[str, Any]] = [{}]
    one_step = estimator.question.horizon == 1
    factors = _TABLE_ALPHA_FACTORS if estimator.logs.is_table else _ALPHA_FACTORS
    if (alpha := settings.get(_ALPHA)) and is_open[_ALPHA]:
        alphas = [*_ONE_STEP_ALPHAS, alpha] if one_step else [alpha * x for x in factors]
        variants = [{_ALPHA: float(f"{value:.3g}")} for value in alphas]
    if one_step and settings.get(_DECAY) == 0 and is_open[_DECAY]:
        # Where rewards are mostly noise, hardly any learned policy beats the best single action.
        variants.insert(0, variants[-1] | {_DECAY: _HEAVY_DECAY})
    return variants


def _run(
    config: Config,
    given: Mapping[str, Any],
    folder: RunFolder,
    estimator: Estimator,
    progress: Progress,
) -> tuple[dict[int, Any], list[logging.LogRecord]]:
    """Trains a trial. Returns each checkpoint's score by its updates, and the unshown warnings."""
    path, scores = folder.path / _SCORES, {}
    if path.exists():
        scores = {int(updates): one for updates, one in files.decode(path.read_bytes()).items()}

    def stage(updates: int) -> int:
        return sum(updates >= share * config.updates for share in _CHECKPOINTS)

    def score(record: Mapping[str, Any], policy: Policy) -> None:
        if stage(record["updates"]) not in {0, *map(stage, scores)}:
            choices = chooser(policy, estimator.episodes, "The data")(estimator.logs.rows)
            scores[record["updates"]] = estimator.rough_estimate(choices)
            files.replace(path, files.encode(scores))

    warnings: list[logging.LogRecord] = []
    log = logging.getLogger("bellmax")

    def hold_back(record: logging.LogRecord) -> bool:
        warnings.append(record)  # It matters only if the trial wins.
        return False

    log.addFilter(hold_back)
    try:
        driver.train(
            config, {config.seed: folder}, progress.bar_only(), given, callback=Callback(score)
        )
    except Interrupted as stop:
        raise Interrupted(
            "Stopped during validation, and saved. To continue, run the same again with "
            f"--out={folder.path.parents[1]}.",
            stop.signal_number,
        ) from None
    finally:
        log.removeFilter(hold_back)
    return scores, warnings


def _best(in_order_of_preference: Iterable[_Score], estimator: Estimator) -> _Score:
    """Returns the first score, unless a later one leads by enough standard errors."""
    # Over a long horizon on continuous states, the standard error leaves out the value model's own
    # error, so a lead must be beyond any doubt.
    z = 1.65 if estimator.question.horizon == 1 or estimator.logs.is_table else 4.0
    best, *others = in_order_of_preference
    for other in others:
        with np.errstate(invalid="ignore"):
            error = math.sqrt(np.square(other.influence - best.influence).sum())
        if other.value - best.value > z * error:
            best = other
    return best


def _flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{name}={value:g}" for name, value in changes.items()) or "the preset"
