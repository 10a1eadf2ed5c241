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
    gamma: ArrayLike,
    trace_lambda: float,
) -> Array:
    """Computes the lambda-returns of a segment of steps, backwards in time.

        G[t] = reward[t] + gamma * ((1 - lambda) * next_value[t] + lambda * G[t + 1])

    At a termination the return is the reward alone. At a truncation, and at the segment's last
    step, it is the one-step target `reward[t] + gamma * next_value[t]`.

    With state values V, `G - V` is the generalised advantage estimate (GAE; Schulman et al., 2016,
    https://arxiv.org/abs/1506.02438). With the largest action value as `next_value`, G is the
    target of Peng's Q(lambda).

    Args:
      reward: rewards, [T, ...].
      next_value: the value of each step's true successor, never of the next episode's start,
        [T, ...].
      terminated: whether the step reached a terminal state, [T, ...].
      truncated: whether the episode was stopped from outside, as by a time limit, [T, ...].
      gamma: the discount factor; one number, or one for each step, [T, ...].
      trace_lambda: from 0, the one-step target, to 1, which bootstraps only where the segment ends
        or is truncated.

    Returns:
      The returns, [T, ...]. They carry no gradient.
    """
    rewards, values = as_float(reward), as_float(next_value)
    ends, cuts = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, ends, cuts])
    trace = jnp.where(ends | cuts, 0, trace_lambda).at[-1].set(0)
    discounts = jnp.broadcast_to(gamma, rewards.shape)
    own = rewards + jnp.where(ends, 0, discounts * (1 - trace) * values)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        now = step[0] + step[1] * later
        return now, now

    _, returns = jax.lax.scan(back, jnp.zeros_like(own[0]), (own, discounts * trace), reverse=True)
    return jax.lax.stop_gradient(returns)
