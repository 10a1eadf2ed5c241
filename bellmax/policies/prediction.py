"""The result of `predict`. Exported policies include a copy of this file."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Prediction:
    """A policy's outputs for B observations. Each field is a NumPy array, or None.

    Attributes:
      actions: the chosen actions in the environment's own form, or their labels, [B, ...].
      indices: their indices in the policy's `actions`, [B]. Every axis A has the same order.
      scores: what the policy maximises, under its risk measure and before any mask, [B, A].
      q_values: expected returns, [B, A]. None for an agent without action values.
      quantiles: return quantiles, [B, L, A]. None without `levels`, or without a distribution.
      memory: the memory (RNN state) after these observations, [B, M]. None if the policy has none.
      disagreement: the standard deviation of `q_values` over an ensemble, [B, A], or None.
    """

    actions: np.ndarray
    indices: np.ndarray
    scores: np.ndarray
    q_values: np.ndarray | None = None
    quantiles: np.ndarray | None = None
    memory: np.ndarray | None = None
    disagreement: np.ndarray | None = None
