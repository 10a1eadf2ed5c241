"""The base of the agents that learn from fresh rollouts, without a replay buffer."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, Learner, Metrics, merge_leading_axes
from bellmax.agents.composed import ComposedLearner, Objective, RewardAgent
from bellmax.agents.normalization import normalized, with_looser_clip
from bellmax.hardware import sharding
from bellmax.networks.network import Weights
from bellmax.replay.device import DeviceSteps, Ring
from bellmax.replay.windows import Window
from bellmax.settings import setting
from bellmax.spaces import limits
from bellmax.spaces.steps import AnyArray, Rollout, Transition, step_discounts


class RolloutAgent(Agent):
    """An agent that learns from the latest steps of each environment, and then discards them.

    A subclass's `bind` returns a `RolloutLearner`.
    """

    segment_steps: int = setting(
        32,
        "The rollout length: steps of each environment per update.",
        at_least=1,
        at_most=limits.MOST_ROWS,
    )
    trace_lambda: float = setting(
        0.9,
        "GAE lambda, also used for lambda-returns. 0 gives one-step targets, 1 Monte Carlo "
        "returns.",
        at_least=0,
        at_most=1,
    )


class RolloutLearner(Learner):
    """The functions of a `RolloutAgent`. The batch of its `update` is a `Rollout`."""

    agent: RolloutAgent

    def initial_carry(self, num_envs: int) -> Any:
        """Returns the first rollout's `carry`, [E, ...], or None. Each update gives the next."""
        return None


class MinibatchAgent(RolloutAgent, RewardAgent):
    """The base of `pqn` and the actor-critics."""

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        names = ("sequence_steps", "burn_in_steps", "correct_returns", "priority_from_max")
        reason = "is for a replay buffer. This agent trains on rollouts of --agent.segment_steps."
        return {f"memory.{name}": reason for name in names}


class MinibatchLearner(ComposedLearner, RolloutLearner):
    """What `pqn` and the actor-critics share: lambda-returns, and epochs of minibatches."""

    agent: MinibatchAgent

    def _update_normalization(self, weights: Weights, steps: Transition) -> Weights:
        sample = merge_leading_axes((steps.obs, *self._rewards_and_discounts(steps)))
        return self.normalizer.observe(weights, *sample)

    def _loosen_clip(
        self, weights: Weights, steps: Transition, greedy_actions: Callable[[], Array]
    ) -> Weights:
        """Loosens the clip on penalties if the greedy actions, [T, E], meet them."""
        rewards = self._rewards_and_discounts(steps)
        return with_looser_clip(weights, *rewards, lambda: greedy_actions() == steps.action)

    def _rewards_and_discounts(self, steps: Transition) -> tuple[Array, Array]:
        return self.agent.shape_reward(steps.reward), step_discounts(steps, self.agent.gamma, jnp)

    def _lambda_returns(self, weights: Weights, steps: Transition, next_value: Array) -> Array:
        """Computes the targets, [T, E], in the network's unit and with any exploration bonus."""
        agent, bonus = self.agent, self.reward_bonus(weights, steps.next_obs)
        if agent.normalize_returns:
            reward = normalized(weights, *self._rewards_and_discounts(steps))
            reward = reward if bonus is None else reward + bonus
        else:
            reward = agent.shape_reward(steps.reward, bonus)
        return losses.lambda_returns(
            reward,
            next_value,
            steps.terminated,
            steps.truncated,
            gamma=agent.gamma if steps.discount is None else steps.discount,
            trace_lambda=agent.trace_lambda,
        )

    def _as_batch(self, rollout: Rollout, slots: Array | None = None) -> Any:
        """Turns a rollout's steps into a `Batch` for the hooks, or None if there are no hooks.

        Step t of environment e has the slot `t * E + e`. By default all are taken.
        """
        if not self.hooks:
            return None
        steps = rollout.steps
        slots = jnp.arange(steps.action.size) if slots is None else slots
        ring = Ring(steps._replace(done=episode_ends(steps) | steps.terminated), rollout.extras)
        return Window(**self.window_options()).gather(DeviceSteps(ring, len(steps.action)), slots)

    def _train_epochs(
        self,
        state: Any,
        objective_fn: Callable[[Weights, Any, Array], Objective],
        data: Any,
        key: Array,
        steps: AnyArray,
        *,
        epochs: int,
        minibatches: int,
    ) -> tuple[Any, Metrics]:
        """Minimizes `objective_fn(weights, minibatch, key)` on shuffled minibatches of `data`.

        `data` is split along its first axis. Returns the new state and the mean metrics.
        """
        data = jax.tree.map(jnp.asarray, data)
        size = len(jax.tree.leaves(data)[0])
        parts = max(count for count in range(1, min(minibatches, size) + 1) if size % count == 0)

        def descend(carry: tuple[Weights, Any], given: tuple[Any, Array]) -> tuple[Any, Metrics]:
            (weights, optimizer), (rows, own_key) = carry, given
            part = sharding.split(data if rows is None else jax.tree.map(lambda x: x[rows], data))

            def loss_fn(params: Any) -> tuple[Array, Objective]:
                objective = objective_fn(weights._replace(params=params), part, own_key)
                return objective.loss, objective

            grads, objective = jax.grad(loss_fn, has_aux=True)(weights.params)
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
    """Marks the steps after which the environment was reset."""
    return jnp.logical_or(steps.terminated, steps.truncated) if steps.done is None else steps.done


def swap_time(tree: Any) -> Any:
    """Swaps the first two axes of each array: [T, E, ...] becomes [E, T, ...], and back."""
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)
