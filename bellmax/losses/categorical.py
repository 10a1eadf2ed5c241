"""Distributions over a fixed, evenly spaced set of returns (Bellemare et al., 2017, C51)."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float


def project(outcomes: ArrayLike, probabilities: ArrayLike, support: ArrayLike) -> Array:
    """Projects a distribution onto `support`: m_i = sum_j p_j * max(1 - |x_j - z_i| / dz, 0).

    Each outcome x_j shares its probability p_j between its two neighbours among the atoms z_i,
    which lie dz apart. The mean is kept, except that an outcome beyond the support counts as its
    nearer end (Bellemare et al., 2017, https://arxiv.org/abs/1707.06887).

    Args:
      outcomes: returns, in any order, [..., M].
      probabilities: the probabilities of the outcomes, [..., M].
      support: the atoms, increasing and evenly spaced, [N].

    Returns:
      The probabilities of the atoms, [..., N].
    """
    outcomes, probabilities, support = map(as_float, (outcomes, probabilities, support))
    chex.assert_equal_shape([outcomes, probabilities])
    chex.assert_rank(support, 1)
    last = len(support) - 1
    position = jnp.clip((outcomes - support[0]) * (last / (support[-1] - support[0])), 0, last)
    shares = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(last + 1)), 0)
    return jnp.einsum("...m,...mn->...n", probabilities, shares, precision="highest")


def cross_entropy(logits: ArrayLike, target: ArrayLike) -> Array:
    """Computes the cross-entropy over the last axis: -sum(target * log softmax(logits)).

    With a target from `project`, this is the loss of C51 (Bellemare et al., 2017,
    https://arxiv.org/abs/1707.06887). The target gets no gradient.

    Args:
      logits: the predicted distribution, as unnormalised log-probabilities, [..., N].
      target: probabilities that sum to 1, [..., N].

    Returns:
      The loss in nats, [...].
    """
    logits, target = as_float(logits), as_float(target)
    chex.assert_equal_shape([logits, target])
    return optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(target))
