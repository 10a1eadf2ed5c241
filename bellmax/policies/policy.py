"""A trained policy that takes raw observations."""

import functools
import logging
from typing import Any, Self

import cloudpickle
import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from bellmax.agents import Learner, Weights
from bellmax.hardware import device
from bellmax.policies.base import BasePolicy
from bellmax.policies.forward import first_memory, forward, has_output, observe, sample

_PROGRAMS = ("_act", "_forward", "_logits")


class Policy(BasePolicy):
    """A trained agent. `act` takes one raw observation, and `predict` takes a batch.

    Masks and the returned arrays list the actions in the order of `actions`. A policy with a memory
    (an RNN state) remembers the observations given to `act`, so call `reset` before each episode. A
    policy that was trained on a table takes a mapping from column names to raw values.

    Args:
      learner: the agent's pure functions.
      weights: the `weights` of its state.
      seed: the seed for breaking ties and for random actions.
      stochastic: whether it samples its actions as training does, instead of taking the best.

    Attributes:
      learner: as given.
      weights: as given. You can assign newer weights without recompiling.
      stochastic: as given. `load` sets it as the run's evaluation did.
    """

    def __init__(
        self, learner: Learner, weights: Weights, *, seed: int = 0, stochastic: bool = False
    ) -> None:
        self.learner, self.weights = learner, weights
        self._caveat = learner.value_caveat
        self._known_outputs: dict[str, bool] = {}
        self._header: dict[str, Any] | None = None  # Its checkpoint's header, if it has one.
        self._compile()
        super().__init__(
            learner.spec, first_memory(learner), seed, reads_rewards=learner.reads_rewards
        )
        self.stochastic = stochastic

    def _compile(self) -> None:
        learner = self.learner

        def logits(weights: Weights, obs: Array, mask: Array | None, joined: Array | None) -> Array:
            memory = observe(learner, weights, obs, joined)
            return learner.logits(weights, obs, mask=mask, memory=memory)

        over_rows = jax.vmap(functools.partial(sample, learner), in_axes=(None, 0, 0, 0, 0))
        self._act = device.jit(over_rows)
        self._forward = device.jit(functools.partial(forward, learner), static_argnums=3)
        self._logits = device.jit(logits)

    def __copy__(self) -> Self:
        """Makes a copy that shares the compiled programs."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> bytes:
        """Pickles all but the compiled programs. A learner may hold local functions."""
        return cloudpickle.dumps({n: x for n, x in vars(self).items() if n not in _PROGRAMS})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))
        self._compile()

    @property
    def has_values(self) -> bool:
        """Whether the agent has action values."""
        return self._has("q_values")

    def probabilities(self, obs: Any, mask: ArrayLike | None = None) -> np.ndarray:
        """Returns the probability that training takes each action, for one raw observation.

        Args:
          obs: as in `act`.
          mask: as in `act`.

        Returns:
          [A], which sums to 1. The memory is unchanged.

        Raises:
          UserError: unless the agent is an actor-critic or clones behaviour.
        """
        packed = self._pack(obs)
        logits = self._logits(self.weights, packed, self._legal(packed, mask), self._current_memory)
        return np.exp(np.asarray(logits))[0]

    def _run(
        self, obs: np.ndarray, memory: np.ndarray | None, values: bool, levels: np.ndarray | None
    ) -> dict[str, Any]:
        if values and self._caveat:
            logging.getLogger("bellmax").warning(self._caveat)
            self._caveat = None
        return jax.tree.map(np.array, self._forward(self.weights, obs, memory, values, levels))

    def _sample(
        self, obs: np.ndarray, memory: np.ndarray | None, mask: np.ndarray, seeds: np.ndarray
    ) -> np.ndarray:
        return np.array(self._act(self.weights, obs, memory, mask, seeds))

    def _has(self, output: str) -> bool:
        if output not in self._known_outputs:
            self._known_outputs[output] = has_output(self.learner, self.weights, output)
        return self._known_outputs[output]
