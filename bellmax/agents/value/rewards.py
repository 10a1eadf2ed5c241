"""Wrappers of the value update that change its rewards, its returns or their scale."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import merge_leading_axes
from bellmax.agents.composed import Objective
from bellmax.agents.normalization import (
    conversion,
    denormalized,
    has_clipped_penalties,
    normalized,
    unit_of,
    with_looser_clip,
)
from bellmax.agents.value.sequences import after_burn_in, n_step_sums, step_weights
from bellmax.agents.value_hooks import NetworkFn, ObjectiveFn, UpdateInputs, ValueHooks
from bellmax.errors import UserError
from bellmax.losses.actions import hide_illegal
from bellmax.losses.rescaling import unsquash
from bellmax.networks.network import Forward, Weights
from bellmax.spaces.steps import Batch, step_discounts

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.q_function import QFunction


class BonusRewards(ValueHooks):
    """Adds the parts' current exploration bonuses to every step that does not terminate."""

    def __init__(self, n_step: int) -> None:
        self._n_step = n_step

    def window_options(self) -> dict[str, Any]:
        return {"sequence_steps": self._n_step}

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        batch, steps = inputs.batch, inputs.batch.sequence
        if steps is None:
            raise UserError("A bonus needs `batch.sequence`, which this replay buffer leaves out.")
        bonus = learner.reward_bonus(inputs.online, steps.next_obs) * unit_of(inputs.online)
        bonus = jnp.where(steps.next_valid, bonus, 0)

        own = after_burn_in(learner, batch._replace(sequence=steps._replace(reward=bonus)))
        discounts = step_discounts(own, learner.agent.gamma, jnp)
        start = jnp.zeros((len(bonus), 1), int)
        sums, _ = n_step_sums(own.reward, discounts, start, start + self._n_step, self._n_step)
        steps = steps._replace(reward=steps.reward + bonus)
        batch = batch._replace(reward=batch.reward + sums[:, 0], sequence=steps)
        return inputs._replace(batch=batch)


class ShorterReturns(ValueHooks):
    """Cuts the n-step returns to one step once the run has passed `n_step_stop_steps`.

    It does so at once if there are huge penalties, which exploration would spread to good actions.
    """

    def window_options(self) -> dict[str, Any]:
        return {"sequence_steps": 1}

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        if (batch := inputs.batch).sequence is None:
            return inputs
        steps = after_burn_in(learner, batch)
        short = batch._replace(
            reward=steps.reward[:, 0],
            discount=step_discounts(steps, learner.agent.gamma, jnp)[:, 0],
            next_obs=steps.obs[:, 1],
            next_mask=None if steps.mask is None else steps.mask[:, 1],
        )
        is_late = learner.agent.is_past_n_step(inputs.steps) | has_clipped_penalties(inputs.online)
        batch = jax.tree.map(lambda a, b: a if a is b else jnp.where(is_late, a, b), short, batch)
        return inputs._replace(batch=batch)


class UpdateStatistics(ValueHooks):
    """Updates the running statistics of rewards and observations with the sampled batch."""

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        agent, batch = learner.agent, inputs.batch
        sample = batch.obs, batch.reward, batch.discount, batch.weight
        if agent.memory or (agent.shortens_returns and batch.sequence):
            # The length of their returns varies, so the statistics are of single steps.
            steps = after_burn_in(learner, batch)
            discount = step_discounts(steps, agent.gamma, jnp)
            sample = batch.obs, steps.reward[:, 0], discount[:, 0], batch.weight
            if agent.memory:
                weight = step_weights(steps, batch.weight)
                sample = merge_leading_axes((steps.obs[:, :-1], steps.reward, discount, weight))
        online = learner.normalizer.observe(inputs.online, *sample)
        is_greedy = functools.partial(_is_greedy, learner, online, batch, len(sample[1]))
        online = with_looser_clip(online, sample[1], sample[2], is_greedy)
        slow = inputs.slow._replace(scaler=online.scaler) if agent.target else online
        return inputs._replace(online=online, slow=slow)


def _is_greedy(learner: "ValueLearner", weights: Weights, batch: Batch, size: int) -> Array:
    """Marks the steps whose action is the greedy one. With an RNN, any of them might be."""
    if learner.agent.memory:
        return jnp.ones(size, bool)
    layout = learner.layout

    def scores(own: Weights) -> Array:
        return learner.action_scores(learner.evaluate(own, batch.obs), learner.agent.risk, None)

    rows = layout.rows(learner.mean_over_members(scores, weights), batch.mask)
    return layout.join_actions(hide_illegal(*rows).argmax(axis=-1)) == batch.action


class NormalizeRewards(ValueHooks):
    """Divides the rewards by the online network's unit.

    The target network keeps the unit that it was copied with, and the discounts convert from it.
    """

    def before_update(self, learner: "ValueLearner", inputs: UpdateInputs) -> UpdateInputs:
        batch, unit = inputs.batch, unit_of(inputs.online)
        steps = batch.sequence and batch.sequence._replace(reward=batch.sequence.reward / unit)
        discount = batch.discount * conversion(inputs.slow, inputs.online)
        reward = normalized(inputs.online, batch.reward, batch.discount)
        batch = batch._replace(reward=reward, discount=discount, sequence=steps)
        return inputs._replace(batch=batch)

    def wrap_objective(self, learner: "ValueLearner", objective: ObjectiveFn) -> ObjectiveFn:
        def logging_in_reward_units(weights: Weights, inputs: UpdateInputs) -> Objective:
            result = objective(weights, inputs)
            if "q" not in (metrics := result.metrics):
                return result
            return result._replace(metrics=metrics | {"q": denormalized(weights, metrics["q"])})

        return logging_in_reward_units


class RescaleValues(ValueHooks):
    """For value rescaling, converts the network's squashed outputs back to returns."""

    def wrap_network(self, learner: "QFunction", apply: NetworkFn) -> NetworkFn:
        def unsquashed(*args: Any, **options: Any) -> Forward:
            forward = apply(*args, **options)
            return forward._replace(outputs=unsquash(forward.outputs))

        return unsquashed
