"""One group of environments on the host, and the choice of their actions."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from bellmax.agents import Learner, states
from bellmax.envs.base import Envs
from bellmax.envs.seeds import derive_seed
from bellmax.hardware.packing import Packed
from bellmax.replay.frames import FrameStore
from bellmax.spaces.acting import epsilon_greedy, greedy_actions, uniform_actions
from bellmax.spaces.steps import Transition
from bellmax.training.host.exploration import Exploration
from bellmax.training.host.launcher import Answer, Launcher, Request, episode_starts
from bellmax.training.host.numpy_program import NumpyProgram, UnsuitableError
from bellmax.training.host.updater import Updater


class Actor:
    """Chooses actions for one group of environments, and steps them.

    `choose` only starts the device's work, and `step` waits for it, so the host can step another
    group in between. With `frames`, the transitions hold frame ids in place of observations.

    Attributes:
      part: the group's slice of all environments.
      has_chosen: whether the next step's actions are chosen, or being computed.
      last_memory: the actor state from before the last step's observations.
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
        self._updater, self._launcher, self._frames = updater, launcher, frames
        self._envs, self._exploration = envs, exploration
        self.part, self._choices = exploration.part, learner.spec.choices
        self._first_seed = derive_seed(seed, "act") + self.part.start
        self._memory = jax.tree.map(np.array, learner.initial_actor_state(envs.num_envs))
        self._outcome = None if self._memory is None else episode_starts(envs.num_envs)
        self.last_memory = None
        self.has_chosen = self._is_stepping = False
        self._actions: Any = None
        self._answer = Answer(None)
        self._must_explore = False  # Whether the random actions are still to be mixed in.
        self._ids: Any = None

        def scores(state: Packed, obs: Array) -> Array:
            return learner.scores(updater.weights_of(state), obs)

        self._numpy_scores: NumpyProgram | None = None
        self._loaded: Packed | None = None
        if learner.acts_greedily and not frames:
            spec = learner.spec
            obs = jax.ShapeDtypeStruct((envs.num_envs, *spec.obs_shape), spec.obs_dtype)
            with contextlib.suppress(UnsuitableError):
                self._numpy_scores = NumpyProgram(scores, updater.acting_template, obs)

    def begin(self, row: int) -> None:
        """Starts from the environments' current observations, after `row` steps of each."""
        if self._frames:
            self._ids = self._frames.begin(self._envs.obs, self.part, row)

    def choose(self, steps: int, episodes: int) -> None:
        """Chooses the actions of the step that follows `steps`, by the quickest of three ways."""
        exploration, envs = self._exploration, self._envs
        explorers = exploration.move_to(steps, episodes)
        if explorers == envs.num_envs and self._memory is None:
            self._actions = uniform_actions(exploration.draws, self._choices, envs.mask)
            self.has_chosen, self._must_explore = True, False
            if self._frames:
                self._frames.send()
        elif self._numpy_scores:
            if (state := self._updater.acting) is not self._loaded:
                self._numpy_scores.load(state)
                self._loaded = state
            scores = self._numpy_scores(envs.obs)
            self._actions = greedy_actions(scores, envs.mask, exploration.draws)
            self.has_chosen, self._must_explore = True, explorers > 0
        else:
            self.accept(self._launcher.act(self.request(steps, episodes)))

    def request(self, steps: int, episodes: int) -> Request:
        """Prepares the device's inputs, for a caller that launches the call itself."""
        self._must_explore = self._exploration.move_to(steps, episodes) > 0
        obs = self._ids if self._frames else self._envs.obs
        seed = np.array(self._first_seed + steps, np.uint32)
        return Request(obs, self._envs.mask, seed, self._memory, self._outcome)

    def accept(self, answer: Answer) -> None:
        """Stores the actions and the actor states that the device returned."""
        self._answer, self._actions, self.has_chosen = answer, answer.actions, True

    def start_early(self) -> None:
        """Starts the next step now, if the environments can take it in the background."""
        if self._envs.steps_in_background and not self._is_stepping:
            self._envs.send(self._chosen_actions())
            self._is_stepping = True

    def step(self, row: int) -> Transition:
        """Takes the chosen actions. Each environment has then taken `row` steps."""
        envs = self._envs
        step = envs.receive() if self._is_stepping else envs.step(self._chosen_actions())
        self.has_chosen = self._is_stepping = False
        if self._memory is not None:
            _, self.last_memory, self._memory = self._answer
            self._outcome = np.asarray(step.reward, np.float32), step.done
        if self._frames:
            step, self._ids = self._frames.follow(self._ids, step, envs.obs, self.part, row)
        return step

    def _chosen_actions(self) -> np.ndarray:
        actions = np.asarray(self._actions)
        if not self._must_explore:
            return actions
        explores, draws = self._exploration.explores, self._exploration.draws
        return epsilon_greedy(actions, explores, draws, self._choices, self._envs.mask)

    def snapshot(self) -> dict[str, Any]:
        """Returns lists of arrays [E, ...], so that the snapshots of groups can be concatenated."""
        saved = {"previous": states.to_leaves((self._memory, self._outcome))}
        if self.has_chosen:
            actions = self._chosen_actions().astype(np.int32)
            saved["chosen"] = states.to_leaves(self._answer._replace(actions=actions))
        return saved

    def restore(self, saved: Mapping[str, Any], restarted: np.ndarray) -> None:
        """Takes its part of all groups' snapshots. Episodes that `restarted` begin afresh."""

        def own(template: Any, leaves: list[np.ndarray]) -> Any:
            tree = states.from_leaves(template, [leaf[self.part] for leaf in leaves])
            return jax.tree.map(np.array, tree)

        self._memory, self._outcome = own((self._memory, self._outcome), saved["previous"])
        if self._outcome is not None:
            self._outcome[1][restarted[self.part]] = True
        self.has_chosen = self._must_explore = False
        if "chosen" in saved and not restarted[self.part].any():
            actions = np.zeros(self._envs.num_envs, np.int32)
            self.accept(own(Answer(actions, self._memory, self._memory), saved["chosen"]))
