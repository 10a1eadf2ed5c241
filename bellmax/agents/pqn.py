"""Q-learning from many workers, with no replay and no target network."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import AdaptiveAgent, Update, Weights
from bellmax.agents.normalization import unit_of
from bellmax.agents.parts.auxiliary import Auxiliary, Objective
from bellmax.agents.parts.exploration import ActionRule, EpsilonGreedy
from bellmax.agents.parts.optimizers import Optimizer, RAdam
from bellmax.agents.rollout import RolloutAgent, RolloutLearner, join_time
from bellmax.agents.scoring import ScoringLearner, ScoringState
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Auto, Torso
from bellmax.settings import setting
from bellmax.settings.base import MOST_ROWS
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Rollout


class PQN(RolloutAgent, AdaptiveAgent, name="pqn"):
    """Replay-free Q-learning with LayerNorm and lambda-returns (Gallici et al., 2025).

    Each rollout's targets are Peng's Q(lambda) returns under the current weights,
    `G_t = r_t + gamma ((1 - lambda) max Q(s_t+1) + lambda G_t+1)`. A few passes of minibatches then
    descend `(G - Q)^2 / 2`. There is no target network (https://arxiv.org/abs/2407.04811).
    """

    torso: Torso = Auto(layer_norm=True)
    optimizer: Optimizer = RAdam()
    trace_lambda: float = 0.65
    epochs: int = setting(2, "Passes over each rollout.", at_least=1, at_most=MOST_ROWS)
    minibatches: int = setting(
        8, "Parts of a rollout per pass; lowered until they are of equal size.", at_least=1
    )
    cut_traces: bool = setting(
        False, "End each trace before an action that is not greedy, so that exploring adds no bias."
    )
    explore: ActionRule = setting(EpsilonGreedy(), "How actions are chosen in training.")
    auxiliary: Auxiliary | None = setting(None, "A second loss on the torso's features.")

    def bind(self, spec: Spec) -> "PQNLearner":
        return PQNLearner(self, spec)


class PQNLearner(ScoringLearner, RolloutLearner):
    """The pure functions of `PQN`."""

    agent: PQN

    def __init__(self, agent: PQN, spec: Spec) -> None:
        super().__init__(agent, spec)
        self.explore = agent.explore
        self.acts_greedily = agent.explore.is_greedy and not self._layout.branches

    def update(self, state: ScoringState, batch: Rollout, key: Array, steps: AnyArray) -> Update:
        agent, layout, seen = self.agent, self._layout, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        weights = self._observe(state.weights, seen)
        state, unit = state._replace(weights=weights), unit_of(weights)
        # Row by row, which keeps the temporaries in the cache.
        next_q = jax.lax.map(lambda obs: self._q(weights, obs), seen.next_obs)
        greedy = hide_illegal(*layout.rows(next_q, seen.next_mask)).argmax(axis=-1)
        next_value = layout.select(next_q, layout.index(greedy))
        if agent.cut_traces:  # A trace ends, and bootstraps, as at a time limit.
            next_action = jnp.roll(seen.action, -1, axis=0)
            explores = layout.select(next_q, next_action) < next_value
            seen = seen._replace(truncated=seen.truncated | explores)
        returns = self._returns(seen, agent.shape_reward(seen.reward) / unit, next_value)

        def loss(weights: Weights, data: tuple[Array, ...], key: Array) -> Objective:
            obs, action, target, slots = data
            outputs, features, collections = self.network.apply(weights, obs, train_key=key)
            q = layout.select(layout.read(outputs[..., 0]), action)
            value = losses.td_loss(q, target, kappa=None).mean()
            weights = weights._replace(collections=collections)
            objective = Objective(value, {"q": q.mean() * unit}, weights, features)
            if not agent.auxiliary:
                return objective
            return self._auxiliary.add(objective, weights, self._windows(batch, slots), key)

        data = *map(join_time, (seen.obs, seen.action, returns)), jnp.arange(returns.size)
        passes = {"epochs": agent.epochs, "minibatches": agent.minibatches}
        return Update(*self._fit(state, loss, data, key, steps, **passes))

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        rows = hide_illegal(*self._layout.rows(self._q(weights, obs), mask))
        return self._layout.index(self.agent.explore.choose(rows, key))

    def _q(self, weights: Weights, obs: Array) -> Array:
        """The values in the unit and the layout of learning."""
        if not self._layout.branches:
            return self.scores(weights, obs) / unit_of(weights)
        return self._layout.read(self.network.apply(weights, obs).outputs[..., 0])

    def q_values(self, weights: Weights, obs: Array) -> Array:
        self.spec.require_listed("Values are given for")
        return self.scores(weights, obs) / self.agent.reward_scale
