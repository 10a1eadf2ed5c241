"""The recurrent actor-critic, with the plain policy gradient or PPO's clipped objective."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import AdaptiveAgent, Update, Weights
from bellmax.agents.branching import Branched, layouts
from bellmax.agents.normalization import unit_of
from bellmax.agents.parts.auxiliary import Auxiliary, AuxiliaryLoss, Objective
from bellmax.agents.parts.entropy import ConstantEntropy, Entropy
from bellmax.agents.parts.novelty import Novelty
from bellmax.agents.rollout import RolloutAgent, RolloutLearner, episode_ends, join_time
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Auto, Forward, Network, Torso, flat_features
from bellmax.networks.network import own_collections, with_own_collections
from bellmax.networks.recurrent import Core, Readout
from bellmax.settings import setting
from bellmax.settings.base import MOST_ROWS
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Rollout, Transition


class RecurrentAC(RolloutAgent, AdaptiveAgent, name="recurrent_ac"):
    """An actor and a critic with a GRU each, and one gradient step per rollout.

    With lambda-returns G and advantages `A = G - V`, it descends the mean of
    `(G - V)^2 / 2 - A log pi(a) - c H(pi)`, where c is the entropy's weight. Gradients flow
    through the whole segment, from the memory that preceded it.
    """

    on_policy = True

    torso: Torso = Auto(sizes=())
    reward_clip: float | None = 2.0
    memory_size: int | None = setting(
        512, "The GRU's size; none has no memory.", at_least=1, at_most=MOST_ROWS, role="network"
    )
    dense_size: int = setting(
        128,
        "The size of the dense layer after the GRU.",
        at_least=1,
        at_most=MOST_ROWS,
        role="network",
    )
    shared: bool = setting(False, "The critic reads the actor's torso and GRU.", role="network")
    epsilon: float = setting(
        0.0, "The share of a uniform choice in the policy.", at_least=0, at_most=1
    )
    negative_scale: float = setting(
        1.0, "Multiplies rewards below 0, after clipping.", at_least=0, role="network"
    )
    normalize_advantages: bool = setting(False, "Standardise each rollout's advantages.")
    entropy: Entropy = setting(ConstantEntropy(), "The weight of the policy's entropy.")
    novelty: Novelty | None = setting(None, "A bonus for rare categories of observation.")
    prediction_weight: float = setting(
        0.0,
        "The weight of a head that predicts the next observation; 0 has none.",
        at_least=0,
        role="objective",
    )
    auxiliary: Auxiliary | None = setting(
        None, "A second loss on the actor's torso's features.", role="objective"
    )

    def bind(self, spec: Spec) -> "ActorCriticLearner":
        return ActorCriticLearner(self, spec)

    def shape_reward(self, reward: AnyArray, bonus: AnyArray = None) -> AnyArray:
        reward = super().shape_reward(reward, bonus)
        return jnp.where(reward < 0, self.negative_scale * reward, reward)

    def passes(self) -> dict[str, int]:
        """The `epochs` and `minibatches` of an update."""
        return {"epochs": 1, "minibatches": 1}

    def objective(self, log_prob: Array, old_log_prob: Array, advantage: Array) -> Array:
        """What the actor maximises at each step.

        Args:
          log_prob: of the action taken, under the weights that are being trained, [T, E].
          old_log_prob: the same when it was taken, without a gradient, [T, E].
          advantage: its return less the critic's value, without a gradient, [T, E].

        Returns:
          The objective, [T, E].
        """
        return log_prob * advantage


class RecurrentPPO(RecurrentAC, name="recurrent_ppo"):
    """The recurrent actor-critic with a clipped objective (Schulman et al., 2017).

    The actor maximises `min(r A, clip(r, 1 - c, 1 + c) A)`, where r is the action's probability
    over what it was when it was taken, for several passes over each rollout
    (https://arxiv.org/abs/1707.06347).
    """

    clip_ratio: float = setting(0.2, "How far from 1 the likelihood ratio may pay.", above=0)
    epochs: int = setting(4, "Passes over each rollout.", at_least=1, at_most=MOST_ROWS)
    minibatches: int = setting(
        4, "Groups of environments per pass; lowered until they are of equal size.", at_least=1
    )

    def passes(self) -> dict[str, int]:
        return {"epochs": self.epochs, "minibatches": self.minibatches}

    def objective(self, log_prob: Array, old_log_prob: Array, advantage: Array) -> Array:
        ratio = jnp.exp(log_prob - old_log_prob)
        return losses.clipped_objective(ratio, advantage, self.clip_ratio)


class ActorCriticState(NamedTuple):
    """`weights.params` has the keys `actor` and `critic`; `novelty` is that model's logits."""

    weights: Weights
    optimizer: optax.OptState
    entropy: Any
    novelty: Array | None


class Replayed(NamedTuple):
    """What the network makes of a rollout.

    Attributes:
      logits: log pi, [T, E, A]; with branching, a row for each part of each action.
      values: V, [T, E].
      actor_features: what the policy's layers read, [T, E, H].
      critic_features: what the value's layers read, [T, E, H].
      torso_features: the actor's, before its GRU, [T * E, F].
      collections: those of the weights afterwards.
    """

    logits: Array
    values: Array
    actor_features: Array
    critic_features: Array
    torso_features: Array
    collections: Any


class ActorCriticLearner(RolloutLearner):
    """The pure functions of `RecurrentAC` and `RecurrentPPO`.

    The memory is the actor's GRU state, and a rollout's `carry` is the critic's. Collecting
    therefore needs only `actor_weights`.
    """

    agent: RecurrentAC

    def __init__(self, agent: RecurrentAC, spec: Spec) -> None:
        self.agent, self.spec = agent, spec
        self._categories = agent.novelty.count(spec) if agent.novelty else None
        self._core = Network(Core(agent.torso, agent.memory_size), spec)
        self._auxiliary = AuxiliaryLoss(agent.auxiliary, spec, self._features)
        self._layout, self._shown = layouts(agent, spec)
        self._policy = Readout(agent.dense_size, self._layout.width, gain=0.01)
        self._value = Readout(agent.dense_size, 1)
        features = jax.eval_shape(lambda: flat_features(spec, self._blank_obs()))
        self._predictor = Readout(agent.dense_size, features.shape[1])

    def window_options(self) -> dict[str, Any]:
        return super().window_options() | self._auxiliary.window_options

    def init(self, key: Array) -> ActorCriticState:
        agent, keys = self.agent, iter(jax.random.split(key, 5))
        start = self.initial_memory(1), _no_ends(1)
        core = self._core.init(next(keys), *start, normalize=agent.normalize)
        x = self._core.apply(core, self._blank_obs(), *start).outputs
        actor = {"core": _as_variables(core.params), "policy": self._policy.init(next(keys), x)}
        critic = {"value": self._value.init(next(keys), x)}
        collections = with_own_collections(None, "actor", core.collections)
        if not agent.shared:
            critic_core = self._core.init(next(keys), *start)
            critic["core"] = _as_variables(critic_core.params)
            collections = with_own_collections(collections, "critic", critic_core.collections)
        params: dict[str, Any] = {"actor": actor, "critic": critic}
        if agent.prediction_weight:
            x = self._with_action(x, jnp.zeros((1, 1), int))
            params["predictor"] = self._predictor.init(next(keys), x)
        weights = Weights(params, core.scaler, collections)
        weights = self._auxiliary.init(weights, key, self.window_options(), self.initial_extras(1))
        weights = self._normalizer.init(weights)
        return ActorCriticState(
            weights,
            agent.optimizer.init(weights.params),
            agent.entropy.init(),
            jnp.zeros(self._categories) if self._categories else None,
        )

    def actor_weights(self, state: ActorCriticState) -> Weights:
        """All that a separate collector needs for `observe` and `act`."""
        params, scaler, collections = state.weights
        own = own_collections(collections, "actor")
        return Weights({"actor": params["actor"]}, scaler, own and {"actor": own})

    def with_actor_weights(self, state: ActorCriticState, actor: Weights) -> ActorCriticState:
        """Undoes `actor_weights`."""
        params = state.weights.params | {"actor": actor.params["actor"]}
        chex.assert_trees_all_equal_shapes(params, state.weights.params)
        collections = with_own_collections(
            state.weights.collections, "actor", own_collections(actor.collections, "actor")
        )
        return state._replace(weights=Weights(params, actor.scaler, collections))

    def initial_memory(self, num_envs: int) -> Array | None:
        size = self.agent.memory_size
        return jnp.zeros((num_envs, size)) if size else None

    def initial_carry(self, num_envs: int) -> Array | None:
        return None if self.agent.shared else self.initial_memory(num_envs)

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Array | None:
        return None if memory is None else self._step(weights, "actor", obs, memory)

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        if not isinstance(self._layout, Branched):
            return losses.categorical_sample(
                self.logits(weights, obs, mask=mask, memory=memory), key
            )
        logits = self._mixed(self._outputs(weights, obs, memory), mask)
        return self._layout.index(losses.categorical_sample(logits, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return self._shown.read(self._outputs(weights, obs, memory))

    def _outputs(self, weights: Weights, obs: Array, memory: Any) -> Array:
        if memory is None and self.agent.memory_size:
            raise ValueError("This agent needs memory=, as `observe` gives it for this `obs`.")
        x = self._step(weights, "actor", obs, None) if memory is None else memory
        return jnp.asarray(self._policy.apply(weights.params["actor"]["policy"], x))

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        self.spec.require_listed("Probabilities are given for")
        if isinstance(layout := self._layout, Branched):
            by_part = layout.columns(self._mixed(self._outputs(weights, obs, memory), None))
            return jax.nn.log_softmax(hide_illegal(layout.sums(by_part), mask))
        scores = self.scores(weights, obs, memory=memory)
        return losses.mixed_logits(scores, self.agent.epsilon, mask=mask)

    def _mixed(self, outputs: Array, mask: Array | None) -> Array:
        """The log-probabilities of the layout's rows, from the policy's outputs, [..., B, W]."""
        flat = self._layout.read(outputs.reshape(-1, outputs.shape[-1]))
        scores, legal = self._layout.rows(flat.reshape(*outputs.shape[:-1], -1), mask)
        return losses.mixed_logits(scores, self.agent.epsilon, mask=legal)

    def _log_prob(self, logits: Array, action: Array) -> Array:
        return self._layout.total(losses.categorical_log_prob(logits, self._layout.digits(action)))

    def replay(
        self, weights: Weights, rollout: Rollout, train_key: Array | None = None
    ) -> Replayed:
        """Runs the actor and the critic over segments, from the states that preceded them."""
        seen, done = rollout.steps, episode_ends(rollout.steps)
        actor = critic = self._unroll(weights, "actor", seen.obs, rollout.memory, done, train_key)
        collections = with_own_collections(weights.collections, "actor", actor.collections)
        if not self.agent.shared:
            own_key = None if train_key is None else jax.random.fold_in(train_key, 2)
            critic = self._unroll(weights, "critic", seen.obs, rollout.carry, done, own_key)
            collections = with_own_collections(collections, "critic", critic.collections)
        scores = jnp.asarray(self._policy.apply(weights.params["actor"]["policy"], actor.outputs))
        logits = self._mixed(scores, seen.mask)
        values = self._values(weights, critic.outputs)
        return Replayed(logits, values, actor.outputs, critic.outputs, actor.features, collections)

    def update(
        self, state: ActorCriticState, batch: Rollout, key: Array, steps: AnyArray
    ) -> Update:
        agent, seen = self.agent, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        weights = self._observe(state.weights, seen)
        state = state._replace(weights=weights)
        before, bonus, metrics = self.replay(weights, batch), None, {}
        if agent.novelty and state.novelty is not None:
            reached = agent.novelty.categorize(self.spec, join_time(seen.next_obs), weights.scaler)
            bonus = agent.novelty.bonus(state.novelty, reached).reshape(seen.reward.shape)
            metrics["novelty/entropy"] = losses.categorical_entropy(state.novelty)
            metrics["novelty/bonus"] = bonus.mean()
            state = state._replace(novelty=agent.novelty.learn(state.novelty, reached))
        reward = self._reward(weights, seen.reward, bonus)
        returns = self._returns(seen, reward, self._next_values(weights, seen, before))
        advantage = returns - before.values
        if agent.normalize_advantages:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        log_prob = batch.log_prob
        if log_prob is None:
            log_prob = self._log_prob(before.logits, seen.action)
        entropy_weight = agent.entropy.current(state.entropy, steps)

        def loss(weights: Weights, data: Any, key: Array) -> Objective:
            (part, extras, *targets), (memory, carry) = _swap(data[0]), data[1]
            rollout = Rollout(part, memory, carry, extras=extras)
            return self._loss(weights, rollout, key, entropy_weight, *targets)

        # With the environments first, so that a minibatch holds whole segments.
        by_step = seen, batch.extras, returns, advantage, log_prob
        data = _swap(by_step), (batch.memory, batch.carry)
        state, fitted = self._fit(state, loss, data, key, steps, **agent.passes())
        state = state._replace(entropy=agent.entropy.adapt(state.entropy, fitted["entropy/mean"]))
        carry = None
        if batch.carry is not None:
            carry = self.forget(before.critic_features[-1], episode_ends(seen)[-1])
        return Update(state, metrics | fitted | {"entropy/weight": entropy_weight}, carry=carry)

    def _reward(self, weights: Weights, raw: Array, bonus: Array | None) -> Array:
        """What the critic learns from. The bonus is in its unit."""
        if not self.agent.normalize_returns:
            return self.agent.shape_reward(raw, bonus)
        reward = self.agent.shape_reward(raw) / unit_of(weights)
        return reward if bonus is None else reward + bonus

    def _loss(
        self,
        weights: Weights,
        rollout: Rollout,
        key: Array,
        entropy_weight: Array,
        returns: Array,
        advantage: Array,
        old_log_prob: Array,
    ) -> Objective:
        agent, seen, now = self.agent, rollout.steps, self.replay(weights, rollout, key)
        log_prob = self._log_prob(now.logits, seen.action)
        entropy = self._layout.total(losses.categorical_entropy(now.logits))
        value_loss = losses.td_loss(now.values, returns, kappa=None).mean()
        gain = agent.objective(log_prob, old_log_prob, advantage) + entropy_weight * entropy
        total = value_loss - gain.mean()
        metrics = {
            "value_loss": value_loss,
            "entropy/min": entropy.min(),
            "entropy/mean": entropy.mean(),
            "entropy/max": entropy.max(),
            "log_prob/min": log_prob.min(),
            "log_prob/max": log_prob.max(),
        }
        if agent.prediction_weight:
            x = join_time(self._with_action(now.actor_features, seen.action))
            guess = jnp.asarray(self._predictor.apply(weights.params["predictor"], x))
            actual = flat_features(self.spec, join_time(seen.next_obs), weights.scaler)
            metrics["prediction_loss"] = losses.td_loss(guess, actual, kappa=None).mean()
            total += agent.prediction_weight * metrics["prediction_loss"]
        weights = weights._replace(collections=now.collections)
        objective = Objective(total, metrics, weights, now.torso_features)
        if not agent.auxiliary:
            return objective
        steps = self._windows(rollout, jnp.arange(seen.action.size))
        return self._auxiliary.add(objective, weights, steps, key)

    def _next_values(self, weights: Weights, seen: Transition, before: Replayed) -> Array:
        """V of each step's true successor, which at a time limit is in no later step."""
        owner = "actor" if self.agent.shared else "critic"
        memory = join_time(before.critic_features) if self.agent.memory_size else None
        x = self._step(weights, owner, join_time(seen.next_obs), memory)
        return self._values(weights, x).reshape(seen.reward.shape)

    def _values(self, weights: Weights, features: Array) -> Array:
        return jnp.asarray(self._value.apply(weights.params["critic"]["value"], features))[..., 0]

    def _unroll(
        self,
        weights: Weights,
        owner: str,
        obs: Array,
        memory: Any,
        done: Array,
        train_key: Array | None = None,
    ) -> Forward:
        """The torso and GRU of the actor or the critic, on `obs` [T, E, ...]."""
        if memory is None and self.agent.memory_size:
            raise ValueError(f"The rollout lacks the {owner}'s starting state.")
        params = weights.params[owner].get("core", {}).get("params", {})
        core = Weights(params, weights.scaler, own_collections(weights.collections, owner))
        return self._core.apply(core, join_time(obs), memory, done, train_key=train_key)

    def _step(self, weights: Weights, owner: str, obs: Array, memory: Any) -> Array:
        return self._unroll(weights, owner, obs[None], memory, _no_ends(len(obs))).outputs[0]

    def _features(self, weights: Weights, obs: Array, key: Array, train: bool) -> Array:
        memory, done = self.initial_memory(len(obs)), _no_ends(len(obs))
        train_key = key if train else None
        return self._unroll(weights, "actor", obs[None], memory, done, train_key).features

    def _with_action(self, features: Array, action: Array) -> Array:
        return jnp.concatenate([features, self._layout.one_hot(action)], axis=-1)


def _as_variables(params: Any) -> dict[str, Any]:
    """The form in which a core's parameters are saved."""
    return {"params": params} if params else {}


def _no_ends(num_envs: int) -> Array:
    return jnp.zeros((1, num_envs), bool)


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)
