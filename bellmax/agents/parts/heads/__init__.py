"""Heads: how an action's return is represented, and the loss that fits it."""

from bellmax.agents.parts.heads.base import Evaluate, Head, Scalar, Target
from bellmax.agents.parts.heads.categorical import Categorical
from bellmax.agents.parts.heads.quantile import Implicit, Quantile, QuantileRegression

__all__ = [
    "Categorical",
    "Evaluate",
    "Head",
    "Implicit",
    "Quantile",
    "QuantileRegression",
    "Scalar",
    "Target",
]
