"""Categorical policies. Logits are [..., A], and each function reduces over the actions alone.

Logits need not be normalised, and may be minus infinity for actions that are never taken.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float, hide_illegal, legal_actions, select


def mixed_logits(logits: ArrayLike, epsilon: float, *, mask: ArrayLike | None = None) -> Array:
    """log((1 - epsilon) softmax(logits) + epsilon / A), over the legal actions in `mask`."""
    log_p = jax.nn.log_softmax(hide_illegal(as_float(logits), mask))
    if not epsilon:
        return log_p
    count = legal_actions(log_p, mask).sum(axis=-1, keepdims=True)
    return hide_illegal(jnp.log((1 - epsilon) * jnp.exp(log_p) + epsilon / count), mask)


def categorical_sample(logits: ArrayLike, key: Array) -> Array:
    """An action for each row, [...]."""
    return jax.random.categorical(key, as_float(logits))


def categorical_log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """log pi(action), [...]."""
    return select(jax.nn.log_softmax(as_float(logits)), action)


def categorical_entropy(logits: ArrayLike) -> Array:
    """-sum pi log pi, [...]."""
    log_p = jax.nn.log_softmax(as_float(logits))
    return -_expectation(log_p, log_p)


def categorical_kl(logits: ArrayLike, other_logits: ArrayLike) -> Array:
    """sum pi log(pi / other), [...]."""
    log_p, log_q = (jax.nn.log_softmax(as_float(x)) for x in (logits, other_logits))
    chex.assert_equal_shape([log_p, log_q])
    return _expectation(log_p, log_p) - _expectation(log_p, log_q)


def likelihood_ratio(logits: ArrayLike, old_logits: ArrayLike, action: ArrayLike) -> Array:
    """pi(action) / old(action), [...]."""
    return jnp.exp(categorical_log_prob(logits, action) - categorical_log_prob(old_logits, action))


def clipped_objective(ratio: ArrayLike, advantage: ArrayLike, clip: float) -> Array:
    """PPO's objective, to be maximised: min(r A, clip(r, 1 - c, 1 + c) A) (Schulman et al., 2017).

    The advantage carries no gradient.
    """
    ratios, advantages = as_float(ratio), jax.lax.stop_gradient(as_float(advantage))
    chex.assert_equal_shape([ratios, advantages])
    return jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)


def _expectation(log_p: Array, values: Array) -> Array:
    return (jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, values)).sum(axis=-1)
