"""A trained policy that takes raw observations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.agents import Learner, Weights
from bellmax.errors import UserError, describe
from bellmax.training import device
from bellmax.training.chance import best_actions


class Policy:
    """A trained agent. Actions are numbered from 0 in `mask` and in the arrays that come back.

    Attributes:
      weights: the network's parameters.
    """

    def __init__(self, learner: Learner, weights: Weights, *, seed: int = 0) -> None:
        self.weights = weights
        self._spec = learner.spec
        self._rng = np.random.default_rng(seed)
        self._scores = device.jit(learner.scores)
        self._q_values = device.jit(learner.q_values)
        self._quantiles = device.jit(learner.quantiles)

    def act(self, obs: Any, mask: ArrayLike | None = None) -> Any:
        """The environment's own form of the best action among the legal ones in `mask`."""
        legal = None
        if mask is not None:
            legal = np.asarray(mask, bool)[None]
            if legal.shape != (1, self._spec.num_actions) or not legal.any():
                raise UserError(
                    f"The mask must hold {self._spec.num_actions} flags, at least one of them true."
                )
        return self._spec.action(int(self._choose(self._pack(obs), legal, self._rng)[0]))

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return, [A]."""
        return np.array(self._q_values(self.weights, self._pack(obs)))[0]

    def quantiles(self, obs: Any, levels: Sequence[float]) -> np.ndarray:
        """Each action's return quantiles, [levels, A]."""
        taus = np.atleast_1d(np.asarray(levels, np.float32))
        if taus.ndim != 1 or not ((taus >= 0) & (taus <= 1)).all():
            raise UserError("Quantile levels must be a list of numbers from 0 to 1.")
        return np.array(self._quantiles(self.weights, self._pack(obs), taus))[0]

    def _choose(
        self, obs: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator, epsilon: float = 0
    ) -> np.ndarray:
        """Action indices for a batch of packed observations. Ties break at random."""
        scores = np.asarray(self._scores(self.weights, obs))
        draws = rng.random((2, len(scores)))
        if epsilon:
            scores = np.where(draws[0, :, None] < epsilon, 0, scores)
        return best_actions(scores, mask, draws[1])

    def _pack(self, obs: Any) -> np.ndarray:
        try:
            packed = self._spec.pack(obs)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"Give one observation, as the environment returns it ({describe(error)})."
            ) from error
        if not np.isfinite(packed).all():
            raise UserError("The observation holds NaN or infinity.")
        return packed[None]
