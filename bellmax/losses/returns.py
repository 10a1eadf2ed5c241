"""Returns over a segment of steps."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float


def lambda_returns(
    reward: ArrayLike,
    next_value: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: float,
    trace_lambda: float,
) -> Array:
    """G_t = r_t + gamma ((1 - lambda) V(s_t+1) + lambda G_t+1), without a gradient.

    A termination cuts the bootstrap. A truncation, like the segment's end, cuts only the trace:
    the return there is r_t + gamma V(s_t+1). G - V is the generalised advantage estimate
    (Schulman et al., 2016); with V = max Q, G is Peng's Q(lambda) target.

    Args:
      reward: [T, ...], as are the other arrays.
      next_value: the value of each step's true successor, never of the next episode's start.
      terminated: nothing follows the step.
      truncated: the episode was stopped from outside.
      gamma: the discount.
      trace_lambda: from 0, the one-step target, to 1, the sum of the rewards.
    """
    rewards, values = as_float(reward), as_float(next_value)
    ends, cuts = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, ends, cuts])
    trace = jnp.where(ends | cuts, 0, trace_lambda).at[-1].set(0)
    own = rewards + jnp.where(ends, 0, gamma * (1 - trace) * values)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] + gamma * step[1] * later
        return now, now

    _, returns = jax.lax.scan(back, jnp.zeros_like(own[0]), (own, trace), reverse=True)
    return jax.lax.stop_gradient(returns)
