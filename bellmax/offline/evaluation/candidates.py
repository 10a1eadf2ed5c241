"""What is evaluated: runs, the user's functions and models, and a column of proposed actions."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import Bridge, Dataset, Episodes
from bellmax.datasets.episode_ids import UnknownOverlapError
from bellmax.errors import UserError
from bellmax.offline.evaluation import rules
from bellmax.offline.evaluation.estimation.logs import Choices, Logs
from bellmax.policies.logged import greedy_at
from bellmax.policies.policy import Policy
from bellmax.runs.learned_from import LearnedFrom
from bellmax.runs.reading import Trained
from bellmax.settings import Ref

PROPOSED = "proposed"


class Candidate(NamedTuple):
    """A policy on one data set.

    Attributes:
      choose: gives its actions in the states of some episodes.
      unseen: a flag for each of the data set's episodes that it did not learn from.
      warnings: what may make its estimate wrong.
      error_factor: how much larger its sampling error is than the episodes alone show.
    """

    choose: Callable[[Logs], Choices]
    unseen: np.ndarray
    warnings: Sequence[str] = ()
    error_factor: float = 1.0


class Saved(NamedTuple):
    """A trained policy, and its folder if it has one."""

    trained: Trained
    path: Path | None


def by_name(given: Any) -> dict[str, Any]:
    """One candidate, a list or a dict of them, as `Saved`, `PROPOSED`, functions and models."""
    if isinstance(given, Mapping):
        pairs = [(str(name), one) for name, one in given.items()]
    else:
        listed = (
            given if isinstance(given, list | tuple) else [PROPOSED if given is None else given]
        )
        pairs = [(_name(one), one) for one in listed]
    if not pairs:
        raise UserError("There is no candidate to judge. Name a run, a function or a model.")
    found: dict[str, Any] = {}
    for name, one in pairs:
        unique = name if name not in found else f"{name} ({len(found) + 1})"
        found[unique] = _opened(one)
    return found


def _name(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    return getattr(given, "__name__", type(given).__name__)


def _opened(given: Any) -> Any:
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
            f"A {type(given).__name__} cannot be judged. Give a run, a function of a row, or a "
            "model with `predict`."
        )
    return given


def of_run(saved: Saved, dataset: Dataset, *, are_new: bool = False) -> Candidate:
    """If the episodes `are_new`, the user vouches that the run has learned from none of them."""
    trained, episodes = saved.trained, dataset.episodes
    policy = trained.policy(trained.config())
    choose = chooser(policy, episodes, str(dataset.path))
    record, count = trained.header["config"], len(episodes)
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


def chooser(policy: Policy, episodes: Episodes, name: str) -> Callable[[Logs], Choices]:
    """Gives the policy's greedy actions in the states of some of `episodes`."""
    bridge = Bridge(episodes.spec, policy.learner.spec, name, logged=True)

    def choose(logs: Logs) -> Choices:
        found = greedy_at(policy, episodes, logs.rows, bridge)
        return Choices(bridge.actions[found.number], found.memory)

    return choose


def of_proposals(dataset: Dataset) -> Candidate:
    """A row without a proposal counts as an action that the logs never took."""
    proposed = dataset.episodes.arrays.get("proposed")
    if proposed is None:
        raise UserError(f"Name a run to judge, or import {dataset.path} with --proposed=COLUMN.")
    return _fixed(lambda logs: proposed[logs.rows], dataset)


def of_rule(rule: Any, name: str, dataset: Dataset, seed: int) -> Candidate:
    """A function or a model of the user's own."""
    candidate = _fixed(lambda logs: rules.actions(rule, name, dataset, logs.rows, seed), dataset)
    if not hasattr(rule, "predict"):
        return candidate
    warning = "If it was fitted to these episodes, its estimate flatters it. Judge it on others."
    return candidate._replace(warnings=[warning])


def _fixed(actions: Callable[[Logs], np.ndarray], dataset: Dataset) -> Candidate:
    def choose(logs: Logs) -> Choices:
        return Choices(actions(logs))

    return Candidate(choose, np.ones(len(dataset.episodes), bool))
