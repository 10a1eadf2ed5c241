"""How a value agent acts: its actor state, its actions, and the values that it reports."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.normalization import denormalized
from bellmax.agents.parts.heads import Evaluate
from bellmax.agents.parts.risk import Neutral
from bellmax.agents.streams import Stream
from bellmax.agents.value import members
from bellmax.agents.value.ensembles import Members
from bellmax.agents.value.q_function import Evaluation, QFunction
from bellmax.agents.value.sequences import Sequences
from bellmax.losses.actions import hide_illegal
from bellmax.networks.network import Weights


class ValuePolicy(QFunction):
    """The acting half of a `ValueLearner`.

    Its memory is a dict with an entry for each part that keeps one: the RNN state, the return so
    far for static CVaR, and in training the ensemble member that acts.
    """

    def initial_memory(self, num_envs: int) -> dict[str, Array] | None:
        entries = {part.owner: part.initial_memory(num_envs) for part in self.value_hooks}
        return {name: entry for name, entry in entries.items() if entry is not None} or None

    def initial_actor_state(self, num_envs: int) -> dict[str, Array] | None:
        memory = self.initial_memory(num_envs)
        if self.agent.ensemble:
            return (memory or {}) | {Members.owner: jnp.zeros(num_envs, jnp.int32)}
        return memory

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Any:
        if not self.agent.memory:
            return memory
        rnn_state = self.network.observe(weights, obs, memory[Sequences.owner])
        return memory | {Sequences.owner: rnn_state}

    def after_step(self, memory: Any, reward: Array, done: Array, key: Array) -> Any:
        return memory and {
            part.owner: part.after_step(self, memory[part.owner], reward, done, key)
            for part in self.value_hooks
            if part.owner in memory
        }

    def initial_extras(self, num_envs: int) -> dict[str, Array] | None:
        extras: dict[str, Array] = {}
        for part in self.value_hooks:
            extras |= part.initial_extras(num_envs)
        return extras or None

    def step_extras(
        self, previous: dict[str, Array], *, action: Array, reward: Array, memory: Any, key: Array
    ) -> dict[str, Array]:
        extras: dict[str, Array] = {}
        for part in self.value_hooks:
            extras |= part.step_extras(previous, (memory or {}).get(part.owner), key)
        return extras

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        inputs = self._inputs(weights, obs, memory)
        score_key = jax.random.fold_in(key, Stream.ACTING)

        def score(own: Weights) -> Array:
            evaluate = self.evaluate(own, inputs, score_key)
            scores = self.action_scores(evaluate, self.agent.risk, score_key)
            return self._policy_scores(evaluate, scores)

        if memory and Members.owner in memory:
            scores = members.for_chosen(score, weights, memory[Members.owner])
        else:
            scores = self.mean_over_members(score, weights)
        rows = hide_illegal(*self.layout.rows(scores, mask))
        return self.layout.join_actions(self.in_network_units(weights).explore.choose(rows, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        def score(evaluate: Evaluate) -> Array:
            scores = self.action_scores(evaluate, self.agent.risk, None)
            return self._policy_scores(evaluate, denormalized(weights, scores))

        return self.mean_over_members(self._reading(score, weights, obs, memory), weights)

    def q_values(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return self.mean_over_members(self._reading(self._q, weights, obs, memory), weights)

    def disagreement(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        if not self.agent.ensemble:
            return super().disagreement(weights, obs)
        return members.for_each(self._reading(self._q, weights, obs, memory), weights).std(axis=0)

    def quantiles(
        self, weights: Weights, obs: Array, levels: Array, *, memory: Any = None
    ) -> Array:
        self.spec.require_listed("Quantiles are given for")
        levels = jnp.broadcast_to(levels, (len(obs), len(levels)))

        def read(evaluate: Evaluate) -> Array:
            return jnp.swapaxes(self.agent.head.quantiles(evaluate, levels), 1, 2)

        scaled = self.mean_over_members(self._reading(read, weights, obs, memory), weights)
        return self.in_reward_units(weights, scaled)

    def mean_over_members(self, function: Callable[[Weights], Array], weights: Weights) -> Array:
        """Averages a function of one network's weights over the ensemble, if there is one."""
        if not self.agent.ensemble:
            return function(weights)
        return members.for_each(function, weights).mean(axis=0)

    def in_reward_units(self, weights: Weights, values: Array) -> Array:
        """Converts the network's returns to the environment's units of reward."""
        return denormalized(weights, values) / self.agent.reward_scale

    def _q(self, evaluate: Evaluate) -> Array:
        self.spec.require_listed("Values are given for")
        scaled = self.action_scores(evaluate, Neutral(), None)
        return self.in_reward_units(evaluate.weights, scaled)

    def _reading(
        self, read: Callable[[Evaluate], Array], weights: Weights, obs: Array, memory: Any
    ) -> Callable[[Weights], Array]:
        """Makes a function of one member's weights that `read`s the trained policy's network."""
        inputs = self._inputs(weights, obs, memory)
        return lambda own: read(Evaluation(self, own, inputs, self.policy_layout))

    def _inputs(self, weights: Weights, obs: Array, memory: Any) -> Any:
        for part in self.value_hooks:
            obs = part.acting_inputs(self, weights, obs, (memory or {}).get(part.owner))
        return obs

    def _policy_scores(self, evaluate: Evaluate, scores: Array) -> Array:
        for part in self.value_hooks:
            scores = part.policy_scores(self, evaluate, scores)
        return scores
