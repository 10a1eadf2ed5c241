"""Risk distortions: maps from uniform quantile levels to those that an agent cares about.

The value of a return distribution Z under a distortion g is the mean of Z(g(tau)) over uniform
tau (Dabney et al., 2018, "Implicit Quantile Networks").
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float


def cvar(tau: ArrayLike, level: float, *, low: float = 0.0) -> Array:
    """Conditional value at risk: only the outcomes between the levels `low` and `level` count."""
    return low + (level - low) * as_float(tau)


def wang(tau: ArrayLike, eta: float) -> Array:
    """Phi(Phi^-1(tau) + eta): averse below 0, seeking above (Wang, 2000)."""
    return ndtr(ndtri(as_float(tau)) + eta)


def cpw(tau: ArrayLike, eta: float) -> Array:
    """tau^eta / (tau^eta + (1 - tau)^eta)^(1 / eta) (Tversky and Kahneman, 1992)."""
    tau = as_float(tau)
    return tau**eta / (tau**eta + (1 - tau) ** eta) ** (1 / eta)


def power(tau: ArrayLike, eta: float) -> Array:
    """tau^(1 / (1 + eta)), which seeks risk; below 0, its averse mirror image."""
    tau = as_float(tau)
    exponent = 1 / (1 + abs(eta))
    return jnp.where(eta >= 0, tau**exponent, 1 - (1 - tau) ** exponent)


def risk_weights(probabilities: ArrayLike, distortion: Callable[[Array], Array]) -> Array:
    """The weight that a distortion puts on each outcome of a discrete distribution.

    Args:
      probabilities: of the outcomes in rising order, [..., N].
      distortion: any rising map of levels. It is inverted on a grid, to about 1e-4.
    """
    grid = jnp.linspace(0, 1, 8193)
    edges = jnp.cumsum(as_float(probabilities), axis=-1)[..., :-1]
    below = jnp.interp(edges, distortion(grid), grid)
    return jnp.diff(below, axis=-1, prepend=0.0, append=1.0)
