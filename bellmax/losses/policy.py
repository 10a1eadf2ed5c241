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
    """Computes log-probabilities of a softmax policy mixed with the uniform one.

        log((1 - epsilon) * softmax(logits) + epsilon / A)

    Args:
      logits: unnormalised log-probabilities, [..., A].
      epsilon: the weight of the uniform policy, a Python number from 0 to 1.
      mask: legal actions, [..., A]. The softmax and the count A are over these alone.

    Returns:
      Normalised log-probabilities, [..., A], with minus infinity for illegal actions.
    """
    log_p = jax.nn.log_softmax(hide_illegal(as_float(logits), mask))
    if not epsilon:
        return log_p
    count = legal_actions(log_p, mask).sum(axis=-1, keepdims=True)
    return hide_illegal(jnp.log((1 - epsilon) * jnp.exp(log_p) + epsilon / count), mask)


def categorical_sample(logits: ArrayLike, key: Array) -> Array:
    """Draws an action from `softmax(logits)` for each row.

    Args:
      logits: unnormalised log-probabilities, [..., A].
      key: a JAX random key.

    Returns:
      Action indices, [...].
    """
    return jax.random.categorical(key, as_float(logits))


def categorical_log_prob(logits: ArrayLike, action: ArrayLike) -> Array:
    """Computes the log-probability of an action under the policy `softmax(logits)`.

    Args:
      logits: unnormalised log-probabilities, [..., A].
      action: action indices, [...].

    Returns:
      The log-probability, [...].
    """
    return select(jax.nn.log_softmax(as_float(logits)), action)


def categorical_entropy(logits: ArrayLike) -> Array:
    """Computes the entropy of the policy `pi = softmax(logits)`: `-sum(pi * log(pi))`.

    Args:
      logits: unnormalised log-probabilities, [..., A]. An action at minus infinity adds nothing.

    Returns:
      The entropy in nats, [...].
    """
    log_p = jax.nn.log_softmax(as_float(logits))
    return -_expectation(log_p, log_p)


def categorical_kl(logits: ArrayLike, other_logits: ArrayLike) -> Array:
    """Computes the Kullback-Leibler divergence `KL(pi || other) = sum(pi * log(pi / other))`.

    Args:
      logits: the logits of `pi`, [..., A].
      other_logits: the logits of `other`, [..., A].

    Returns:
      The divergence in nats, [...]. It is infinite if `other` rules out an action that `pi` takes.
    """
    log_p, log_q = (jax.nn.log_softmax(as_float(x)) for x in (logits, other_logits))
    chex.assert_equal_shape([log_p, log_q])
    return _expectation(log_p, log_p) - _expectation(log_p, log_q)


def likelihood_ratio(logits: ArrayLike, old_logits: ArrayLike, action: ArrayLike) -> Array:
    """Computes the importance ratio of an action under two policies: `pi(action) / old(action)`.

    Gradients flow to both sets of logits.

    Args:
      logits: the logits of `pi`, [..., A].
      old_logits: the logits of the policy that chose the action, [..., A].
      action: action indices, [...].

    Returns:
      The ratio, [...].
    """
    return jnp.exp(categorical_log_prob(logits, action) - categorical_log_prob(old_logits, action))


def clipped_objective(ratio: ArrayLike, advantage: ArrayLike, clip: float) -> Array:
    """Computes PPO's clipped surrogate objective, which is to be maximised.

        min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage)

    Moving the ratio outside the clipping range gains nothing, which discourages large changes of
    the policy (Schulman et al., 2017, https://arxiv.org/abs/1707.06347).

    Args:
      ratio: each action's probability over its old one, as from `likelihood_ratio`, [...].
      advantage: advantage estimates, [...]. They get no gradient.
      clip: half the width of the clipping range, such as 0.2.

    Returns:
      The objective, [...]. Negate it for a loss.
    """
    ratios, advantages = as_float(ratio), jax.lax.stop_gradient(as_float(advantage))
    chex.assert_equal_shape([ratios, advantages])
    return jnp.minimum(ratios * advantages, ratios.clip(1 - clip, 1 + clip) * advantages)


def _expectation(log_p: Array, values: Array) -> Array:
    return (jnp.exp(log_p) * jnp.where(jnp.isneginf(log_p), 0, values)).sum(axis=-1)
