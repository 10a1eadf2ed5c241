"""Temporal-difference errors and their losses."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, select


def huber(error: ArrayLike, *, kappa: float = 1.0) -> Array:
    """Computes the Huber loss: error^2 / 2 up to kappa, and kappa * (|error| - kappa / 2) beyond.

    Its gradient is the error clipped to [-kappa, kappa], so an outlier pulls no harder than an
    error of `kappa` (Huber, 1964, https://doi.org/10.1214/aoms/1177703732).

    Args:
      error: of any shape, [...].
      kappa: where the loss turns from quadratic to linear, in the error's units.

    Returns:
      The loss of each element, [...].
    """
    # optax.huber_loss rounds the gradient to the precision of kappa, and loses small errors.
    error = as_float(error)
    size = jnp.abs(error)
    return jnp.where(size <= kappa, error**2 / 2, kappa * (size - kappa / 2))


def td_error(
    q: ArrayLike, action: ArrayLike, reward: ArrayLike, discount: ArrayLike, next_value: ArrayLike
) -> Array:
    """Computes the temporal-difference error: reward + discount * next_value - q[action].

    Only `q` gets a gradient (Sutton, 1988, https://doi.org/10.1007/BF00115009).

    Args:
      q: action values, [..., A].
      action: the actions taken, [...].
      reward: the rewards that followed, [...].
      discount: gamma, or 0 after a termination, [...].
      next_value: any backup of the next state, such as `masked_max` or `mellowmax`, [...].

    Returns:
      The error, positive where `q` is too low, [...].
    """
    predicted = select(as_float(q), action)
    reward, discount, next_value = map(as_float, (reward, discount, next_value))
    chex.assert_equal_shape([predicted, reward, discount, next_value])
    return jax.lax.stop_gradient(reward + discount * next_value) - predicted


def td_loss(prediction: ArrayLike, target: ArrayLike, *, kappa: float | None = 1.0) -> Array:
    """Computes the loss of a value against its bootstrapped target: huber(target - prediction).

    The target gets no gradient (Mnih et al., 2015, https://doi.org/10.1038/nature14236).

    Args:
      prediction: the values to be learned, [...].
      target: their bootstrapped targets, [...].
      kappa: the threshold of `huber`, or None for half the squared error.

    Returns:
      The loss of each element, [...].
    """
    prediction, target = as_float(prediction), as_float(target)
    chex.assert_equal_shape([prediction, target])
    error = jax.lax.stop_gradient(target) - prediction
    return error**2 / 2 if kappa is None else huber(error, kappa=kappa)
