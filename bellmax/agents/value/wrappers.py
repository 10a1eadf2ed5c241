"""Which wrappers a value agent's update needs, and in which order."""

from typing import TYPE_CHECKING

import jax

from bellmax.agents.value import rewards
from bellmax.agents.value.ensembles import Members
from bellmax.agents.value.priors import Priors
from bellmax.agents.value.sequences import Sequences
from bellmax.agents.value_hooks import ValueHooks

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner


def wrappers_for(learner: "ValueLearner") -> list[ValueHooks]:
    """Lists the wrappers, in the order in which their hooks are called. Plain DQN has none."""
    agent, wrappers = learner.agent, list[ValueHooks]()
    if agent.normalize_returns or (agent.normalize and agent.renormalize):
        wrappers.append(rewards.UpdateStatistics())
    if any(part.gives_bonus for part in learner.hooks):
        wrappers.append(rewards.BonusRewards(agent.n_step))
    if agent.memory:
        wrappers.append(Sequences(agent.memory, learner.network))
    elif agent.shortens_returns:
        wrappers.append(rewards.ShorterReturns())
    if agent.normalize_returns:
        wrappers.append(rewards.NormalizeRewards())
    if agent.rescale_values and not agent.head.gives_logits:
        wrappers.append(rewards.RescaleValues())
    if agent.ensemble:
        wrappers.append(Members(agent.ensemble))
        if agent.ensemble.prior_scale:
            wrappers.append(Priors(agent, learner.spec, learner.layout))
    return wrappers


def acts_greedily(learner: "ValueLearner") -> bool:
    """Returns whether `act` is a plain maximum of `scores`, which a loop can compute by itself."""
    agent = learner.agent
    draws_levels = jax.eval_shape(lambda: agent.head.levels("score", 1, None)) is not None
    changes_acting = any(part.changes_acting for part in learner.value_hooks)
    is_plain = not (agent.noise or draws_levels or changes_acting or learner.layout.branches)
    return is_plain and agent.explore.is_greedy
