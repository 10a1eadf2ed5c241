"""Losses on the action values besides the TD loss: a regularizer, and a demonstration margin."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import Metrics
from bellmax.agents.parts.heads.base import expect_shape
from bellmax.losses.conservative import large_margin
from bellmax.networks.network import Weights
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent
    from bellmax.agents.value.learner import ValueLearner


def add(
    learner: "ValueLearner",
    weights: Weights,
    losses: Array,
    metrics: Metrics,
    q: Array,
    batch: Batch,
) -> tuple[Array, Metrics]:
    """Adds the penalties on the action values `q` [B, A] to each step's loss, and logs them."""
    agent, layout = learner.in_network_units(weights), learner.layout
    (q, legal), action = layout.rows(q, batch.mask), layout.split_actions(batch.action)
    if agent.regularizer:
        # With a user's own alpha, this is the sum of the two losses on unscaled rewards.
        is_given = "regularizer.alpha" in learner.in_given_units
        unit = learner.reward_per_output(weights) if is_given else 1
        penalty = agent.regularizer.penalty(q * unit, action, legal)
        expect_shape(agent.regularizer, "a penalty for each step", penalty, (len(q),))
        penalty = layout.total(penalty) / unit**agent.head.loss_power
        metrics = metrics | {"td_loss": losses.mean(), "penalty": penalty.mean()}
        if agent.regularizer.alpha:
            losses += agent.regularizer.alpha * penalty
    if agent.demo_margin is not None and batch.is_demo is not None:
        shortfall = layout.total(large_margin(q, action, agent.demo_margin, mask=legal))
        shortfall = jnp.where(batch.is_demo, shortfall, 0)
        metrics = metrics | {"margin_loss": shortfall.mean()}
        losses += agent.demo_weight * shortfall
    return losses, metrics


def value_caveat(agent: "ValueAgent") -> str | None:
    """Says why a penalized agent's values are not expected returns."""
    if not (agent.regularizer and agent.regularizer.alpha):
        return None
    return (
        "These values are not plain expected returns: the penalty lowers those of actions that "
        "the data seldom takes. For a policy's worth, use `ope` or `evaluate`."
    )
