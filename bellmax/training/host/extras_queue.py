"""Adds an agent's extras to the host loop's steps before they are stored."""

import functools
from typing import Any

import jax
import numpy as np

from bellmax.agents import states
from bellmax.agents.base import zero_where
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import device
from bellmax.spaces.steps import Transition
from bellmax.training import extras
from bellmax.training.host.actor import Actor
from bellmax.training.host.sources.base import OnlineSource
from bellmax.training.host.turns import TurnTaking, join
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop

_QUEUED_STEPS = 64


class ExtrasQueue:
    """Queues steps until an update needs them, so that one compiled call serves many."""

    def __init__(
        self, loop: Loop, source: OnlineSource, updater: Updater, actor: Actor | TurnTaking
    ) -> None:
        config, scan = loop.config, functools.partial(extras.scan, loop.learner)
        self._source, self._updater, self._actor = source, updater, actor
        self._schedule, self._first_seed = loop.schedule, derive_seed(config.seed, "extras")
        self._scan = device.jit(scan, numerics=config.numerics)
        self._previous = jax.tree.map(np.array, loop.learner.initial_extras(config.num_envs))
        # Frames on the device must be stored step by step.
        self._size = 1 if source.frames else max(1, _QUEUED_STEPS // config.num_envs)
        self._queue: list[tuple[Transition, list[Any], int]] = []

    def add(self, step: Transition, actor_states: list[Any]) -> None:
        self._queue.append((step, actor_states, self._actor.steps))
        due_step = self._schedule.next_cycle(self._updater.updates)
        if len(self._queue) == self._size or self._actor.steps >= due_step:
            self.flush()

    def flush(self) -> None:
        """Computes the extras of the queued steps, and stores the steps."""
        if not self._queue:
            return
        queue = [(step, join(groups), count) for step, groups, count in self._queue]
        self._queue = []
        padded = queue + queue[-1:] * (self._size - len(queue))  # One shape compiles once.
        steps, actor_states, counts = zip(*padded, strict=True)
        outcomes = (
            np.array([step.action for step in steps], np.int32),
            np.array([step.reward for step in steps], np.float32),
            np.array([step.done for step in steps]),
        )
        seeds = (self._first_seed + np.array(counts)).astype(np.uint32)
        stacked = jax.tree.map(lambda *rows: np.array(rows), *actor_states)
        _, columns = self._scan(self._previous, outcomes, stacked, seeds)
        columns = {name: np.asarray(column) for name, column in columns.items()}
        for row, (step, actor_state, _) in enumerate(queue):
            step_extras = {name: column[row] for name, column in columns.items()}
            self._source.add(step, [actor_state], step_extras)
        self._previous = zero_where(step.done, step_extras)

    def snapshot(self) -> list[np.ndarray]:
        return states.to_leaves(self._previous)

    def restore(self, saved: list[np.ndarray], restarted: np.ndarray) -> None:
        previous = states.from_leaves(self._previous, saved)
        self._previous = zero_where(restarted, jax.tree.map(np.array, previous))
