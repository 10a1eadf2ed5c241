"""What is judged: a run's policy, or the actions that a data set proposes."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from bellmax.agents import Agent
from bellmax.datasets import Bridge, Dataset, Episodes
from bellmax.errors import UserError
from bellmax.runs.reading import Trained

# From rows of a data set to its index of the action in each, or -1, and that action's score.
Choose: TypeAlias = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Candidate(NamedTuple):
    """A policy on one data set.

    Attributes:
      choose: its greedy actions.
      unseen: the episodes that it did not learn from.
      gamma: its own discount.
    """

    choose: Choose
    unseen: Episodes
    gamma: float


def of_run(trained: Trained, dataset: Dataset) -> Candidate:
    policy = trained.policy(config := trained.config())
    if policy.learner.initial_memory(1) is not None:
        raise UserError(
            "A recurrent policy, or one with static_cvar, cannot be judged from logs. "
            "Use `bellmax eval`."
        )
    bridge = Bridge(dataset.spec, trained.spec, str(dataset.path), logged=True)
    episodes = unseen = dataset.episodes
    if dataset.fingerprint == trained.header["config"].get("fingerprint"):
        _, unseen = dataset.split(config.holdout)

    def choose(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        obs, mask = bridge.obs(episodes.obs(rows)), bridge.mask(episodes.mask(rows))
        greedy = policy.predict_packed(obs, mask=mask)
        return bridge.actions[greedy.indices], greedy.scores[np.arange(len(rows)), greedy.indices]

    return Candidate(choose, unseen, config.agent.gamma)


def of_proposals(dataset: Dataset) -> Candidate:
    """A row without a proposal counts as an action that the logs never took."""
    episodes = dataset.episodes
    if "proposed" not in episodes.arrays:
        raise UserError(f"Name a run to judge, or import {dataset.path} with --proposed=COLUMN.")
    return Candidate(
        lambda rows: (episodes.arrays["proposed"][rows], np.zeros(len(rows))), episodes, Agent.gamma
    )
