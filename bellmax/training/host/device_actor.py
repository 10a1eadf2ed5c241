"""Chooses actions with a compiled call, which works for any network and any actor state."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents import Weights
from bellmax.envs.base import Envs
from bellmax.envs.seeds import derive_seed
from bellmax.hardware import device, keys
from bellmax.hardware.packing import Packed
from bellmax.spaces.acting import epsilon_greedy, uniform_actions
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Transition
from bellmax.training.host.actor import Actor
from bellmax.training.host.updater import Updater
from bellmax.training.loop import Loop

# The actions, [E], and the actor state before and after their observations.
Answer = tuple[AnyArray, tuple[Any, Any]]


class Request(NamedTuple):
    """The inputs of a call that chooses actions. `state` and `outcome` are those of `Actor`."""

    obs: AnyArray
    mask: AnyArray
    seed: AnyArray
    state: Any
    outcome: Any


class DevicePolicy:
    """The compiled call that chooses actions. All groups share it, and the largest has `size`."""

    def __init__(self, loop: Loop, updater: Updater, size: int) -> None:
        self._learner, self._numerics = loop.learner, loop.config.numerics
        self._updater, self._size = updater, size

        def act(acting: Packed, *request: Any) -> Answer:
            return self._answer(updater.weights_of(acting), Request(*request))

        self._act = self._act_at_size = device.jit(act, numerics=self._numerics)

    def compile_update(self, batches: Any) -> int:
        """Compiles the update for the shapes of `batches`, and returns its temporary bytes."""
        return self._updater.compile(batches).scratch_bytes

    def compile_acting(self) -> int:
        """Compiles `act`, and returns its temporary bytes."""
        learner = self._learner
        if device.platform() == "cpu" and learner.acts_greedily and not learner.spec.has_images:
            return 0  # NumPy will probably run this network, so compiling can wait.
        request = self._example_request(learner.spec)
        self._act_at_size = self._act.lower(self._updater.acting_template, *request).compile()
        return device.prepare_scratch(self._act_at_size)

    def act(self, request: Request) -> Answer:
        act = self._act_at_size if len(request.obs) == self._size else self._act
        return act(self._updater.acting, *request)

    def _example_request(self, spec: Spec) -> Request:
        obs = np.zeros((self._size, *spec.obs_shape), spec.obs_dtype)
        mask = np.zeros((self._size, sum(spec.choices)), bool) if spec.masked else None
        state = self._learner.initial_actor_state(self._size)
        outcome = None if state is None else _episode_starts(self._size)
        return Request(obs, mask, np.zeros((), np.uint32), state, outcome)

    def _answer(self, weights: Weights, request: Request) -> Answer:
        """Under `jit`, finishes the previous step's actor state and chooses the next actions."""
        learner, key, before = self._learner, keys.key(request.seed), None
        if request.state is not None:
            reward, done = request.outcome
            before = learner.after_step(request.state, reward, done, jax.random.fold_in(key, 3))
        after = learner.observe(weights, request.obs, before)
        actions = learner.act(weights, request.obs, key, mask=request.mask, memory=after)
        return actions, (before, after)


class DeviceActor(Actor):
    """Does not wait for the device in `choose_actions`, so another group can step meanwhile."""

    def __init__(
        self, loop: Loop, updater: Updater, envs: Envs, part: slice, policy: DevicePolicy
    ) -> None:
        super().__init__(loop, updater, envs, part)
        self._policy = policy
        self._first_seed = derive_seed(loop.config.seed, "act") + part.start
        self.state = jax.tree.map(np.array, loop.learner.initial_actor_state(envs.num_envs))
        self.outcome = None if self.state is None else _episode_starts(envs.num_envs)
        self._pending: AnyArray = None  # The actions that the device is computing.

    def choose_actions(self) -> None:
        if self.actions is not None or self._pending is not None:
            return
        self._exploring = self._exploration.at(self.steps, self._statistics.episodes)
        explorers, _, draws = self._exploring
        if explorers == self.envs.num_envs and self.state is None:
            self.actions = uniform_actions(draws, self._choices, self.envs.mask)
        else:
            self._pending, self.next_states = self._policy.act(self._request())

    def wait_for_actions(self) -> np.ndarray:
        if self._pending is not None:
            self.actions, self._pending = np.asarray(self._pending), None
            explorers, explores, draws = self._exploring
            if explorers:
                mask = self.envs.mask
                self.actions = epsilon_greedy(self.actions, explores, draws, self._choices, mask)
        return self.actions

    def step_envs(self) -> Transition:
        self.wait_for_actions()
        step = super().step_envs()
        if self.state is not None:
            self.last_states, self.state = [self.next_states[0]], self.next_states[1]
            self.outcome = np.asarray(step.reward, np.float32), step.done
        return step

    def start_at(self, steps: int) -> None:
        super().start_at(steps)
        self._pending = None

    def _request(self) -> Request:
        seed = np.array(self._first_seed + self.steps, np.uint32)
        return Request(self.envs.obs, self.envs.mask, seed, self.state, self.outcome)


def _episode_starts(num_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `outcome` that starts an episode in every environment."""
    return np.zeros(num_envs, np.float32), np.ones(num_envs, bool)
