"""The policies to evaluate: runs, the user's functions and models, and proposed actions."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import Bridge, Dataset, Episodes
from bellmax.datasets.episode_ids import UnknownOverlapError
from bellmax.errors import UserError
from bellmax.offline.evaluation import user_policies
from bellmax.offline.evaluation.estimation.logs import Choices
from bellmax.policies.logged import predict_at
from bellmax.policies.policy import Policy
from bellmax.runs.learned_from import LearnedFrom
from bellmax.runs.reading import Trained
from bellmax.settings import Ref
from bellmax.spaces.spec import Spec

PROPOSED = "proposed"


class Candidate(NamedTuple):
    """A policy that is to be evaluated on one data set.

    Attributes:
      choose: returns its actions in the given rows of the data set.
      unseen: flags the data set's episodes that it did not learn from.
      warnings: the reasons why its estimate may be wrong.
      error_factor: multiplies its standard error.
    """

    choose: Callable[[np.ndarray], Choices]
    unseen: np.ndarray
    warnings: Sequence[str] = ()
    error_factor: float = 1.0


class Saved(NamedTuple):
    """A trained policy, and its folder if it has one."""

    trained: Trained
    path: Path | None

    @property
    def record(self) -> dict[str, Any]:
        return self.trained.header["config"]


def by_name(given: Any) -> dict[str, Any]:
    """Names and opens the candidates. Each becomes a `Saved`, `PROPOSED`, a function or a model."""
    if not isinstance(given, Mapping | list | tuple):
        given = [PROPOSED if given is None else given]
    pairs = given.items() if isinstance(given, Mapping) else [(_name(one), one) for one in given]
    if not pairs:
        raise UserError("There is no candidate to evaluate. Name a run, a function or a model.")
    found: dict[str, Any] = {}
    for name, one in pairs:
        unique = str(name) if str(name) not in found else f"{name} ({len(found) + 1})"
        found[unique] = _open(one)
    return found


def _name(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return getattr(given, "__name__", type(given).__name__)


def _open(given: Any) -> Any:
    if isinstance(given, str) and not Path(given).expanduser().exists():
        if given == PROPOSED:
            return PROPOSED
        if ":" in given and "/" not in given:
            given = Ref(given).get()
    if isinstance(given, str | os.PathLike):
        if Path(given).suffix in (".pkl", ".pickle", ".joblib"):
            raise UserError(
                f"Bellmax never unpickles {given}. Load it in a module of your own, and name the "
                "model as module:name."
            )
        return Saved(Trained.open(given), Path(given).expanduser())
    if isinstance(given, Policy):
        return Saved(Trained.open(given), None)
    if not callable(given) and not hasattr(given, "predict"):
        raise UserError(
            f"A {type(given).__name__} cannot be evaluated. Give a run, a function of a row, or a "
            "model with `predict`."
        )
    return given


def of_run(saved: Saved, dataset: Dataset, *, are_new: bool = False) -> Candidate:
    """Makes a candidate of a run. `are_new` declares that it learned from no episode here."""
    trained, episodes = saved.trained, dataset.episodes
    policy = trained.policy(trained.config())
    choose = chooser(policy, episodes, str(dataset.path))
    record, count = saved.record, len(episodes)
    is_own = dataset.fingerprint == record.get("fingerprint")
    if are_new and is_own:
        raise UserError(f"The policy learned from {dataset.path}. Leave out --new_episodes.")
    if are_new:
        return Candidate(choose, np.ones(count, bool))
    if is_own:  # The data may have moved.
        record = record | {"settings": record["settings"] | {"data": str(dataset.path)}}
    try:
        seen = LearnedFrom.of(record, saved.path).find_in(dataset)
    except UnknownOverlapError as cause:
        raise UserError(
            f"Cannot tell which episodes of {dataset.path} the policy has learned from: {cause}. "
            "If it has seen none, add --new_episodes. Otherwise give both imports an id with "
            "--episode=COLUMN, or a --time."
        ) from None
    warning = f"It learned from {seen.sum():,} of these {count:,} episodes, which are left out."
    return Candidate(choose, ~seen, [warning] if seen.any() and not is_own else [])


def chooser(policy: Policy, episodes: Episodes, name: str) -> Callable[[np.ndarray], Choices]:
    """Returns a function from rows of these `episodes` to the policy's greedy actions there."""
    bridge = Bridge(episodes.spec, policy.learner.spec, name, logged=True)

    def choose(rows: np.ndarray) -> Choices:
        found = predict_at(policy, episodes, rows, bridge, ("indices", "memory"))
        return Choices(bridge.actions[found["indices"]], found["memory"])

    return choose


def of_own(given: Any, name: str, dataset: Dataset, seed: int) -> Candidate:
    """Makes a candidate of a user's function, model or proposed actions."""
    if given is PROPOSED and "proposed" not in dataset.episodes.arrays:
        raise UserError(f"Name a run to evaluate, or import {dataset.path} with --proposed=COLUMN.")

    def choose(rows: np.ndarray) -> Choices:
        if given is PROPOSED:
            return Choices(dataset.episodes.arrays["proposed"][rows])
        return Choices(user_policies.actions(given, name, dataset, rows, seed))

    warning = "If it was fitted to these episodes, its estimate is too high. Evaluate it on others."
    unseen = np.ones(len(dataset.episodes), bool)
    return Candidate(choose, unseen, [warning] if hasattr(given, "predict") else [])


def action_label(spec: Spec, index: int | np.integer) -> str:
    return str(spec.action(int(index))) if index >= 0 else "(not in the logs)"
