"""Q-learning from many parallel environments, with no replay buffer and no target network."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import Update, Weights, merge_leading_axes, zero_where
from bellmax.agents.composed import Objective
from bellmax.agents.exploration import ActionRule, EpsilonGreedy
from bellmax.agents.hooks import TrainingPass
from bellmax.agents.network_learner import NetworkLearner, NetworkState
from bellmax.agents.normalization import denormalized
from bellmax.agents.optimizers import Optimizer, RAdam
from bellmax.agents.parts.memory import Memory
from bellmax.agents.rollout import MinibatchAgent, MinibatchLearner, episode_ends, swap_time
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Auto, Torso
from bellmax.networks.recurrent_value import EncodedObs
from bellmax.settings import setting
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Rollout


class PQN(MinibatchAgent, name="pqn"):
    """Replay-free Q-learning with LayerNorm and lambda-returns (Gallici et al., 2025).

    Each rollout's targets are Peng's Q(lambda) returns under the current weights,
    `G_t = r_t + gamma ((1 - lambda) max Q(s_t+1) + lambda G_t+1)`. A few passes of minibatches then
    descend `(G - Q)^2 / 2`. There is no target network (https://arxiv.org/abs/2407.04811).
    """

    torso: Torso = Auto(layer_norm=True)
    optimizer: Optimizer = RAdam()
    trace_lambda: float = 0.65
    epochs: int = setting(
        2, "The number of epochs over each rollout.", at_least=1, at_most=limits.MOST_EPOCHS
    )
    minibatches: int = setting(
        8,
        "The number of minibatches per epoch. It is lowered until they are of equal size.",
        at_least=1,
    )
    cut_traces: bool = setting(
        False,
        "Watkins's Q(lambda): cut each trace at an exploratory action, which removes its bias.",
    )
    loss_scale: float = setting(
        1.0, "Multiplies the TD loss. 2 turns half the squared error into the MSE.", above=0
    )
    explore: ActionRule = setting(
        EpsilonGreedy(), "The exploration rule, which chooses actions in training."
    )
    memory: Memory | None = setting(
        None,
        "A recurrent layer (RNN). Each minibatch then holds whole environments' rollouts.",
        role="network",
    )

    def bind(self, spec: Spec) -> "PQNLearner":
        return PQNLearner(self, spec)


class PQNLearner(NetworkLearner, MinibatchLearner):
    """The pure functions of `PQN`. With a recurrent layer, its memory is the RNN state."""

    agent: PQN

    def __init__(self, agent: PQN, spec: Spec) -> None:
        super().__init__(agent, spec)
        self._make_network(agent.memory)
        self.explore = agent.explore
        self.acts_greedily = agent.explore.is_greedy and not (self.layout.branches or agent.memory)

    def update(self, state: NetworkState, batch: Rollout, key: Array, steps: AnyArray) -> Update:
        agent, seen = self.agent, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        weights = self._update_normalization(state.weights, seen)
        state = state._replace(
            weights=self._loosen_clip(
                weights, seen, lambda: self._greedy(self._unrolled_q(weights, batch)[0], seen.mask)
            )
        )
        returns = self._targets(state.weights, batch)

        def objective(weights: Weights, minibatch: tuple[Any, ...], key: Array) -> Objective:
            if agent.memory:
                weights, minibatch = self._unroll(weights, minibatch, key)
            obs, action, target, slots = minibatch
            outputs, features, collections = self.network.apply(weights, obs, train_key=key)
            q = self.layout.select(self.layout.read(outputs[..., 0]), action)
            loss = agent.loss_scale * losses.td_loss(q, target, kappa=None).mean()
            weights = weights._replace(collections=collections)
            metrics = {"q": denormalized(weights, q.mean())}
            features = self._without_rnn(features)
            current = TrainingPass(weights, weights, self._as_batch(batch, slots), features)
            return self._add_extra_losses(Objective(loss, metrics, weights), current, key)

        columns = seen.obs, seen.action, returns, jnp.arange(returns.size).reshape(returns.shape)
        data = merge_leading_axes(columns)
        if agent.memory:  # A minibatch then holds the whole segments of some environments.
            data = batch.memory, *swap_time((episode_ends(seen), *columns))
        state, metrics = self._train_epochs(
            state, objective, data, key, steps, epochs=agent.epochs, minibatches=agent.minibatches
        )
        return Update(self._after_update(state, self._as_batch(batch), key, steps), metrics)

    def _targets(self, weights: Weights, batch: Rollout) -> Array:
        """Computes the Q(lambda) returns, [T, E]."""
        layout, seen = self.layout, batch.steps
        _, next_q = self._unrolled_q(weights, batch)
        next_value = layout.select(next_q, self._greedy(next_q, seen.next_mask))
        if self.agent.cut_traces:  # The trace ends and bootstraps, as it does at a time limit.
            next_action = jnp.roll(seen.action, -1, axis=0)
            explores = layout.select(next_q, next_action) < next_value
            seen = seen._replace(truncated=seen.truncated | explores)
        return self._lambda_returns(weights, seen, next_value)

    def _greedy(self, q: Array, mask: Array | None) -> Array:
        return self.layout.join_actions(hide_illegal(*self.layout.rows(q, mask)).argmax(axis=-1))

    def _unrolled_q(self, weights: Weights, batch: Rollout) -> tuple[Array, Array]:
        """Computes Q before and after each step, [T, E, W]. XLA drops the one that is not used.

        It takes one time step at a time, to stay in the cache.
        """

        def one_step(memory: Any, step: tuple[Array, ...]) -> tuple[Array, Any]:
            obs, next_obs, done = step
            memory = self.observe(weights, obs, memory)
            next_q = self._q(weights, next_obs, self.observe(weights, next_obs, memory))
            return zero_where(done, memory), (self._q(weights, obs, memory), next_q)

        by_step = batch.steps.obs, batch.steps.next_obs, episode_ends(batch.steps)
        return jax.lax.scan(one_step, batch.memory, by_step)[1]

    def _unroll(
        self, weights: Weights, segments: tuple[Any, ...], key: Array
    ) -> tuple[Weights, tuple[Any, ...]]:
        """Runs the RNN over segments [E, T, ...], and flattens them to rows of `EncodedObs`."""
        memory, (done, obs, *others) = segments[0], swap_time(segments[1:])
        _, encodings, collections = self.network.unroll(weights, obs, memory, done, train_key=key)
        rows = (
            EncodedObs(merge_leading_axes(obs), encodings, encodings),
            *merge_leading_axes(others),
        )
        return weights._replace(collections=collections), rows

    def initial_memory(self, num_envs: int) -> Array | None:
        return self.network.initial_state(num_envs) if self.agent.memory else None

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Array | None:
        return self.network.observe(weights, obs, memory) if self.agent.memory else None

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        rows = hide_illegal(*self.layout.rows(self._q(weights, obs, memory), mask))
        return self.layout.join_actions(self.in_network_units(weights).explore.choose(rows, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return denormalized(weights, self.policy_layout.read(self._outputs(weights, obs, memory)))

    def q_values(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        self.spec.require_listed("Values are given for")
        return self.scores(weights, obs, memory=memory) / self.agent.reward_scale

    def _q(self, weights: Weights, obs: Array, memory: Any) -> Array:
        """Returns the action values in the unit and the layout that training uses."""
        return self.layout.read(self._outputs(weights, obs, memory))

    def _outputs(self, weights: Weights, obs: Array, memory: Any) -> Array:
        inputs = self.network.encode(weights, obs, memory) if self.agent.memory else obs
        return self.network.apply(weights, inputs).outputs[..., 0]
