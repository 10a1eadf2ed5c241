"""The sources of batches on the device: a replay buffer and a rollout, each a ring buffer."""

import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents import Learner, ReplayLearner, RolloutLearner
from bellmax.config import Config
from bellmax.replay import device as replay
from bellmax.replay import device_tree
from bellmax.replay.priorities import (
    FIRST_PRIORITY,
    Priorities,
    importance_weights,
    largest_so_far,
)
from bellmax.replay.sampling import priorities_of
from bellmax.replay.windows import Window
from bellmax.spaces.steps import Batch, Rollout
from bellmax.training.demonstrations import own_batch_size
from bellmax.training.learning import Feedback, Source, require_built_in_replay


class Stored(NamedTuple):
    """The ring buffer, the number of rows ever added to it, and the current actor state."""

    ring: replay.Ring
    rows: Array
    memory: Any


class DeviceSource(Source):
    """A source inside a compiled loop, which carries its arrays from one iteration to the next.

    Attributes:
      rows: the length of the ring buffer.
      size_flag: the flag that sets it.
      state: the source's own arrays, which `learned` replaces.
    """

    rows: int
    size_flag: str
    stored: Stored
    state: Any

    def initial_state(self) -> Any:
        return None

    def added(self, state: Any, row: Array) -> Any:
        """Returns the state after row number `row` has been written to the ring buffer."""
        return state

    def holding(self, stored: Stored, state: Any) -> Self:
        """Returns a copy that works on these arrays, for one update."""
        source = copy.copy(self)
        source.stored, source.state = stored, state
        return source


class UniformSource(DeviceSource):
    size_flag = "--agent.replay.capacity_steps"

    def __init__(self, learner: ReplayLearner, config: Config) -> None:
        self._sampling, self._window = learner.sampling, Window(**learner.window_options())
        self._num_envs, self._batch_size = config.num_envs, own_batch_size(config)
        self.rows = -(-learner.sampling.capacity_steps // config.num_envs)

    def draw(self, random: Array, steps: Array, count: int | None) -> tuple[Batch, Array]:
        slots = self._any_slots(random)
        return self._windows(slots), slots

    def learned(self, feedback: Feedback) -> None:
        """Does nothing, since every step stays equally likely."""

    def _filled(self) -> Array:
        return (jnp.minimum(self.stored.rows, self.rows) * self._num_envs).astype(jnp.uint32)

    def _any_slots(self, key: Array) -> Array:
        return (jax.random.bits(key, (self._batch_size,)) % self._filled()).astype(jnp.int32)

    def _windows(self, slots: Array) -> Batch:
        return self._window.gather(replay.DeviceSteps(self.stored.ring, self.stored.rows), slots)


class PrioritizedSource(UniformSource):
    """Its state is the sum tree and the largest priority so far."""

    def __init__(self, learner: ReplayLearner, config: Config, priorities: Priorities) -> None:
        super().__init__(learner, config)
        self._priorities = priorities

    def initial_state(self) -> Any:
        return device_tree.empty_tree(self.rows * self._num_envs), jnp.float32(FIRST_PRIORITY)

    def added(self, state: Any, row: Array) -> Any:
        tree, largest = state
        slots = row % self.rows * self._num_envs + jnp.arange(self._num_envs)
        return device_tree.update_sorted(tree, slots, largest), largest

    def draw(self, random: Array, steps: Array, count: int | None) -> tuple[Batch, Array]:
        size, (tree, _) = self._batch_size, self.state
        shares = (jnp.arange(size) + jax.random.uniform(random, (size,))) / size
        slots, priorities = device_tree.find(tree, shares)
        if share := self._priorities.uniform_share:
            coin_key, slot_key = jax.random.split(jax.random.fold_in(random, 1))
            is_uniform = jax.random.bernoulli(coin_key, share, (size,))
            slots = jnp.where(is_uniform, self._any_slots(slot_key), slots)
            mean = tree[-1].sum() / self._filled()
            priorities = self._priorities.with_uniform(tree[0].ravel()[slots], mean)
        weight = importance_weights(priorities, self._sampling.sample_options(steps)["beta"])
        return self._windows(slots)._replace(weight=weight), slots

    def learned(self, feedback: Feedback) -> None:
        if feedback.errors is None:
            return
        tree, largest = self.state
        priorities = self._priorities.of(feedback.errors)
        tree = device_tree.update_tree(tree, feedback.slots, priorities)
        self.state = tree, largest_so_far(priorities, largest)


class RolloutSource(DeviceSource):
    """The ring buffer holds one rollout. The state is its first actor state and its carry."""

    size_flag = batch_flag = "--agent.segment_steps or --num_envs"

    def __init__(self, learner: RolloutLearner, config: Config) -> None:
        self._learner, self._num_envs = learner, config.num_envs
        self.rows = learner.agent.segment_steps

    def initial_state(self) -> Any:
        memory = self._learner.initial_actor_state(self._num_envs)
        return memory, self._learner.initial_carry(self._num_envs)

    def draw(self, random: Array, steps: Array, count: int | None) -> tuple[Rollout, None]:
        ring, (memory, carry) = self.stored.ring, self.state
        return Rollout(ring.steps, memory, carry, extras=ring.extras), None

    def learned(self, feedback: Feedback) -> None:
        self.state = self.stored.memory, feedback.carry


def source_for(learner: Learner, config: Config) -> DeviceSource:
    if isinstance(learner, RolloutLearner):
        return RolloutSource(learner, config)
    assert isinstance(learner, ReplayLearner)
    require_built_in_replay(learner, "--loop=compiled", "Use --loop=host.")
    if priorities := priorities_of(learner.sampling):
        return PrioritizedSource(learner, config, priorities)
    return UniformSource(learner, config)
