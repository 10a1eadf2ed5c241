"""Risk distortions: increasing maps of quantile levels that reweight the outcomes.

The value of a return distribution with quantile function Z under a distortion g is the mean of
`Z(g(tau))` over uniform tau (Dabney et al., 2018, https://arxiv.org/abs/1806.06923). A distortion
that lowers the levels is risk-averse, and one that raises them is risk-seeking.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float


def cvar(tau: ArrayLike, level: float, *, low: float = 0.0) -> Array:
    """Computes the distortion for conditional value at risk: `low + (level - low) * tau`.

    With `low = 0`, the distorted value is the mean of the worst `level` share of the outcomes.

    Args:
      tau: quantile levels from 0 to 1, [...].
      level: outcomes above this level are ignored.
      low: outcomes below this level are ignored.

    Returns:
      The distorted levels, [...].
    """
    return low + (level - low) * as_float(tau)


def wang(tau: ArrayLike, eta: float) -> Array:
    """Applies Wang's distortion: `Phi(Phi^-1(tau) + eta)`, with Phi the standard normal CDF.

    It moves the value of a normal distribution by `eta` standard deviations (Wang, 2000).

    Args:
      tau: quantile levels from 0 to 1, [...].
      eta: risk-averse below 0, neutral at 0, and risk-seeking above.

    Returns:
      The distorted levels, [...].
    """
    return ndtr(ndtri(as_float(tau)) + eta)


def cpw(tau: ArrayLike, eta: float) -> Array:
    """Applies cumulative prospect theory's probability weighting (Tversky and Kahneman, 1992).

        tau^eta / (tau^eta + (1 - tau)^eta)^(1 / eta)

    Args:
      tau: quantile levels from 0 to 1, [...].
      eta: the curvature; 1 is neutral. Below about 0.28 the map is no longer monotonic.

    Returns:
      The distorted levels, [...].
    """
    tau = as_float(tau)
    return tau**eta / (tau**eta + (1 - tau) ** eta) ** (1 / eta)


def power(tau: ArrayLike, eta: float) -> Array:
    """Computes the power distortion of IQN (Dabney et al., 2018, https://arxiv.org/abs/1806.06923).

        tau^(1 / (1 + |eta|))              if eta >= 0
        1 - (1 - tau)^(1 / (1 + |eta|))    otherwise

    Args:
      tau: quantile levels from 0 to 1, [...].
      eta: risk-averse below 0, neutral at 0, and risk-seeking above.

    Returns:
      The distorted levels, [...].
    """
    tau = as_float(tau)
    exponent = 1 / (1 + abs(eta))
    return jnp.where(eta >= 0, tau**exponent, 1 - (1 - tau) ** exponent)


def risk_weights(probabilities: ArrayLike, distortion: Callable[[Array], Array]) -> Array:
    """Computes the weight that a distortion puts on each outcome of a discrete distribution.

    With F the cumulative probabilities and g the distortion, outcome i gets
    `g^-1(F[i]) - g^-1(F[i - 1])`. The weighted sum of the outcomes is then the distorted value,
    with no sampling of levels.

    Args:
      probabilities: the probabilities of the outcomes, from the worst to the best, [..., N].
      distortion: any increasing map of levels. It is inverted on a grid, to about 1e-4.

    Returns:
      Weights that sum to 1, [..., N].
    """
    grid = jnp.linspace(0, 1, 8193)
    edges = jnp.cumsum(as_float(probabilities), axis=-1)[..., :-1]
    below = jnp.interp(edges, distortion(grid), grid)
    return jnp.diff(below, axis=-1, prepend=0.0, append=1.0)
