"""What the agents that learn from fresh segments, without a replay, have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, Learner
from bellmax.hardware import sharding
from bellmax.settings import setting
from bellmax.structs import AnyArray, Transition

Metrics: TypeAlias = dict[str, Array]


class RolloutAgent(Agent):
    """Learns from each environment's latest segment of steps, then drops it."""

    segment_steps: int = setting(32, "Steps of each environment in one update.", at_least=1)
    trace_lambda: float = setting(
        0.9, "Lambda: from 0, one-step targets, to 1, sums of rewards.", at_least=0, at_most=1
    )


class RolloutLearner(Learner):
    """The functions of a `RolloutAgent`. The batch of its `update` is a `Rollout`."""

    def initial_carry(self, num_envs: int) -> Any:
        """The `carry` of the first rollout. Each update gives that of the next."""
        return None

    def _returns(self, steps: Transition, reward: Array, next_value: Array) -> Array:
        agent = self.agent
        return losses.lambda_returns(
            *(reward, next_value, steps.terminated, steps.truncated),
            gamma=agent.gamma,
            trace_lambda=agent.trace_lambda,
        )

    def _fit(
        self,
        state: Any,
        loss: Callable[[Any, Any], tuple[Array, Metrics]],
        data: Any,
        key: Array,
        steps: AnyArray,
        *,
        epochs: int,
        minibatches: int,
    ) -> tuple[Any, Metrics]:
        """Descends `loss(params, data)` on shuffled parts of the first axis. Gives mean metrics."""
        size = len(jax.tree.leaves(data)[0])
        parts = max(count for count in range(1, min(minibatches, size) + 1) if size % count == 0)

        def descend(carry: tuple[Any, Any], rows: Array | None) -> tuple[Any, Metrics]:
            params, optimizer = carry
            part = sharding.split(data if rows is None else jax.tree.map(lambda x: x[rows], data))
            (value, metrics), grads = jax.value_and_grad(loss, has_aux=True)(params, part)
            metrics |= {"loss": value, "gradient_norm": optax.tree.norm(grads)}
            return self.agent.optimizer.step(params, grads, optimizer, steps), metrics

        order = None
        if parts > 1:
            shuffle = jax.vmap(lambda key: jax.random.permutation(key, size))
            order = shuffle(jax.random.split(key, epochs)).reshape(epochs * parts, -1)
        start = state.weights.params, state.optimizer
        (params, optimizer), metrics = jax.lax.scan(descend, start, order, epochs * parts)
        state = state._replace(weights=state.weights._replace(params=params), optimizer=optimizer)
        return state, jax.tree.map(jnp.mean, metrics)


def join_time(x: Array) -> Array:
    """[T, E, ...] as [T * E, ...]."""
    return jnp.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
