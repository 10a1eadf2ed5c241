"""Hard and soft maxima over actions."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, hide_illegal, legal_actions


def masked_max(q: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Computes the largest value among the legal actions.

    Args:
      q: action values, [..., A].
      mask: legal actions, [..., A]. A row that allows no action is treated as allowing all.

    Returns:
      The maximum, [...].
    """
    return hide_illegal(as_float(q), mask).max(axis=-1)


def mellowmax(q: ArrayLike, omega: ArrayLike, *, mask: ArrayLike | None = None) -> Array:
    """Computes a soft maximum over the last axis: `log(mean(exp(omega * q))) / omega`.

    Runs from the mean (omega = 0) to the max, or to the min for a negative omega. It is a
    non-expansion, so backups converge (Asadi and Littman, 2017, https://arxiv.org/abs/1612.05628).

    Args:
      q: action values, [..., A].
      omega: sharpness, a scalar in units of 1 / reward.
      mask: legal actions, [..., A]. The mean is over these alone.

    Returns:
      The soft value, [...].
    """
    q = as_float(q)
    legal = legal_actions(q, mask)
    count = legal.sum(axis=-1)
    sign = jnp.where(jnp.asarray(omega) < 0, -1, 1)
    peak = jax.lax.stop_gradient(sign * masked_max(sign * q, mask=mask))
    gap = jnp.where(legal, q - peak[..., None], 0)
    divisor = jnp.where(omega == 0, 1, omega)
    # expm1 and log1p are accurate where the mean of exp is near 1; exp and log where it is small.
    excess = jnp.expm1(divisor * gap).sum(axis=-1) / count
    whole = jnp.where(legal, jnp.exp(divisor * gap), 0).sum(axis=-1) / count
    log_mean = jnp.where(excess > -0.5, jnp.log1p(excess), jnp.log(whole))
    return peak + jnp.where(omega == 0, gap.sum(axis=-1) / count, log_mean / divisor)
