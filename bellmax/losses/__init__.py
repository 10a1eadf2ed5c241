"""Pure array functions. Losses keep their batch axes, so the caller weights and averages them."""

from bellmax.losses.conservative import cql_penalty
from bellmax.losses.quantile import cosine_embedding, quantile_huber, quantile_levels
from bellmax.losses.risk import cpw, cvar, power, risk_weights, wang
from bellmax.losses.soft import masked_max, mellowmax
from bellmax.losses.td import huber, td_error, td_loss

__all__ = [
    "cosine_embedding",
    "cpw",
    "cql_penalty",
    "cvar",
    "huber",
    "masked_max",
    "mellowmax",
    "power",
    "quantile_huber",
    "quantile_levels",
    "risk_weights",
    "td_error",
    "td_loss",
    "wang",
]
