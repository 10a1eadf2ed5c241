"""A trained policy that takes raw observations."""

import functools
import logging
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from bellmax.agents import Learner, Weights
from bellmax.hardware import device, keys
from bellmax.policies.base import BasePolicy
from bellmax.policies.forward import first_memory, forward, has_output, observe, split_memory


class Policy(BasePolicy):
    """A trained agent. `act` takes one raw observation, and `predict` takes a batch.

    Masks and the returned arrays list the actions in the order of `actions`. A policy with a memory
    (an RNN state) remembers the observations given to `act`, so call `reset` before each episode. A
    policy that was trained on a table takes a mapping from column names to raw values.

    Args:
      learner: the agent's pure functions.
      weights: the `weights` of its state.
      seed: the seed for breaking ties and for random actions.

    Attributes:
      learner: as given.
      weights: as given. You can assign newer weights without recompiling.
    """

    def __init__(self, learner: Learner, weights: Weights, *, seed: int = 0) -> None:
        self.learner, self.weights = learner, weights
        self._caveat = learner.value_caveat
        self._known_outputs: dict[str, bool] = {}
        self._header: dict[str, Any] | None = None  # Its checkpoint's header, if it has one.

        def logits(weights: Weights, obs: Array, mask: Array | None, joined: Array | None) -> Array:
            memory = observe(learner, weights, obs, joined)
            return learner.logits(weights, obs, mask=mask, memory=memory)

        def act(weights: Weights, obs: Array, mask: Any, joined: Any, seed: Array) -> Array:
            memory = split_memory(learner, joined)
            return learner.act(weights, obs, keys.key(seed), mask=mask, memory=memory)

        self._act = device.jit(act)
        self._forward = device.jit(functools.partial(forward, learner), static_argnums=3)
        self._logits = device.jit(logits)
        super().__init__(
            learner.spec, first_memory(learner), seed, reads_rewards=learner.reads_rewards
        )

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

    def _sample(self, obs: np.ndarray, mask: Any, memory: Any, rng: np.random.Generator) -> Any:
        """Samples action indices as training does. `memory` must already include `obs`."""
        seed = rng.integers(2**32, dtype=np.uint32)
        return np.asarray(self._act(self.weights, obs, mask, memory, seed))

    def _has(self, output: str) -> bool:
        if output not in self._known_outputs:
            self._known_outputs[output] = has_output(self.learner, self.weights, output)
        return self._known_outputs[output]
