"""Losses that keep action values close to logged actions."""

import jax
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, hide_illegal, select


def cql_penalty(q: ArrayLike, action: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Computes the conservative Q-learning penalty: `logsumexp(q) - q[action]`.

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


def large_margin(
    q: ArrayLike, action: ArrayLike, margin: float, *, mask: ArrayLike | None = None
) -> Array:
    """Computes the imitation loss of DQfD: `max_a (q[a] + margin * (a != action)) - q[action]`.

    It is 0 once the demonstrated action leads every other by `margin` (Hester et al., 2018,
    https://arxiv.org/abs/1704.03732).

    Args:
      q: action values, [..., A].
      action: the demonstrated actions, as integers, [...].
      margin: how far the demonstrated action should lead, in the units of `q`.
      mask: legal actions, [..., A]. The maximum is over these alone.

    Returns:
      The loss, [...].
    """
    q = as_float(q)
    with_margin = q + margin * (1 - jax.nn.one_hot(action, q.shape[-1]))
    return hide_illegal(with_margin, mask).max(axis=-1) - select(q, action)
