"""Computing what an agent stores beside each step, online and for a data set."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, states
from bellmax.agents.base import zero_where
from bellmax.config import Config
from bellmax.datasets import Episodes
from bellmax.envs.seeds import derive_seed
from bellmax.errors import UserError
from bellmax.hardware import device, keys
from bellmax.hardware.memory import require
from bellmax.spaces.steps import Transition


def advance(
    learner: Learner, previous: Any, step: tuple[Array, Array, Array], memory: Any, key: Array
) -> tuple[Any, Any]:
    """The extras of a step, given as (action, reward, done), and the next step's `previous`."""
    action, reward, done = step
    found = learner.step_extras(previous, action=action, reward=reward, memory=memory, key=key)
    expected, given = (jax.tree.map(jnp.shape, tree) for tree in (previous, found))
    if expected != given:
        raise UserError(
            f"step_extras must give the names and shapes of initial_extras, {expected}, "
            f"not {given}."
        )
    found = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), previous, found)
    return found, zero_where(done, found)


def _scan(learner: Learner, previous: Any, steps: Any, memories: Any, words: Array) -> Any:
    """`advance` through T steps. Without `memories`, each is blank."""

    def one(previous: Any, inputs: Any) -> tuple[Any, Any]:
        step, memory, word = inputs
        memory = learner.initial_actor_state(len(step[0])) if memory is None else memory
        found, previous = advance(learner, previous, step, memory, keys.key(word))
        return previous, found

    return jax.lax.scan(one, previous, (steps, memories, words))


class RunningExtras:
    """The extras of environments that step on the host.

    Steps wait until their extras are needed, so that one call of the device serves many.

    Args:
      learner: the agent's functions.
      config: the run's settings.
      rows: the most steps of each environment that wait.

    Attributes:
      latest: those of each episode's latest step, or None if the agent stores none.
    """

    def __init__(self, learner: Learner, config: Config, *, rows: int) -> None:
        self.latest = jax.tree.map(np.array, learner.initial_extras(config.num_envs))
        self._scan = device.jit(functools.partial(_scan, learner), numerics=config.numerics)
        self._key_offset, self._rows = derive_seed(config.seed, "extras"), rows
        self._waiting: list[tuple[Transition, Any, int]] = []

    def add(self, step: Transition, memory: Any, steps: int) -> bool:
        """Takes a step from `memory`, after which the run has `steps`. Gives whether it is full."""
        self._waiting.append((step, memory, steps))
        return len(self._waiting) == self._rows

    def drain(self) -> Iterator[tuple[Transition, Any, Any]]:
        """Each waiting step, with its memory and its extras."""
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        waiting = [(step, jax.tree.map(np.asarray, memory), n) for step, memory, n in waiting]
        padded = waiting + waiting[-1:] * (self._rows - len(waiting))  # So it compiles once.
        steps, memories, counts = zip(*padded, strict=True)
        outcomes = (
            np.array([step.action for step in steps], np.int32),
            np.array([step.reward for step in steps], np.float32),
            np.array([step.done for step in steps]),
        )
        words = (self._key_offset + np.array(counts)).astype(np.uint32)
        stacked = jax.tree.map(lambda *rows: np.array(rows), *memories)
        _, found = self._scan(self.latest, outcomes, stacked, words)
        found = {name: np.asarray(column) for name, column in found.items()}
        for row, (step, memory, _) in enumerate(waiting):
            extras = {name: column[row] for name, column in found.items()}
            yield step, memory, extras
        self.latest = zero_where(step.done, extras)

    def snapshot(self) -> list[np.ndarray]:
        return states.to_leaves(self.latest)

    def restore(self, saved: list[np.ndarray], restarted: np.ndarray) -> None:
        kept = states.from_leaves(self.latest, saved)
        self.latest = zero_where(restarted, jax.tree.map(np.array, kept))


def of_episodes(learner: Learner, episodes: Episodes, seed: int) -> dict[str, np.ndarray]:
    """The extras of every row of a data set. No actor has run there, so the memory is blank."""
    scan = jax.jit(functools.partial(_scan, learner))
    arrays, previous = episodes.arrays, learner.initial_extras(1)
    rows, first_word = len(arrays["action"]), derive_seed(seed, "extras")
    require({"--data's size, or the agent's extras": rows * states.count_bytes(previous)})
    columns = jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), previous)
    for place in episodes.locate_all():
        step = arrays["action"][place.row], arrays["reward"][place.row], place.left == 1
        words = (first_word + np.arange(len(place.row))).astype(np.uint32)
        previous, found = scan(previous, tuple(x[:, None] for x in step), None, words)
        first_word += len(words)
        for name, column in columns.items():
            column[place.row] = found[name][:, 0]
    return columns
