"""Temporal-difference errors and their losses."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, select


def huber(error: ArrayLike, *, kappa: float = 1.0) -> Array:
    """u^2 / 2 within `kappa` of zero, and kappa (|u| - kappa / 2) beyond (Huber, 1964)."""
    error = as_float(error)
    size = jnp.abs(error)
    return jnp.where(size <= kappa, error**2 / 2, kappa * (size - kappa / 2))


def td_error(
    q: ArrayLike, action: ArrayLike, reward: ArrayLike, discount: ArrayLike, next_value: ArrayLike
) -> Array:
    """reward + discount * next_value - q[action]. Only `q` gets a gradient.

    Args:
      q: action values, [..., A].
      action: the actions taken, [...].
      reward: [...].
      discount: gamma, or 0 after a termination, [...].
      next_value: any backup of the next state, such as `masked_max` or `mellowmax`, [...].
    """
    predicted = select(as_float(q), action)
    reward, discount, next_value = map(as_float, (reward, discount, next_value))
    chex.assert_equal_shape([predicted, reward, discount, next_value])
    return jax.lax.stop_gradient(reward + discount * next_value) - predicted


def td_loss(prediction: ArrayLike, target: ArrayLike, *, kappa: float | None = 1.0) -> Array:
    """The Huber loss of `target - prediction`, or half its square if `kappa` is None.

    The target gets no gradient (Mnih et al., 2015).
    """
    prediction, target = as_float(prediction), as_float(target)
    chex.assert_equal_shape([prediction, target])
    error = jax.lax.stop_gradient(target) - prediction
    return error**2 / 2 if kappa is None else huber(error, kappa=kappa)
