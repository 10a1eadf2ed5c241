"""The compiled calls with which the host loop asks the device for actions and updates."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bellmax.agents import Learner, Weights
from bellmax.hardware import device, keys
from bellmax.hardware.packing import Packed
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray
from bellmax.training.host.updater import Updater
from bellmax.training.learning import Feedback


class Request(NamedTuple):
    """What the device needs in order to choose a group's actions.

    Attributes:
      obs: packed observations, [E, ...].
      mask: legal actions, [E, A], or None.
      seed: a uint32 that gives the random key.
      memory: the actor state of the previous step, or None if the agent has none.
      outcome: with a memory, the previous step's rewards and `done` flags, each [E].
    """

    obs: AnyArray
    mask: AnyArray
    seed: AnyArray
    memory: Any
    outcome: Any


class Answer(NamedTuple):
    """The device's result. Reading an array waits for it.

    Attributes:
      actions: [E].
      before: the actor state before it saw the observations.
      after: the actor state after it saw them.
    """

    actions: AnyArray
    before: Any = None
    after: Any = None


class Launcher:
    """Sends whole observations and batches, and acts and updates in calls of their own."""

    def __init__(self, learner: Learner, updater: Updater, numerics: device.Numerics) -> None:
        self._learner, self._updater, self._numerics = learner, updater, numerics

        def act(acting: Packed, *request: Any) -> Answer:
            return self._answer(updater.weights_of(acting), Request(*request))

        self._act = device.jit(act, numerics=numerics)
        self._compiled_acts: dict[int, Any] = {}  # By the number of environments.

    def compile_update(self, batches: Any, num_envs: int) -> int:
        """Compiles the update for the shapes of `batches`. Gives its bytes of scratch space."""
        return self._updater.compile(batches)

    def compile_acting(self, num_envs: int) -> int:
        """Compiles `act` for a group of `num_envs`. Gives its bytes of scratch space."""
        request = self._example_request(self._learner.spec, num_envs)
        compiled = self._act.lower(self._updater.acting_template, *request).compile()
        self._compiled_acts[num_envs] = compiled
        return device.prepare_scratch(compiled)

    def act(self, request: Request) -> Answer:
        act = self._compiled_acts.get(len(request.obs), self._act)
        return act(self._updater.acting, *request)

    def update(self, batches: Any, slots: np.ndarray | None) -> Feedback:
        return self._updater.run(batches, slots)

    def _example_request(self, spec: Spec, num_envs: int) -> Request:
        memory = self._learner.initial_actor_state(num_envs)
        return Request(
            np.zeros((num_envs, *spec.obs_shape), spec.obs_dtype),
            np.zeros((num_envs, sum(spec.choices)), bool) if spec.masked else None,
            np.zeros((), np.uint32),
            memory,
            None if memory is None else episode_starts(num_envs),
        )

    def _answer(self, weights: Weights, request: Request) -> Answer:
        """Under `jit`: finishes the previous step's actor state, and chooses the next actions."""
        learner, key, before = self._learner, keys.key(request.seed), None
        if request.memory is not None:
            reward, done = request.outcome
            before = learner.after_step(request.memory, reward, done, jax.random.fold_in(key, 3))
        after = learner.observe(weights, request.obs, before)
        actions = learner.act(weights, request.obs, key, mask=request.mask, memory=after)
        return Answer(actions, before, after)


def episode_starts(num_envs: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `outcome` that starts an episode in every environment."""
    return np.zeros(num_envs, np.float32), np.ones(num_envs, bool)
