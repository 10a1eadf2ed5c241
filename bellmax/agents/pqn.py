"""Q-learning from many workers, with no replay and no target network."""

from collections.abc import Mapping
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
from bellmax.agents.parts.memory import Memory
from bellmax.agents.parts.optimizers import Optimizer, RAdam
from bellmax.agents.rollout import RolloutAgent, RolloutLearner, episode_ends, join_time
from bellmax.agents.scoring import ScoringLearner, ScoringState
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Auto, Torso
from bellmax.networks.recurrent_value import Recalled
from bellmax.settings import setting
from bellmax.settings.base import MOST_ROWS
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Rollout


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
    loss_scale: float = setting(
        1.0, "Multiplies the loss; 2 gives the whole squared error.", above=0
    )
    explore: ActionRule = setting(EpsilonGreedy(), "How actions are chosen in training.")
    auxiliary: Auxiliary | None = setting(
        None, "A second loss on the torso's features.", role="objective"
    )
    memory: Memory | None = setting(
        None, "A recurrent layer. Minibatches then split environments.", role="network"
    )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        names = ("sequence_steps", "burn_in_steps", "correct_returns", "priority_from_max")
        reason = "is for a replay. pqn's sequences are its rollouts, of --agent.segment_steps."
        return {f"memory.{name}": reason for name in names}

    def bind(self, spec: Spec) -> "PQNLearner":
        return PQNLearner(self, spec)


class PQNLearner(ScoringLearner, RolloutLearner):
    """The pure functions of `PQN`."""

    agent: PQN

    def __init__(self, agent: PQN, spec: Spec) -> None:
        super().__init__(agent, spec)
        self.explore = agent.explore
        self.acts_greedily = agent.explore.is_greedy and not (self._layout.branches or agent.memory)

    def update(self, state: ScoringState, batch: Rollout, key: Array, steps: AnyArray) -> Update:
        agent, layout, seen = self.agent, self._layout, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        weights = self._observe(state.weights, seen)
        state, unit = state._replace(weights=weights), unit_of(weights)
        next_q = self._next_q(weights, batch)
        greedy = hide_illegal(*layout.rows(next_q, seen.next_mask)).argmax(axis=-1)
        next_value = layout.select(next_q, layout.index(greedy))
        if agent.cut_traces:  # A trace ends, and bootstraps, as at a time limit.
            next_action = jnp.roll(seen.action, -1, axis=0)
            explores = layout.select(next_q, next_action) < next_value
            seen = seen._replace(truncated=seen.truncated | explores)
        returns = self._returns(seen, agent.shape_reward(seen.reward) / unit, next_value)

        def loss(weights: Weights, data: tuple[Any, ...], key: Array) -> Objective:
            if self._recurrent:
                weights, data = self._unrolled(weights, data, key)
            obs, action, target, slots = data
            outputs, features, collections = self.network.apply(weights, obs, train_key=key)
            q = layout.select(layout.read(outputs[..., 0]), action)
            value = agent.loss_scale * losses.td_loss(q, target, kappa=None).mean()
            weights = weights._replace(collections=collections)
            objective = Objective(value, {"q": q.mean() * unit}, weights, self._of_torso(features))
            if not agent.auxiliary:
                return objective
            return self._auxiliary.add(objective, weights, self._windows(batch, slots), key)

        columns = seen.obs, seen.action, returns, jnp.arange(returns.size).reshape(returns.shape)
        data: tuple[Any, ...] = tuple(map(join_time, columns))
        if self._recurrent:
            data = batch.memory, *map(_swap_time, (episode_ends(batch.steps), *columns))
        passes = {"epochs": agent.epochs, "minibatches": agent.minibatches}
        return Update(*self._fit(state, loss, data, key, steps, **passes))

    def _next_q(self, weights: Weights, batch: Rollout) -> Array:
        """The values after each step, [T, E, W]. Row by row keeps the temporaries in the cache."""
        seen = batch.steps
        if not self._recurrent:
            return jax.lax.map(lambda obs: self._q(weights, obs), seen.next_obs)

        def one(memory: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            obs, next_obs, done = row
            memory = self.observe(weights, obs, memory)
            next_q = self._q(weights, next_obs, self.observe(weights, next_obs, memory))
            return self.forget(memory, done), next_q

        return jax.lax.scan(one, batch.memory, (seen.obs, seen.next_obs, episode_ends(seen)))[1]

    def _unrolled(
        self, weights: Weights, data: tuple[Any, ...], key: Array
    ) -> tuple[Weights, tuple[Any, ...]]:
        """Some environments' segments, [E, T, ...], as rows of `Recalled` observations."""
        assert self._recurrent
        memory, done, obs, *others = data[0], *map(_swap_time, data[1:])
        _, readings, collections = self._recurrent.unroll(weights, obs, memory, done, train_key=key)
        rows = Recalled(join_time(obs), readings, readings), *map(join_time, others)
        return weights._replace(collections=collections), rows

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        rows = hide_illegal(*self._layout.rows(self._q(weights, obs, memory), mask))
        return self._layout.index(self.agent.explore.choose(rows, key))

    def _q(self, weights: Weights, obs: Array, memory: Any = None) -> Array:
        """The values in the unit and the layout of learning."""
        if not self._layout.branches:
            return self.scores(weights, obs, memory=memory) / unit_of(weights)
        seen = self._recall(weights, obs, memory)
        return self._layout.read(self.network.apply(weights, seen).outputs[..., 0])

    def q_values(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        self.spec.require_listed("Values are given for")
        return self.scores(weights, obs, memory=memory) / self.agent.reward_scale


def _swap_time(x: Array) -> Array:
    return jnp.swapaxes(x, 0, 1)
