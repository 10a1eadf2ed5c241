"""Value rescaling (Pohlen et al., 2018, https://arxiv.org/abs/1805.11593).

Both functions are written as `x * ratio`, which keeps their precision and their gradients near 0.
"""

import jax.numpy as jnp
from jax import Array

_EPSILON = 1e-3


def squash(x: Array) -> Array:
    """Computes `sign(x) (sqrt(|x| + 1) - 1) + 0.001 x` for each element."""
    return x * (1 / (jnp.sqrt(jnp.abs(x) + 1) + 1) + _EPSILON)


def unsquash(x: Array) -> Array:
    """Undoes `squash`."""
    linear = 1 + 2 * _EPSILON
    ratio = 2 / (linear + jnp.sqrt(linear**2 + 4 * _EPSILON * jnp.abs(x)))
    return x * ratio * (jnp.abs(x) * ratio + 2)
