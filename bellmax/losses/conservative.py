"""Conservative Q-learning."""

import jax
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, hide_illegal, select


def cql_penalty(q: ArrayLike, action: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """logsumexp(q) - q[action]: lowers the values of actions that the data lacks.

    This is CQL(H) for discrete actions (Kumar et al., 2020).

    Args:
      q: action values, [..., A].
      action: the logged actions, [...].
      mask: legal actions, [..., A]. The log-sum-exp is over these alone.
    """
    q = as_float(q)
    return jax.nn.logsumexp(hide_illegal(q, mask), axis=-1) - select(q, action)
