"""Masking and indexing along the action axis."""

import chex
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def legal_actions(q: Array, mask: ArrayLike | None) -> Array:
    """Converts `mask` to booleans of `q`'s shape.

    Every action is legal if the mask is None. That also holds in a row that allows no action, as a
    terminal state's may, so that maxima and softmaxes stay finite.
    """
    if mask is None:
        return jnp.ones(q.shape, bool)
    legal = jnp.asarray(mask, bool)
    chex.assert_equal_shape_suffix([q, legal], 1)
    return jnp.broadcast_to(legal | ~legal.any(axis=-1, keepdims=True), q.shape)


def hide_illegal(q: Array, mask: ArrayLike | None) -> Array:
    """Replaces the values of illegal actions by minus infinity."""
    return q if mask is None else jnp.where(legal_actions(q, mask), q, -jnp.inf)


def select(values: Array, action: ArrayLike) -> Array:
    """Selects each row's entry for its action: [..., A, *rest] and [...] give [..., *rest].

    It is written as a masked sum, whose gradient is far cheaper than a gather's.
    """
    action = jnp.asarray(action)
    chex.assert_type(action.dtype, int)
    chex.assert_equal_shape_prefix([values, action], action.ndim)
    chosen = action[..., None] == jnp.arange(values.shape[action.ndim])
    chosen = chosen.reshape(chosen.shape + (1,) * (values.ndim - chosen.ndim))
    return jnp.where(chosen, values, 0).sum(axis=action.ndim)


def as_float(x: ArrayLike) -> Array:
    """Converts `x` to a JAX array of floats. An array of floats keeps its precision."""
    x = jnp.asarray(x)
    return x.astype(jnp.result_type(x, float))
