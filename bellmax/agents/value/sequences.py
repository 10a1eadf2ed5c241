"""The wrapper that trains a recurrent value network on sequences (Kapturowski et al., 2019).

The replay buffer gives B sequences of T steps, each after its burn-in. The wrapper computes an
n-step transition for every step, runs both networks' RNNs over the sequences, and hands the B * T
transitions to the value update, which treats them as any other batch.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import Learner, merge_leading_axes
from bellmax.agents.composed import Objective
from bellmax.agents.parts.memory import Memory
from bellmax.agents.value_hooks import ObjectiveFn, UpdateInputs, ValueHooks
from bellmax.losses.actions import select
from bellmax.networks import Forward
from bellmax.networks.network import Weights
from bellmax.networks.recurrent_value import EncodedObs, RecurrentNetwork, TargetWeights
from bellmax.spaces.steps import Batch, StepSequence, step_discounts

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.policy import ValuePolicy

_DISCOUNT = "step_discount"  # Among a transition's extras: the discount of its first step.


class Sequences(ValueHooks):
    """Keeps the actor's RNN state, stores it beside each step, and unrolls the RNN in updates."""

    owner = "memory"
    changes_acting = True

    def __init__(self, memory: Memory, network: RecurrentNetwork) -> None:
        self._memory, self._network = memory, network
        self._burn_in, self._length = memory.burn_in_steps, memory.sequence_steps

    def initial_memory(self, num_envs: int) -> Array:
        return self._network.initial_state(num_envs)

    def acting_inputs(
        self, learner: "ValuePolicy", weights: Weights, obs: Array, memory: Array | None
    ) -> EncodedObs:
        return self._network.encode(weights, obs, memory)

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        return {self.owner: self.initial_memory(num_envs)}

    def step_extras(self, previous: dict[str, Array], memory: Any, key: Array) -> dict[str, Array]:
        return {self.owner: memory}

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        """Makes a transition for each step, [B, T], whose `obs` and `next_obs` are time indices.

        No return goes beyond its sequence. Padding repeats the last real step, with no weight.
        """
        agent, batch = learner.agent, inputs.batch
        steps = after_burn_in(learner, batch)
        n_step = jnp.where(agent.is_past_n_step(inputs.steps), 1, agent.n_step)
        count = steps.valid.sum(axis=1, keepdims=True)
        start = jnp.minimum(jnp.arange(self._length), count - 1)
        stop = jnp.minimum(start + n_step, count)
        discounts = step_discounts(steps, agent.gamma, jnp)
        reward, discount = n_step_sums(steps.reward, discounts, start, stop, agent.n_step)
        extras = {name: x for name, x in steps.extras.items() if name != self.owner}
        transitions = Batch(
            obs=start,
            action=_at(steps.action, start),
            reward=reward,
            discount=discount,
            next_obs=stop,
            mask=_at(steps.mask, start),
            next_mask=_at(steps.mask, stop),
            weight=step_weights(steps, batch.weight),
            sequence=batch.sequence,
            extras=_at(extras | {_DISCOUNT: discounts}, start),
            is_demo=jax.tree.map(lambda x: x[:, None].repeat(self._length, 1), batch.is_demo),
        )
        return inputs._replace(batch=transitions)

    def wrap_objective(self, learner: "ValueLearner", objective: ObjectiveFn) -> ObjectiveFn:
        def on_sequences(weights: Weights, inputs: UpdateInputs) -> Objective:
            batch = inputs.batch
            online = self._unroll(learner, weights, inputs, train=True)
            slow = self._unroll(learner, inputs.slow, inputs, train=False)
            obs = merge_leading_axes(jnp.swapaxes(batch.sequence.obs[:, self._burn_in :], 0, 1))

            def encoded(times: Array) -> EncodedObs:
                rows = times * len(times) + jnp.arange(len(times))[:, None]
                return EncodedObs(obs, online.features, slow.features, rows.ravel())

            rows = merge_leading_axes(batch._replace(sequence=self._steps_ahead(learner, batch)))
            rows = rows._replace(obs=encoded(batch.obs), next_obs=encoded(batch.next_obs))
            weights = weights._replace(collections=online.collections)
            result = objective(
                weights, inputs._replace(batch=rows, slow=TargetWeights(*inputs.slow))
            )
            return result._replace(errors=self._sequence_errors(result.errors, batch))

        return on_sequences

    def prepare_batch(self, learner: "ValueLearner", inputs: UpdateInputs, key: Array) -> Batch:
        """For `correct_returns`, adds back the regret of each later action in an n-step return."""
        agent, layout, rows = learner.agent, learner.layout, inputs.batch
        if not self._memory.correct_returns:
            return rows
        evaluate = learner.evaluate(inputs.slow, rows.obs)
        scores = learner.action_scores(evaluate, learner.target_risk, None)
        scores, legal = layout.rows(scores, rows.mask)
        policy, bonus = learner.in_network_units(inputs.slow).backup.policy(scores, legal)
        value = (policy * scores).sum(axis=1) + bonus
        regret = layout.total(value - select(scores, layout.split_actions(rows.action)))

        shape = (-1, self._length)
        regret, discounts = regret.reshape(shape), rows.extras[_DISCOUNT].reshape(shape)
        start, stop = (x.rows.reshape(shape) // len(regret) for x in (rows.obs, rows.next_obs))
        later, _ = n_step_sums(regret, discounts, start + 1, stop, agent.n_step)
        return rows._replace(reward=rows.reward + (discounts * later).ravel())

    def _unroll(
        self, learner: "ValueLearner", weights: Weights, inputs: UpdateInputs, *, train: bool
    ) -> Forward:
        """Runs the RNN from its stored state over a sequence. The burn-in gets no gradient."""
        steps, first = inputs.batch.sequence, self._burn_in
        obs = jnp.swapaxes(steps.obs, 0, 1)
        state = stored = jnp.asarray(steps.extras[self.owner][:, 0])
        if first:
            is_padding = ~jnp.asarray(steps.valid[:, :first]).T
            fixed = jax.lax.stop_gradient(weights)
            burnt = self._network.unroll(fixed, obs[:first], stored, is_padding, restart=stored)
            state = jnp.where(is_padding[-1, :, None], stored, burnt.outputs[-1])
        never = jnp.zeros((self._length + 1, len(stored)), bool)
        key = jax.random.fold_in(inputs.key, train)
        options = learner.call_options(key, augment=True, train=train)
        options.pop("rngs", None)  # Only the output layers are noisy.
        return self._network.unroll(weights, obs[first:], state, never, **options)

    def _steps_ahead(self, learner: "ValueLearner", batch: Batch) -> StepSequence | None:
        """Gives each transition the steps from its own on, [B, T, K], if a part asks for them."""
        length = max(part.window_options().get("sequence_steps", 0) for part in learner.hooks)
        if not length:
            return None
        steps, times = after_burn_in(learner, batch), batch.obs[..., None] + jnp.arange(length + 1)
        ahead = _at(steps._replace(obs=None, mask=None), times[..., :-1])
        valid = ahead.valid & (times[..., :-1] < self._length)
        return ahead._replace(
            obs=_at(steps.obs, times),
            mask=_at(steps.mask, times),
            reward=jnp.where(valid, ahead.reward, 0),
            terminated=ahead.terminated & valid,
            valid=valid,
        )

    def _sequence_errors(self, errors: Array, batch: Batch) -> Array:
        """Mixes the largest and the mean error of each sequence, for its priority."""
        sizes, share = jnp.abs(errors).reshape(-1, self._length), self._memory.priority_from_max
        mean = sizes.mean(axis=1, where=batch.sequence.valid[:, self._burn_in :])
        return share * sizes.max(axis=1) + (1 - share) * mean


def after_burn_in(learner: Learner, batch: Batch) -> StepSequence:
    """Returns the batch's sequences without their burn-in steps."""
    first = learner.window_options().get("burn_in_steps", 0)
    return jax.tree.map(lambda x: jnp.asarray(x)[:, first:], batch.sequence)


def step_weights(steps: StepSequence, weight: Array | None) -> Array:
    """Divides each sequence's importance weight among its valid steps, whose shares sum to T."""
    shares = steps.valid * steps.valid.shape[1] / steps.valid.sum(axis=1, keepdims=True)
    return shares if weight is None else shares * weight[:, None]


def n_step_sums(
    terms: Array, discounts: Array, start: Array, stop: Array, n_step: int
) -> tuple[Array, Array]:
    """Computes discounted sums of `terms` [B, T], from the times `start` up to `stop`, [B, S].

    Returns:
      The sums, and the products of their steps' `discounts`; both [B, S].
    """
    times = start[..., None] + jnp.arange(n_step)
    is_inside = times < stop[..., None]
    products = jnp.where(is_inside, _at(discounts, times), 1).cumprod(axis=-1)
    weights = jnp.concatenate([jnp.ones_like(products[..., :1]), products[..., :-1]], axis=-1)
    return (weights * _at(terms, times)).sum(axis=-1, where=is_inside), products[..., -1]


def with_plain_obs(batch: Batch) -> Batch:
    """Replaces a recurrent agent's `EncodedObs` by the packed observations."""
    if not isinstance(batch.obs, EncodedObs):
        return batch
    obs, next_obs = (encoded.pick(encoded.obs) for encoded in (batch.obs, batch.next_obs))
    return batch._replace(obs=obs, next_obs=next_obs)


def _at(tree: Any, times: Array) -> Any:
    """Indexes each sequence of arrays [B, T, ...] by its own `times`. Later ones give the last."""
    take = jax.vmap(lambda sequence, own: sequence.at[own].get(mode="clip"))
    return jax.tree.map(lambda column: take(column, times), tree)
