"""Which episodes of a data set a policy has not learned from."""

import contextlib
import math
from pathlib import Path

import numpy as np

from bellmax.datasets import Dataset, Episodes
from bellmax.datasets.marks import Marks
from bellmax.errors import UserError
from bellmax.runs.reading import Trained
from bellmax.training.starting import source_of

_RARELY = 0.02  # Steps that recur less often than this tell their episodes apart.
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
    seen, warning = _recognise(old, new, dataset.episodes)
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


def _recognise(old: Marks, new: Marks, episodes: Episodes) -> tuple[np.ndarray, str]:
    """The `new` episodes that are among the `old`, and a warning if that cannot be told."""
    steps, counts = np.unique(old.steps, return_counts=True)
    seen = np.zeros(len(episodes), bool)
    if _chance_of_a_repeat(counts) < _RARELY:
        # One step gives an episode away, though it has grown or been cut since.
        is_old = np.isin(new.steps, steps[counts == 1])
        seen = np.logical_or.reduceat(is_old, np.append(0, episodes.index["length"].cumsum()[:-1]))
        return seen | np.isin(new.episodes, old.episodes), ""

    # Equal episodes also come about by chance, and leaving those out would bias the rest.
    kinds, counts = np.unique(old.episodes, return_counts=True)
    place = kinds.searchsorted(new.episodes).clip(max=len(kinds) - 1)
    is_alike, chance = kinds[place] == new.episodes, _chance_of_a_repeat(counts)
    error = math.sqrt(chance * (1 - chance) * (1 / len(old.episodes) + 1 / len(new.episodes)))
    holds_all = (np.bincount(place[is_alike], minlength=len(kinds)) >= counts).all()
    if holds_all or is_alike.mean() > chance + 3 * error:
        order = new.episodes.argsort(kind="stable")
        ordered = new.episodes[order]
        seen[order] = np.arange(len(order)) - ordered.searchsorted(ordered) < counts[place[order]]
        return seen & is_alike, ""
    return seen, (chance > 0.5) * (
        "Its training episodes are too alike to be known again. If these logs overlap with them, "
        "the estimate flatters it: import only the newer rows."
    )


def _chance_of_a_repeat(counts: np.ndarray) -> float:
    """That a fresh draw equals an earlier one (Good, 1953)."""
    return float(1 - (counts == 1).sum() / counts.sum())
