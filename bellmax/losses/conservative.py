"""Conservative Q-learning."""

import jax
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, hide_illegal, select


def cql_penalty(q: ArrayLike, action: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """The conservative Q-learning penalty: `logsumexp(q) - q[action]`.

    Minimising it raises the value of the logged action and lowers the values of actions that the
    data lacks. This is CQL(H) for discrete actions (Kumar et al., 2020,
    https://arxiv.org/abs/2006.04779).

    Args:
      q: action values, [..., A].
      action: the logged actions, as integers, [...].
      mask: legal actions, [..., A]. The log-sum-exp is over these alone.

    Returns:
      The penalty, [...].
    """
    q = as_float(q)
    return jax.nn.logsumexp(hide_illegal(q, mask), axis=-1) - select(q, action)
