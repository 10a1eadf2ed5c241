"""Losses, backups and risk distortions as pure functions of arrays.

Losses keep their batch axes, so the caller weights and averages them. In shapes, `...` stands for
any batch axes, A is the number of actions, N the number of quantiles or atoms, and T the number of
steps in time.
"""

from bellmax.losses.categorical import cross_entropy, project
from bellmax.losses.conservative import cql_penalty, large_margin
from bellmax.losses.policy import (
    categorical_entropy,
    categorical_kl,
    categorical_log_prob,
    categorical_sample,
    clipped_objective,
    likelihood_ratio,
    mixed_logits,
)
from bellmax.losses.quantile import cosine_embedding, quantile_huber, quantile_levels
from bellmax.losses.returns import lambda_returns
from bellmax.losses.risk import cpw, cvar, power, risk_weights, wang
from bellmax.losses.soft import masked_max, mellowmax
from bellmax.losses.td import huber, td_error, td_loss

__all__ = [
    "categorical_entropy",
    "categorical_kl",
    "categorical_log_prob",
    "categorical_sample",
    "clipped_objective",
    "cosine_embedding",
    "cpw",
    "cql_penalty",
    "cross_entropy",
    "cvar",
    "huber",
    "lambda_returns",
    "large_margin",
    "likelihood_ratio",
    "masked_max",
    "mellowmax",
    "mixed_logits",
    "power",
    "project",
    "quantile_huber",
    "quantile_levels",
    "risk_weights",
    "td_error",
    "td_loss",
    "wang",
]
