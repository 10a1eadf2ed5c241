"""Computing what an agent stores beside each step, online and for a data set."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.agents import Learner, states
from bellmax.agents.base import zero_where
from bellmax.config import Config
from bellmax.datasets import Episodes
from bellmax.envs.base import derive_seed
from bellmax.errors import UserError
from bellmax.hardware import device
from bellmax.hardware.memory import require
from bellmax.structs import Transition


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


class RunningExtras:
    """The extras of environments that step on the host.

    Attributes:
      latest: those of each episode's latest step, or None if the agent stores none.
    """

    def __init__(self, learner: Learner, config: Config) -> None:
        def advance_by(previous: Any, outcome: Any, memory: Any, word: Array) -> Any:
            return advance(learner, previous, outcome, memory, keys.key(word))

        self.latest = jax.tree.map(np.array, learner.initial_extras(config.num_envs))
        self._advance = device.jit(advance_by, numerics=config.numerics)
        self._key_offset = derive_seed(config.seed, "extras")

    def advance(self, step: Transition, memory: Any, steps: int) -> Any:
        """What the agent stores beside `step`, which it took from `memory`."""
        if self.latest is None:
            return None
        outcome = np.asarray(step.action, np.int32), step.reward, step.done
        word = np.array(self._key_offset + steps, np.uint32)
        found, self.latest = jax.device_get(self._advance(self.latest, outcome, memory, word))
        return found

    def snapshot(self) -> list[np.ndarray]:
        return states.to_leaves(self.latest)

    def restore(self, saved: list[np.ndarray], restarted: np.ndarray) -> None:
        kept = states.from_leaves(self.latest, saved)
        self.latest = zero_where(restarted, jax.tree.map(np.array, kept))


def of_episodes(learner: Learner, episodes: Episodes, seed: int) -> dict[str, np.ndarray]:
    """The extras of every row of a data set. No actor has run there, so the memory is blank."""

    def one(previous: Any, inputs: tuple[Any, Array]) -> tuple[Any, Any]:
        step, word = inputs
        found, previous = advance(
            learner, previous, step, learner.initial_memory(1), keys.key(word)
        )
        return previous, found

    scan = jax.jit(lambda previous, inputs: jax.lax.scan(one, previous, inputs))
    arrays, previous = episodes.arrays, learner.initial_extras(1)
    rows, first_word = len(arrays["action"]), derive_seed(seed, "extras")
    require({"--data's size, or the agent's extras": rows * states.count_bytes(previous)})
    columns = jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), previous)
    for place in episodes.places():
        step = arrays["action"][place.row], arrays["reward"][place.row], place.left == 1
        words = (first_word + np.arange(len(place.row))).astype(np.uint32)
        previous, found = scan(previous, (tuple(x[:, None] for x in step), words))
        first_word += len(words)
        for name, column in columns.items():
            column[place.row] = found[name][:, 0]
    return columns
