"""Which wrappers a value agent's update needs, and in which order."""

from typing import TYPE_CHECKING

import jax

from bellmax.agents.value.ensembles import Members
from bellmax.agents.value.returns import BonusRewards, ShorterReturns
from bellmax.agents.value.sequences import Sequences
from bellmax.agents.value.units import NormalizeRewards, UpdateStatistics
from bellmax.agents.value_hooks import ValueHooks

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner


def wrappers_for(learner: "ValueLearner") -> list[ValueHooks]:
    """Lists the wrappers, outermost first. Plain DQN has none."""
    agent, wrappers = learner.agent, list[ValueHooks]()
    if agent.normalize_returns or (agent.normalize and agent.renormalize):
        wrappers.append(UpdateStatistics())
    if any(part.gives_bonus for part in learner.hooks):
        wrappers.append(BonusRewards(agent.n_step))
    if agent.memory:
        wrappers.append(Sequences(agent.memory, learner.network))
    elif agent.shortens_returns:
        wrappers.append(ShorterReturns())
    if agent.normalize_returns:
        wrappers.append(NormalizeRewards())
    if agent.ensemble:
        wrappers.append(Members(agent.ensemble))
    return wrappers


def acts_greedily(learner: "ValueLearner") -> bool:
    """Returns whether `act` is a plain maximum of `scores`, which a loop can compute by itself."""
    agent = learner.agent
    draws_levels = jax.eval_shape(lambda: agent.head.levels("score", 1, None)) is not None
    changes_acting = any(part.changes_acting for part in learner.value_hooks)
    is_plain = not (agent.noise or draws_levels or changes_acting or learner.layout.branches)
    return is_plain and agent.explore.is_greedy
