"""A trained policy that takes raw observations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from bellmax.acting import greedy_actions
from bellmax.agents import Learner, Weights
from bellmax.errors import UserError
from bellmax.hardware import device


class Policy:
    """A trained agent. Actions are numbered from 0 in `mask` and in the arrays that come back.

    A recurrent policy remembers the observations given to `act`, until `reset`. One that was
    trained on a table takes a mapping from column names to raw values.

    Attributes:
      learner: the agent's pure functions.
      weights: the network's parameters.
    """

    def __init__(self, learner: Learner, weights: Weights, *, seed: int = 0) -> None:
        self.weights = weights
        self._spec = learner.spec
        self._rng = np.random.default_rng(seed)
        self.learner = learner

        def step(weights: Weights, obs: Array, memory: Any) -> tuple[Array, Any]:
            memory = learner.observe(weights, obs, memory)
            return learner.scores(weights, obs, memory=memory), memory

        def logits(weights: Weights, obs: Array, mask: Array | None, memory: Any) -> Array:
            memory = learner.observe(weights, obs, memory)
            return learner.logits(weights, obs, mask=mask, memory=memory)

        self._step, self._logits = device.jit(step), device.jit(logits)
        self._q_values = device.jit(learner.q_values)
        self._quantiles = device.jit(learner.quantiles)
        self.reset()

    @property
    def actions(self) -> list[Any]:
        """What `act` returns for each action's number."""
        return [self._spec.action(index) for index in range(self._spec.num_actions)]

    def reset(self) -> None:
        """Forgets all earlier observations. Call it when an episode starts."""
        self._memory = self.learner.initial_memory(1)

    def act(self, obs: Any, mask: ArrayLike | None = None) -> Any:
        """The environment's own form of the best action among the legal ones in `mask`."""
        actions, self._memory = self._choose(
            self._pack(obs), self._legal(mask), self._memory, self._rng
        )
        return self._spec.action(int(actions[0]))

    def probabilities(self, obs: Any, mask: ArrayLike | None = None) -> np.ndarray:
        """An actor-critic's chance of each action in training, [A]. The memory stays as it is."""
        logits = self._logits(self.weights, self._pack(obs), self._legal(mask), self._memory)
        return np.exp(np.asarray(logits))[0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return, [A]."""
        return np.array(self._q_values(self.weights, self._pack(obs)))[0]

    def quantiles(self, obs: Any, levels: Sequence[float]) -> np.ndarray:
        """Each action's return quantiles, [levels, A]."""
        taus = np.atleast_1d(np.asarray(levels, np.float32))
        if taus.ndim != 1 or not ((taus >= 0) & (taus <= 1)).all():
            raise UserError("Quantile levels must be a list of numbers from 0 to 1.")
        return self._quantiles_of(self._pack(obs), taus)[0]

    def _quantiles_of(self, obs: np.ndarray, levels: np.ndarray) -> np.ndarray:
        return np.array(self._quantiles(self.weights, obs, levels))

    def _choose(
        self,
        obs: np.ndarray,
        mask: np.ndarray | None,
        memory: Any,
        rng: np.random.Generator,
        epsilon: float = 0,
    ) -> tuple[np.ndarray, Any]:
        """Action indices for a batch of packed observations, and the memory after them."""
        scores, memory = jax.tree.map(np.asarray, self._step(self.weights, obs, memory))
        draws = rng.random((2, len(scores)))
        if epsilon:
            scores = np.where(draws[0, :, None] < epsilon, 0, scores)
        return greedy_actions(scores, mask, draws[1]), memory

    def _legal(self, mask: ArrayLike | None) -> np.ndarray | None:
        return None if mask is None else _checked(self._spec.mask_checked, mask)

    def _pack(self, obs: Any) -> np.ndarray:
        return _checked(self._spec.pack_checked, obs)


def _checked(read: Callable[[Any], np.ndarray], given: Any) -> np.ndarray:
    try:
        return read(given)[None]
    except ValueError as error:
        raise UserError(str(error)) from error
