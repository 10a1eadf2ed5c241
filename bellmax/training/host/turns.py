"""Lets groups of environments take turns, so that some step while others choose actions."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bellmax.agents import RolloutLearner
from bellmax.envs.groups import join_steps
from bellmax.spaces.steps import Transition
from bellmax.training.host.actor import Actor
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop


class TurnTaking:
    """Drives an `Actor` for each group, and looks like a single `Actor` to the loop.

    Each group but the last chooses its next actions as soon as it has stepped, and so before the
    updates that follow. Only a rollout's first actions wait for the update, to stay on-policy.
    """

    def __init__(self, loop: Loop, updater: Updater, actors: Sequence[Actor]) -> None:
        self.steps = self.until_steps = 0
        self.last_states: list[Any] = []
        self._actors, self._updater, self._schedule = actors, updater, loop.schedule
        self._statistics, self._num_envs = loop.statistics, loop.config.num_envs
        self._episode_limit = loop.config.episodes or math.inf
        self._has_rollouts = isinstance(loop.learner, RolloutLearner)

    def choose_actions(self) -> None:
        for actor in self._actors:
            actor.choose_actions()
            _step_in_background(actor)

    def step_envs(self) -> Transition:
        self.steps += self._num_envs
        ends_rollout = (
            self._has_rollouts and self._schedule.next_cycle(self._updater.updates) <= self.steps
        )
        will_step_again = (
            self.steps < self.until_steps
            and self._statistics.episodes + self._num_envs < self._episode_limit
        )
        transitions = []
        for actor in self._actors:
            transitions.append(actor.step_envs())
            if actor is not self._actors[-1] and not ends_rollout:
                actor.choose_actions()
                if will_step_again:
                    _step_in_background(actor)
        self.last_states = [actor.last_states[0] for actor in self._actors]
        obs = np.concatenate([step.obs for step in transitions])
        return join_steps([step._replace(obs=None) for step in transitions], obs)

    def stop(self) -> None:
        """Makes the loop stop now, or after the next step if a group has already started it."""
        has_started = any(actor.is_stepping for actor in self._actors)
        self.until_steps = self.steps + self._num_envs if has_started else self.steps


def _step_in_background(actor: Actor) -> None:
    if actor.envs.steps_in_background and not actor.is_stepping:
        actor.envs.send(actor.wait_for_actions())
        actor.is_stepping = True


def join(groups: Sequence[Any]) -> Any:
    """Concatenates the groups' trees of arrays on the host."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *groups)
