"""The result of `predict`. Exported policies carry a copy of this file."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """What a policy makes of B observations. Each field is a NumPy array, or None.

    Attributes:
      actions: the chosen actions in the environment's own form, or their labels, [B, ...].
      indices: their places in the policy's `actions`, and so on every axis A, [B].
      scores: what the policy maximises, under its risk measure and before any mask, [B, A].
      q_values: expected returns, [B, A]. None for an agent without action values.
      quantiles: return quantiles, [B, L, A]. None without `levels`, or without a distribution.
      memory: a recurrent policy's memory after these observations, [B, M]. None for any other.
      disagreement: the standard deviation of `q_values` over an ensemble, [B, A], or None.
    """

    actions: np.ndarray
    indices: np.ndarray
    scores: np.ndarray
    q_values: np.ndarray | None = None
    quantiles: np.ndarray | None = None
    memory: np.ndarray | None = None
    disagreement: np.ndarray | None = None
