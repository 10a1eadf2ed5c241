"""Cross-fitting a run: each episode is evaluated with a copy that has not learned from it."""

import dataclasses
from typing import Any

import numpy as np

from bellmax.config import Config, names_with_role
from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.offline.evaluation import candidates
from bellmax.offline.evaluation.candidates import Candidate, Saved
from bellmax.offline.evaluation.estimation.logs import Choices
from bellmax.runs import driver
from bellmax.runs.progress import Progress
from bellmax.runs.reading import Trained
from bellmax.storage.folder import FOLDS, RunFolder

# Each fold's noise also affects the other folds' policies, which the standard error leaves out.
_ERROR_FACTOR = 1.2


def cross_fitted(saved: Saved, dataset: Dataset, count: int, progress: Progress) -> Candidate:
    """Trains the copies inside the run's folder, where a later call finds them."""
    record, name = saved.record, saved.path or "The policy"
    if not saved.path or not RunFolder(saved.path).checkpoints.folder.is_dir():
        raise UserError(f"--folds trains copies of a run, and {name} is not one. Name its run.")
    if dataset.fingerprint != record.get("fingerprint"):
        raise UserError(f"{name} did not learn from {dataset.path}. Leave out --folds or --data.")
    if record["settings"].get("holdout_by") == "time":
        raise UserError(
            f"{name} holds out the latest episodes, and folds would mix them in. Leave out --folds."
        )
    candidates.of_run(saved, dataset)  # Raises before training if it cannot be evaluated.
    own, updates = Config.from_flat(record["settings"]), saved.trained.header["steps"]
    changes: dict[str, Any] = dict.fromkeys([*names_with_role("stopping"), "track"])
    changes |= {"eval_episodes": 0, "data": str(dataset.path)}
    copies, fold_of = [], np.zeros(len(dataset.episodes), int)
    for fold in range(count):
        copy = saved
        if (own.holdout, own.fold) != (1 / count, fold):
            config = dataclasses.replace(
                own, **changes, holdout=1 / count, fold=fold, updates=max(updates, 1)
            )
            path = saved.path / FOLDS / f"{fold + 1}-of-{count}"
            progress.say(f"{name}: fold {fold + 1} of {count}")
            driver.train(config, {own.seed: RunFolder(path)}, Progress(shown=False), {})
            copy = Saved(Trained.open(path), path)
        copies.append(candidates.of_run(copy, dataset))
        fold_of[dataset.held_out(1 / count, fold)] = fold
    unseen = np.array([copy.unseen for copy in copies])[fold_of, np.arange(len(fold_of))]
    order = dataset.episodes.index["start"].argsort()
    starts = dataset.episodes.index["start"][order]

    def choose(rows: np.ndarray) -> Choices:
        folds = fold_of[order[starts.searchsorted(rows, "right") - 1]]
        found = Choices(np.zeros(len(folds), int))
        for fold in np.unique(folds):
            part = copies[fold].choose(rows[folds == fold])
            found.action[folds == fold] = part.action
        if part.memory is None:
            return found
        # The copies' RNN states are not comparable, so the first copy's serve for all episodes.
        return found._replace(memory=copies[0].choose(rows).memory)

    return Candidate(choose, unseen, copies[0].warnings, _ERROR_FACTOR)
