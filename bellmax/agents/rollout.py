"""What the agents that learn from fresh segments, without a replay, have in common."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, Learner, Metrics
from bellmax.agents.parts.auxiliary import Objective
from bellmax.hardware import sharding
from bellmax.networks.network import Weights
from bellmax.replay.device import DeviceSteps, Ring
from bellmax.replay.windows import Window
from bellmax.settings import setting
from bellmax.settings.base import MOST_ROWS
from bellmax.spaces.steps import AnyArray, Batch, Rollout, Transition


class RolloutAgent(Agent):
    """Learns from each environment's latest segment of steps, then drops it.

    A subclass's `bind` gives a `RolloutLearner`.
    """

    segment_steps: int = setting(
        32, "Steps of each environment in one update.", at_least=1, at_most=MOST_ROWS
    )
    trace_lambda: float = setting(
        0.9, "Lambda: from 0, one-step targets, to 1, sums of rewards.", at_least=0, at_most=1
    )


class RolloutLearner(Learner):
    """The functions of a `RolloutAgent`. The batch of its `update` is a `Rollout`."""

    def initial_carry(self, num_envs: int) -> Any:
        """The `carry` of the first rollout, [E, ...], or None. Each update gives the next one's."""
        return None

    def _observe(self, weights: Weights, steps: Transition) -> Weights:
        """The weights once their normalisation has seen a rollout."""
        discount = jnp.where(steps.terminated, 0, self.agent.gamma)
        seen = steps.obs, self.agent.shape_reward(steps.reward), discount
        return self._normalizer.observe(weights, *map(join_time, seen))

    def _returns(self, steps: Transition, reward: Array, next_value: Array) -> Array:
        agent = self.agent
        return losses.lambda_returns(
            *(reward, next_value, steps.terminated, steps.truncated),
            gamma=agent.gamma,
            trace_lambda=agent.trace_lambda,
        )

    def _windows(self, rollout: Rollout, slots: Array) -> Batch:
        """A rollout's steps as a replay gives them. Step t of environment e is `t * E + e`."""
        steps = rollout.steps
        ring = Ring(steps._replace(done=episode_ends(steps) | steps.terminated), rollout.extras)
        return Window(**self.window_options()).gather(DeviceSteps(ring, len(steps.action)), slots)

    def _fit(
        self,
        state: Any,
        loss: Callable[[Weights, Any, Array], Objective],
        data: Any,
        key: Array,
        steps: AnyArray,
        *,
        epochs: int,
        minibatches: int,
    ) -> tuple[Any, Metrics]:
        """Descends `loss(weights, data, key)` on shuffled parts of the first axis of `data`.

        Gives the new state, and the means of the metrics.
        """
        data = jax.tree.map(jnp.asarray, data)
        size = len(jax.tree.leaves(data)[0])
        parts = max(count for count in range(1, min(minibatches, size) + 1) if size % count == 0)

        def descend(carry: tuple[Weights, Any], given: tuple[Any, Array]) -> tuple[Any, Metrics]:
            (weights, optimizer), (rows, own_key) = carry, given
            part = sharding.split(data if rows is None else jax.tree.map(lambda x: x[rows], data))

            def differentiable(params: Any) -> tuple[Array, Objective]:
                objective = loss(weights._replace(params=params), part, own_key)
                return objective.loss, objective

            grads, objective = jax.grad(differentiable, has_aux=True)(weights.params)
            params, optimizer = self.agent.optimizer.step(weights.params, grads, optimizer, steps)
            measured = {"loss": objective.loss, "gradient_norm": optax.tree.norm(grads)}
            carry = objective.weights._replace(params=params), optimizer
            return carry, objective.metrics | measured

        order = None
        if parts > 1:
            shuffle = jax.vmap(lambda key: jax.random.permutation(key, size))
            order = shuffle(jax.random.split(key, epochs)).reshape(epochs * parts, -1)
        keys = jax.random.split(jax.random.fold_in(key, epochs), epochs * parts)
        start = state.weights, state.optimizer
        (weights, optimizer), metrics = jax.lax.scan(descend, start, (order, keys))
        return state._replace(weights=weights, optimizer=optimizer), jax.tree.map(jnp.mean, metrics)


def episode_ends(steps: Transition) -> Array:
    """Where the environment was reset."""
    return jnp.logical_or(steps.terminated, steps.truncated) if steps.done is None else steps.done


def join_time(x: Array) -> Array:
    """[T, E, ...] as [T * E, ...]."""
    return jnp.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
