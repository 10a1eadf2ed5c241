"""Choosing actions for environments on the host."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.acting import greedy_actions
from bellmax.agents import Learner
from bellmax.envs.base import derive_seed
from bellmax.hardware import device
from bellmax.hardware.packing import Packed
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.numpy_program import NumpyProgram, UnsuitableError
from bellmax.training.host.updater import Updater


class Actor:
    """Acts with the updater's current weights, and mixes in the random actions of `exploration`.

    Attributes:
      memory: what the agent carries into the next step.
    """

    def __init__(
        self,
        learner: Learner,
        updater: Updater,
        exploration: Exploration,
        *,
        seed: int,
        num_envs: int,
    ) -> None:
        self._updater, self._exploration, self._num_envs = updater, exploration, num_envs
        self._num_actions = learner.spec.num_actions
        self._key_offset = derive_seed(seed, "act")

        def act(state: Packed, obs: Array, mask: Array | None, memory: Any, word: Array) -> Any:
            weights = updater.weights_of(state)
            memory = learner.observe(weights, obs, memory)
            return learner.act(weights, obs, keys.key(word), mask=mask, memory=memory), memory

        def scores(state: Packed, obs: Array) -> Array:
            return learner.scores(updater.weights_of(state), obs)

        self.memory = jax.tree.map(np.array, learner.initial_memory(num_envs))
        self._act = device.jit(act)
        self._scores: NumpyProgram | None = None
        self._loaded: Packed | None = None
        if learner.acts_greedily:
            obs = jax.ShapeDtypeStruct((num_envs, *learner.spec.obs_shape), learner.spec.obs_dtype)
            with contextlib.suppress(UnsuitableError):
                self._scores = NumpyProgram(scores, updater.acting_template, obs)

    def act(
        self, obs: np.ndarray, mask: np.ndarray | None, steps: int, episodes: int
    ) -> np.ndarray:
        """The actions of the step that follows `steps`."""
        exploration, state = self._exploration, self._updater.acting
        explorers = exploration.move_to(steps, episodes)
        if explorers == self._num_envs and self.memory is None:
            return exploration.random_actions(self._num_actions, mask)
        if self._scores:
            if state is not self._loaded:
                self._scores.load(state)
                self._loaded = state
            actions = greedy_actions(self._scores(obs), mask, exploration.draws)
        else:
            word = np.array(self._key_offset + steps, np.uint32)
            chosen, memory = self._act(state, obs, mask, self.memory, word)
            actions = np.asarray(chosen)
            if memory is not None:
                self.memory = jax.tree.map(np.asarray, memory)
        if explorers:
            return np.where(
                exploration.explores, exploration.random_actions(self._num_actions, mask), actions
            )
        return actions
