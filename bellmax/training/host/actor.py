"""Chooses epsilon-greedy actions for a group of environments, and steps them."""

import abc
import contextvars
from typing import Any

import jax
import numpy as np

from bellmax.agents.exploration import ActionRule
from bellmax.envs.base import Envs
from bellmax.envs.seeds import derive_seed
from bellmax.errors import RunError
from bellmax.spaces.acting import epsilon_greedy, greedy_actions, uniform_actions
from bellmax.spaces.steps import Transition
from bellmax.training.host.numpy_program import NumpyProgram
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop

_BLOCK_STEPS = 256


class Actor(abc.ABC):
    """Acts in one group of environments: the slice `part` of all E.

    Attributes:
      steps: the run's step count, over all groups.
      until_steps: the step count at which the loop stops.
      actions: the next step's actions, or None until they are known.
      state: the actor state after the last observation, such as an RNN state, or None.
      outcome: with a state, the last step's rewards and `done` flags.
      next_states: the actor state before and after the observations that `actions` answer.
      last_states: for each group, the actor state before the last step's observations.
      is_stepping: whether the environments are taking a step in the background.
    """

    def __init__(self, loop: Loop, updater: Updater, envs: Envs, part: slice) -> None:
        self.envs, self.part = envs, part
        self.steps = self.until_steps = 0
        self.actions: Any = None
        self.state: Any = None
        self.outcome: Any = None
        self.next_states: tuple[Any, Any] = None, None
        self.last_states: list[Any] = [None]
        self.is_stepping = False
        self._updater, self._statistics = updater, loop.statistics
        self._num_envs, self._choices = loop.config.num_envs, loop.learner.spec.choices
        seed, warmup_steps = derive_seed(loop.config.seed, "explore"), loop.schedule.first_step
        self._exploration = Exploration(loop.learner.explore, loop.floors, warmup_steps, seed, part)

    @abc.abstractmethod
    def choose_actions(self) -> None:
        """Starts to choose the next step's actions, unless it has already."""

    def wait_for_actions(self) -> np.ndarray:
        return self.actions

    def step_envs(self) -> Transition:
        """Takes the chosen actions, and returns the transitions."""
        self.steps += self._num_envs
        try:
            step = self.envs.receive() if self.is_stepping else self.envs.step(self.actions)
        except RunError as error:
            raise RunError(f"Step {self.steps:,}: {error}") from error.__cause__
        self.actions, self.is_stepping = None, False
        return step

    def stop(self) -> None:
        """Makes the loop stop after this step."""
        self.until_steps = self.steps

    def start_at(self, steps: int) -> None:
        """Starts afresh from the environments' current observations."""
        self.steps, self.actions = steps, None


class NumpyActor(Actor):
    """Runs a small network in NumPy. Other networks need a `DeviceActor`."""

    def __init__(
        self, loop: Loop, updater: Updater, envs: Envs, part: slice, program: NumpyProgram
    ) -> None:
        super().__init__(loop, updater, envs, part)
        self._network = NumpyNetwork(program)
        with np.errstate(all="ignore"):  # As in XLA. The update reports what is not finite.
            self._without_warnings = contextvars.copy_context().run

    def choose_actions(self) -> None:
        if self.actions is not None:
            return
        envs, mask = self.envs, self.envs.mask
        explorers, explores, draws = self._exploration.at(self.steps, self._statistics.episodes)
        if explorers == envs.num_envs:
            self.actions = uniform_actions(draws, self._choices, mask)
        else:
            scores = self._without_warnings(self._network.scores, self._updater.acting, envs.obs)
            self.actions = greedy_actions(scores, mask, draws)
            if explorers:
                self.actions = epsilon_greedy(self.actions, explores, draws, self._choices, mask)


class NumpyNetwork:
    """Runs a network that `numpy_program.translate` has turned into NumPy calls."""

    def __init__(self, program: NumpyProgram) -> None:
        self._program = program
        self._loaded_weights: Any = None

    def scores(self, weights: Any, obs: np.ndarray) -> np.ndarray:
        """Returns the scores, [E, A], in an array that the next call overwrites."""
        if weights is not self._loaded_weights:
            leaves, self._loaded_weights = jax.tree.leaves(weights), weights
            for index, span, buffer in self._program.weights:
                buffer[...] = np.asarray(leaves[index]).ravel()[span]
        self._program.obs[...] = obs
        for call in self._program.calls:
            call()
        return self._program.result


class Exploration:
    """Decides which of the environments in `part` take a random action.

    NumPy's cost is mostly per call, so random numbers are drawn for a block of steps at once. They
    depend only on the seed and the block's index, so a checkpoint need not save them.
    """

    def __init__(
        self, rule: ActionRule | None, floors: np.ndarray, warmup_steps: int, seed: int, part: slice
    ) -> None:
        self._rule, self._floors, self._seed, self._part = rule, floors, seed, part
        self._num_envs, self._rows = len(floors), -(-_BLOCK_STEPS // len(floors))
        self._first_steps = np.arange(self._rows)[:, None] * self._num_envs - warmup_steps
        self._block = self._episodes = -1

    def at(self, steps: int, episodes: int) -> tuple[int, np.ndarray, np.ndarray]:
        """Returns how many environments explore, which ones, and a random number for each."""
        block, row = divmod(steps // self._num_envs, self._rows)
        if block != self._block:
            rng = np.random.default_rng([self._seed, block])
            self._coins, self._draws = rng.random((2, self._rows, self._num_envs))
            self._steps = np.maximum(0, self._first_steps + block * self._coins.size)
            self._block, self._episodes = block, -1
        if episodes != self._episodes:  # Epsilon may depend on the number of episodes.
            epsilon = self._rule.epsilon(self._floors, self._steps, episodes) if self._rule else 0
            self._explores = (self._coins < epsilon)[:, self._part]
            self._counts, self._episodes = self._explores.sum(axis=1).tolist(), episodes
        return self._counts[row], self._explores[row], self._draws[row, self._part]
