"""Choosing actions for environments on the host."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax import keys
from bellmax.acting import epsilon_greedy, greedy_actions, uniform_actions
from bellmax.agents import Learner, states
from bellmax.agents.base import zero_where
from bellmax.envs.base import derive_seed
from bellmax.hardware import device
from bellmax.hardware.packing import Packed
from bellmax.structs import Transition
from bellmax.training import extras
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.numpy_program import NumpyProgram, UnsuitableError
from bellmax.training.host.updater import Updater


class Actor:
    """Acts with the updater's current weights, and mixes in the random actions of `exploration`.

    Attributes:
      memory: what the agent carries into the next step.
      extras: those of each episode's latest step, or None if the agent stores none.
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
        self._learner, self._num_actions = learner, learner.spec.num_actions
        self._key_offset = derive_seed(seed, "act")
        self._extras_offset = derive_seed(seed, "extras")

        def act(state: Packed, obs: Array, mask: Array | None, memory: Any, word: Array) -> Any:
            weights = updater.weights_of(state)
            memory = learner.observe(weights, obs, memory)
            return learner.act(weights, obs, keys.key(word), mask=mask, memory=memory), memory

        def scores(state: Packed, obs: Array) -> Array:
            return learner.scores(updater.weights_of(state), obs)

        def advance_extras(previous: Any, outcome: Any, memory: Any, word: Array) -> Any:
            return extras.advance(learner, previous, outcome, memory, keys.key(word))

        self.memory = jax.tree.map(np.array, learner.initial_memory(num_envs))
        self.extras = jax.tree.map(np.array, learner.initial_extras(num_envs))
        self._act, self._advance_extras = device.jit(act), device.jit(advance_extras)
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
            return uniform_actions(exploration.draws, self._num_actions, mask)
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
        if not explorers:
            return actions
        explores, draws = exploration.explores, exploration.draws
        return epsilon_greedy(actions, explores, draws, self._num_actions, mask)

    def step_extras(self, step: Transition, memory: Any, steps: int) -> Any:
        """What the agent stores beside `step`, which it took from `memory`."""
        outcome = np.asarray(step.action, np.int32), step.reward, step.done
        word = np.array(self._extras_offset + steps, np.uint32)
        found, self.extras = jax.device_get(
            self._advance_extras(self.extras, outcome, memory, word)
        )
        return found

    def snapshot(self) -> dict[str, Any]:
        return {"memory": states.to_leaves(self.memory), "extras": states.to_leaves(self.extras)}

    def restore(self, saved: Mapping[str, Any], restarted: np.ndarray) -> None:
        """Undoes `snapshot`, except in the environments that have `restarted` their episodes."""
        memory = states.from_leaves(self.memory, saved["memory"])
        kept_extras = states.from_leaves(self.extras, saved.get("extras", []))
        self.memory = self._learner.forget(jax.tree.map(np.array, memory), restarted)
        self.extras = zero_where(restarted, jax.tree.map(np.array, kept_extras))
