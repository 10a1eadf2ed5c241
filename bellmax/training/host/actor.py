"""One group of environments on the host, and the choice of their actions."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax.agents import Learner, states
from bellmax.envs.base import Envs
from bellmax.envs.seeds import derive_seed
from bellmax.hardware.packing import Packed
from bellmax.replay.frames import FrameStore
from bellmax.spaces.acting import epsilon_greedy, greedy_actions, uniform_actions, with_rewards
from bellmax.spaces.steps import Transition
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.launchers import Answer, Launcher, Request
from bellmax.training.host.numpy_program import NumpyProgram, UnsuitableError
from bellmax.training.host.updater import Updater


class Actor:
    """Chooses actions with the updater's weights and `exploration`, and takes them.

    `choose` only starts the device's work, and `step` waits for it, so the host can step another
    group in between. With `frames`, the steps that it gives hold ids for observations.

    Attributes:
      part: the group's place among all environments.
      has_chosen: whether the next step's actions are chosen, or on their way.
      memory: what the agent carries into the next step.
      last_memory: what it carried into the last one.
    """

    def __init__(
        self,
        learner: Learner,
        updater: Updater,
        launcher: Launcher,
        envs: Envs,
        exploration: Exploration,
        *,
        seed: int,
        frames: FrameStore | None = None,
    ) -> None:
        self._learner, self._updater, self._launcher = learner, updater, launcher
        self._envs, self._exploration, self._frames = envs, exploration, frames
        self.part, self._choices = exploration.part, learner.spec.choices
        self._key_offset = derive_seed(seed, "act") + self.part.start
        self.memory = jax.tree.map(np.array, learner.initial_memory(envs.num_envs))
        self.last_memory = self._next_memory = None
        self.has_chosen = self._is_stepping = False
        self._actions: Any = None
        self._must_explore = False  # Whether the random actions are still to be mixed in.
        self._ids: Any = None
        self._seed, self._members = seed, None
        if learner.num_members:
            self._members = np.zeros(envs.num_envs, np.int32)
            self._draw_members(np.ones(envs.num_envs, bool), row=0)

        def scores(state: Packed, obs: Array) -> Array:
            return learner.scores(updater.weights_of(state), obs)

        self._scores: NumpyProgram | None = None
        self._loaded: Packed | None = None
        if learner.acts_greedily and not frames:
            spec = learner.spec
            obs = jax.ShapeDtypeStruct((envs.num_envs, *spec.obs_shape), spec.obs_dtype)
            with contextlib.suppress(UnsuitableError):
                self._scores = NumpyProgram(scores, updater.acting_template, obs)

    def begin(self, row: int) -> None:
        """Takes up the environments as they are, once each has taken `row` steps."""
        if self._frames:
            self._ids = self._frames.begin(self._envs.obs, self.part, row)

    def choose(self, steps: int, episodes: int) -> None:
        """Chooses the actions of the step that follows `steps`."""
        exploration, envs = self._exploration, self._envs
        explorers = exploration.move_to(steps, episodes)
        if explorers == envs.num_envs and self.memory is None:
            self._actions = uniform_actions(exploration.draws, self._choices, envs.mask)
            self.has_chosen, self._must_explore = True, False
            if self._frames:
                self._frames.send()
        elif self._scores:
            if (state := self._updater.acting) is not self._loaded:
                self._scores.load(state)
                self._loaded = state
            self._actions = greedy_actions(self._scores(envs.obs), envs.mask, exploration.draws)
            self.has_chosen, self._must_explore = True, explorers > 0
        else:
            self.accept(self._launcher.act(self.request(steps, episodes)))

    def request(self, steps: int, episodes: int) -> Request:
        """The first half of `choose`, for a caller that gets the answer itself."""
        self._must_explore = self._exploration.move_to(steps, episodes) > 0
        obs = self._ids if self._frames else self._envs.obs
        word = np.array(self._key_offset + steps, np.uint32)
        return Request(obs, self._envs.mask, self.memory, word, self._members)

    def accept(self, answer: Answer) -> None:
        """The second half."""
        self._actions, self._next_memory = answer
        self.has_chosen = True

    def start_early(self) -> None:
        """Begins the next step now, if the environments can take it in the background."""
        if self._envs.steps_in_background and not self._is_stepping:
            self._envs.send(self._chosen_actions())
            self._is_stepping = True

    def step(self, row: int) -> Transition:
        """Takes the chosen actions, after which each environment has taken `row` steps."""
        envs: Any = self._envs
        step = envs.receive() if self._is_stepping else envs.step(self._chosen_actions())
        self.has_chosen = self._is_stepping = False
        if self.memory is not None:
            self.last_memory, self.memory = self.memory, self._next_memory
            if self._learner.reads_rewards:
                self.memory = with_rewards(np.asarray(self.memory), step.reward)
            if step.done.any():  # Otherwise it stays on the device.
                self.memory = self._learner.forget(jax.device_get(self.memory), step.done)
        if self._members is not None and step.done.any():
            self._draw_members(step.done, row)
        if self._frames:
            step, self._ids = self._frames.follow(self._ids, step, envs.obs, self.part, row)
        return step

    def _draw_members(self, begins: np.ndarray, row: int) -> None:
        """Draws the member that acts in each episode that `begins` [E] after `row` steps."""
        members = np.array(self._members)  # The device may still be reading the old ones.
        for env in np.flatnonzero(begins).tolist():
            draw = derive_seed(self._seed, "member", self.part.start + env, row)
            members[env] = draw % self._learner.num_members
        self._members = members

    def _chosen_actions(self) -> np.ndarray:
        actions = np.asarray(self._actions)
        if not self._must_explore:
            return actions
        explores, draws = self._exploration.explores, self._exploration.draws
        return epsilon_greedy(actions, explores, draws, self._choices, self._envs.mask)

    @staticmethod
    def snapshot(actors: Sequence["Actor"]) -> dict[str, Any]:
        """Of all groups as one, so that a run can resume with another number of them."""
        saved: dict[str, Any] = {"memory": states.to_leaves(join([a.memory for a in actors]))}
        if actors[0]._members is not None:
            saved["members"] = join([actor._members for actor in actors])
        if all(actor.has_chosen for actor in actors):
            actions = join([actor._chosen_actions().astype(np.int32) for actor in actors])
            next_memory = states.to_leaves(join([actor._next_memory for actor in actors]))
            saved["chosen"] = {"actions": actions, "memory": next_memory}
        return saved

    def restore(self, saved: Mapping[str, Any], restarted: np.ndarray) -> None:
        """Takes its part of a `snapshot`. Where an episode has `restarted`, it starts afresh."""

        def own_memory(leaves: list[np.ndarray]) -> Any:
            memory = states.from_leaves(self.memory, [leaf[self.part] for leaf in leaves])
            return jax.tree.map(np.array, memory)

        self.memory = self._learner.forget(own_memory(saved["memory"]), restarted[self.part])
        if self._members is not None:
            self._members = np.array(saved["members"][self.part])
        self.has_chosen = "chosen" in saved and not restarted[self.part].any()
        if self.has_chosen:
            self._actions, self._must_explore = saved["chosen"]["actions"][self.part], False
            self._next_memory = own_memory(saved["chosen"]["memory"])


def join(parts: Sequence[Any]) -> Any:
    """The groups' trees of arrays as one, on the host."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
