"""Which episodes of a data set a policy has not learned from."""

import contextlib
import math
from pathlib import Path

import numpy as np

from bellmax.datasets import Dataset
from bellmax.datasets.marks import Marks
from bellmax.errors import UserError
from bellmax.runs.reading import Trained
from bellmax.training.starting import source_of

_RARELY = 0.02  # Steps that recur less often than this tell their episodes apart.
_EARLY_STEPS = 4
_NEARLY_ALL = 0.95
_MOST_ANCESTORS = 20


def unseen_by(
    trained: Trained, path: Path | None, dataset: Dataset
) -> tuple[np.ndarray, list[str]]:
    """A flag for each episode that neither it nor a run that it started from saw; and warnings."""
    unseen, warnings = np.ones(len(dataset.episodes), bool), []
    for _ in range(_MOST_ANCESTORS):
        own, warning = _unseen_by_one(trained, path, dataset)
        unseen &= own
        warnings += [warning] if warning else []
        settings = trained.header["config"]["settings"]
        if not (source := settings.get("start_from")):
            break
        try:
            path = Path(source_of(source, settings["seed"])).expanduser()
            trained = Trained.open(path)
        except UserError:
            warnings.append(
                f"It started from {source}, which is gone, and may have seen these logs."
            )
            break
    return unseen, warnings


def _unseen_by_one(trained: Trained, path: Path | None, dataset: Dataset) -> tuple[np.ndarray, str]:
    record, count = trained.header["config"], len(dataset.episodes)
    settings = record["settings"]
    if dataset.fingerprint == record.get("fingerprint") and not settings.get("demos"):
        return dataset.held_out(settings["holdout"], settings.get("fold", 0)), ""
    if not settings.get("data") and not settings.get("demos"):
        return np.ones(count, bool), ""
    old, new = (path and Marks.read(path)) or _from_the_data(trained), None
    with contextlib.suppress(UserError):  # A run that it started from may take other observations.
        new = old and Marks.of(dataset.episodes, trained.spec)
    if not old or not new:
        return np.ones(count, bool), (
            "Its training data is gone, or too large to compare. Any of these episodes that it "
            "learned from would flatter it."
        )
    seen, warning = _recognise(old, new)
    if seen.any():
        warning = f"It learned from {seen.sum():,} of these {count:,} episodes, which are left out."
    return ~seen, warning


def _from_the_data(trained: Trained) -> Marks | None:
    """For an exported policy, or a run that has kept none."""
    record = trained.header["config"]
    settings = record["settings"]
    with contextlib.suppress(UserError):
        prints = {"data": record.get("fingerprint")}
        prints["demos"] = record.get("demos", {}).get("fingerprint")
        if all(Dataset(settings[name]).fingerprint == x for name, x in prints.items() if x):
            return Marks.of_run(settings, trained.spec)
    return None


def _recognise(old: Marks, new: Marks) -> tuple[np.ndarray, str]:
    """The `new` episodes that are among the `old`, and a warning if that cannot be told."""
    seen, is_found = _by_rare_steps(old, new)
    matched = _by_histories(old, new, ~is_found, ~seen)
    # Equal episodes also come about by chance, and leaving those out would bias the rest.
    chance = _chance_of_a_repeat(np.unique(old.episodes, return_counts=True)[1])
    error = math.sqrt(chance * (1 - chance) * (1 / len(old.lengths) + 1 / len(new.lengths)))
    is_alike = np.isin(new.episodes, old.episodes).mean() > chance + 3 * error
    if seen.any() or is_alike or matched.sum() >= _NEARLY_ALL * len(old.lengths):
        return seen | matched, ""
    return seen, (chance > 0.5) * (
        "Its training episodes are too alike to be known again. If these logs overlap with them, "
        "the estimate flatters it: import only the newer rows."
    )


def _by_rare_steps(old: Marks, new: Marks) -> tuple[np.ndarray, np.ndarray]:
    """The new and the old episodes that share a step, which hardly happens by chance.

    It gives an episode away though that has grown or been cut. Episodes often begin alike, so each
    of the first steps is examined on its own.
    """
    _, kind, counts = np.unique(old.steps, return_inverse=True, return_counts=True)
    is_single = counts[kind] == 1
    time = (np.arange(len(kind)) - old.starts.repeat(old.lengths)).clip(max=_EARLY_STEPS)
    repeats = np.bincount(time, ~is_single) / np.bincount(time)
    is_telling = repeats < _RARELY
    is_rare = is_single & is_telling[time]
    seen = np.logical_or.reduceat(np.isin(new.steps, old.steps[is_rare]), new.starts)
    is_found = np.logical_or.reduceat(is_rare & np.isin(old.steps, new.steps), old.starts)
    by_chance = len(new.steps) * (repeats * is_telling)[time].mean()
    is_overlap = seen.sum() > by_chance + 3 * math.sqrt(by_chance)
    return seen & is_overlap, is_found & is_overlap


def _by_histories(old: Marks, new: Marks, sought: np.ndarray, free: np.ndarray) -> np.ndarray:
    """For each `sought` old episode, one `free` new one that equals it or has grown from it."""
    matched, episodes, starts = np.zeros(len(free), bool), old.episodes, new.starts
    for length in np.unique(old.lengths[sought])[::-1]:
        kinds, counts = np.unique(episodes[sought & (old.lengths == length)], return_counts=True)
        others = np.flatnonzero(free & ~matched & (new.lengths >= length))
        histories = new.histories[starts[others] + length - 1]
        order = np.lexsort((new.lengths[others] > length, histories))
        others, histories = others[order], histories[order]
        place = kinds.searchsorted(histories).clip(max=len(kinds) - 1)
        turn = np.arange(len(others)) - histories.searchsorted(histories)
        matched[others] = (kinds[place] == histories) & (turn < counts[place])
    return matched


def _chance_of_a_repeat(counts: np.ndarray) -> float:
    """That a fresh draw equals an earlier one (Good, 1953)."""
    return float(1 - (counts == 1).sum() / counts.sum())
