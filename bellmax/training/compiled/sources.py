"""How the ring of transitions on the device becomes an agent's batches."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents import Learner, Update
from bellmax.agents.base import ReplayLearner
from bellmax.agents.rollout import RolloutLearner
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.replay import Prioritized, Uniform
from bellmax.replay import device as replay
from bellmax.structs import Rollout, Transition


class Stored(NamedTuple):
    """What an update may read: the ring, the rows ever added, and the actor's memory now."""

    ring: Transition
    rows: Array
    memory: Any


class Feed(abc.ABC):
    """Pure functions over a ring of `rows` rows, and over `notes`, the feed's own arrays."""

    rows: int
    size_flag: str  # What sets the size of the ring,
    batch_flag: str  # and of a batch.

    def init(self) -> Any:
        """The first notes."""
        return None

    def added(self, notes: Any, row: Array) -> Any:
        """The notes once the `row`-th row has been written."""
        return notes

    @abc.abstractmethod
    def batch(self, notes: Any, stored: Stored, key: Array, steps: Array) -> tuple[Any, Any]:
        """A batch, and the slots that it came from."""

    def learned(self, notes: Any, stored: Stored, slots: Any, result: Update) -> Any:
        """The notes after the update on that batch."""
        return notes


class UniformFeed(Feed):
    size_flag = "--agent.replay.capacity_steps"
    batch_flag = "--batch_size"

    def __init__(self, learner: ReplayLearner, config: Config) -> None:
        self._learner, self._num_envs, self._batch_size = (
            learner,
            config.num_envs,
            config.batch_size,
        )
        self.rows = -(-learner.sampling.capacity_steps // config.num_envs)

    def batch(self, notes: Any, stored: Stored, key: Array, steps: Array) -> tuple[Any, Any]:
        filled = (jnp.minimum(stored.rows, self.rows) * self._num_envs).astype(jnp.uint32)
        slots = (jax.random.bits(key, (self._batch_size,)) % filled).astype(jnp.int32)
        return self._windows(stored, slots), slots

    def _windows(self, stored: Stored, slots: Array) -> Any:
        return replay.windows(stored.ring, stored.rows, slots, **self._learner.window_options())


class PrioritizedFeed(UniformFeed):
    """Its notes are the sum tree and the largest priority so far."""

    def init(self) -> Any:
        return replay.empty_tree(self.rows * self._num_envs), jnp.float32(1)

    def added(self, notes: Any, row: Array) -> Any:
        tree, largest = notes
        slots = row % self.rows * self._num_envs + jnp.arange(self._num_envs)
        return replay.update_tree(tree, slots, largest), largest

    def batch(self, notes: Any, stored: Stored, key: Array, steps: Array) -> tuple[Any, Any]:
        size, beta = self._batch_size, self._learner.sampling.sample_options(steps)["beta"]
        shares = (jnp.arange(size) + jax.random.uniform(key, (size,))) / size
        slots, priorities = replay.find(notes[0], shares)
        weight = (priorities.min() / priorities) ** beta
        return self._windows(stored, slots)._replace(weight=weight), slots

    def learned(self, notes: Any, stored: Stored, slots: Any, result: Update) -> Any:
        sampling = self._learner.sampling
        assert isinstance(sampling, Prioritized) and result.errors is not None
        priorities = (abs(result.errors) + sampling.eps) ** sampling.alpha
        return replay.update_tree(notes[0], slots, priorities), jnp.maximum(
            notes[1], priorities.max()
        )


class RolloutFeed(Feed):
    """The ring is one segment long. The notes are its starting memory and its carry."""

    size_flag = batch_flag = "--agent.segment_steps or --num_envs"

    def __init__(self, learner: RolloutLearner, config: Config) -> None:
        self._learner, self._num_envs = learner, config.num_envs
        self.rows = learner.agent.segment_steps

    def init(self) -> Any:
        return self._learner.initial_memory(self._num_envs), self._learner.initial_carry(
            self._num_envs
        )

    def batch(self, notes: Any, stored: Stored, key: Array, steps: Array) -> tuple[Any, Any]:
        return Rollout(stored.ring, *notes), None

    def learned(self, notes: Any, stored: Stored, slots: Any, result: Update) -> Any:
        return stored.memory, result.carry


def feed_for(learner: Learner, config: Config) -> Feed:
    if isinstance(learner, RolloutLearner):
        return RolloutFeed(learner, config)
    assert isinstance(learner, ReplayLearner)
    feeds = {Uniform.replay_class: UniformFeed, Prioritized.replay_class: PrioritizedFeed}
    if learner.sampling.replay_class not in feeds:
        raise UserError("A replay class of your own cannot be compiled. Use --loop=host.")
    return feeds[learner.sampling.replay_class](learner, config)
