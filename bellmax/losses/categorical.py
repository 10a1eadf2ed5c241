"""Distributions over a fixed, evenly spaced set of returns (Bellemare et al., 2017, C51)."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float


def project(outcomes: ArrayLike, probabilities: ArrayLike, support: ArrayLike) -> Array:
    """Shares each outcome's probability between its two neighbours in `support`.

    The mean is kept, except that an outcome beyond the support counts as its nearer end.

    Args:
      outcomes: [..., M].
      probabilities: theirs, [..., M].
      support: rising and evenly spaced, [N].

    Returns:
      Probabilities, [..., N].
    """
    outcomes, probabilities, support = map(as_float, (outcomes, probabilities, support))
    chex.assert_equal_shape([outcomes, probabilities])
    chex.assert_rank(support, 1)
    last = len(support) - 1
    place = jnp.clip((outcomes - support[0]) * (last / (support[-1] - support[0])), 0, last)
    shares = jnp.maximum(1 - jnp.abs(place[..., None] - jnp.arange(last + 1)), 0)
    return jnp.einsum("...m,...mn->...n", probabilities, shares, precision="highest")


def cross_entropy(logits: ArrayLike, target: ArrayLike) -> Array:
    """-sum(target * log softmax(logits)) over the last axis. The target gets no gradient."""
    logits, target = as_float(logits), as_float(target)
    chex.assert_equal_shape([logits, target])
    return -(jax.lax.stop_gradient(target) * jax.nn.log_softmax(logits)).sum(axis=-1)
