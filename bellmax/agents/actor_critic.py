"""The recurrent actor-critic, with the plain policy gradient or PPO's clipped objective."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import Update, Weights
from bellmax.agents.parts.entropy import ConstantEntropy, Entropy
from bellmax.agents.parts.novelty import Novelty
from bellmax.agents.rollout import Metrics, RolloutAgent, RolloutLearner, join_time
from bellmax.networks import Auto, Torso, flat_features, unpack
from bellmax.networks.recurrent import Core, Readout
from bellmax.settings import setting
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Rollout, Transition


class RecurrentAC(RolloutAgent, name="recurrent_ac"):
    """An actor and a critic with a GRU each, and one gradient step per rollout."""

    on_policy = True

    torso: Torso = Auto(sizes=())
    reward_clip: float | None = 2.0
    memory_size: int | None = setting(512, "The GRU's size; none has no memory.", at_least=1)
    dense_size: int = setting(128, "The size of the dense layer after the GRU.", at_least=1)
    shared: bool = setting(False, "The critic reads the actor's torso and GRU.")
    epsilon: float = setting(
        0.0, "The share of a uniform choice in the policy.", at_least=0, at_most=1
    )
    negative_scale: float = setting(1.0, "Multiplies rewards below 0, after clipping.", at_least=0)
    normalize_advantages: bool = setting(False, "Standardise each rollout's advantages.")
    entropy: Entropy = setting(ConstantEntropy(), "The weight of the policy's entropy.")
    novelty: Novelty | None = setting(None, "A bonus for rare categories of observation.")
    prediction_weight: float = setting(
        0.0, "The weight of a head that predicts the next observation; 0 has none.", at_least=0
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
        """What the actor maximises at each step."""
        return log_prob * advantage


class RecurrentPPO(RecurrentAC, name="recurrent_ppo"):
    """The recurrent actor-critic with a clipped objective (Schulman et al., 2017)."""

    clip_ratio: float = setting(0.2, "How far from 1 the likelihood ratio may pay.", above=0)
    epochs: int = setting(4, "Passes over each rollout.", at_least=1)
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
    """What the network makes of a rollout: log pi [T, E, A], V [T, E], and features [T, E, F]."""

    logits: Array
    values: Array
    actor_features: Array
    critic_features: Array


class ActorCriticLearner(RolloutLearner):
    """The pure functions of `RecurrentAC` and `RecurrentPPO`.

    The memory is the actor's GRU state, and a rollout's `carry` is the critic's. Collecting
    therefore needs only `actor_weights`.
    """

    agent: RecurrentAC

    def __init__(self, agent: RecurrentAC, spec: Spec) -> None:
        self.agent, self.spec = agent, spec
        self._categories = agent.novelty.count(spec) if agent.novelty else None
        self._core = Core(agent.torso, agent.memory_size)
        self._policy = Readout(agent.dense_size, spec.num_actions, gain=0.01)
        self._value = Readout(agent.dense_size, 1)
        features = jax.eval_shape(lambda: flat_features(spec, self._blank_obs()))
        self._predictor = Readout(agent.dense_size, features.shape[1])

    def init(self, key: Array) -> ActorCriticState:
        agent, keys = self.agent, iter(jax.random.split(key, 5))
        inputs = *unpack(self.spec, self._blank_obs()), self.initial_memory(1), _no_ends(1)
        x, core = self._core.init_with_output(next(keys), *inputs)
        actor = {"core": core, "policy": self._policy.init(next(keys), x)}
        critic = {"value": self._value.init(next(keys), x)}
        if not agent.shared:
            critic["core"] = self._core.init(next(keys), *inputs)
        params: dict[str, Any] = {"actor": actor, "critic": critic}
        if agent.prediction_weight:
            x = self._with_action(jnp.asarray(x), jnp.zeros((1, 1), int))
            params["predictor"] = self._predictor.init(next(keys), x)
        return ActorCriticState(
            self._first_weights(params),
            agent.optimizer.init(params),
            agent.entropy.init(),
            jnp.zeros(self._categories) if self._categories else None,
        )

    def actor_weights(self, state: ActorCriticState) -> Weights:
        """All that a separate collector needs for `observe` and `act`."""
        return state.weights._replace(params={"actor": state.weights.params["actor"]})

    def with_actor_weights(self, state: ActorCriticState, actor: Weights) -> ActorCriticState:
        """Undoes `actor_weights`."""
        params = state.weights.params | {"actor": actor.params["actor"]}
        chex.assert_trees_all_equal_shapes(params, state.weights.params)
        return state._replace(weights=actor._replace(params=params))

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
        return losses.categorical_sample(self.logits(weights, obs, mask=mask, memory=memory), key)

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        if memory is None and self.agent.memory_size:
            raise ValueError("This agent needs memory=, as `observe` gives it for this `obs`.")
        x = self._step(weights, "actor", obs, None) if memory is None else memory
        return jnp.asarray(self._policy.apply(weights.params["actor"]["policy"], x))

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        scores = self.scores(weights, obs, memory=memory)
        return losses.mixed_logits(scores, self.agent.epsilon, mask=mask)

    def replay(self, weights: Weights, rollout: Rollout) -> Replayed:
        """Runs the actor and the critic over segments, from the states that preceded them."""
        seen, params = rollout.steps, weights.params
        actor = critic = self._unroll(weights, "actor", seen.obs, rollout.memory, _done(seen))
        if not self.agent.shared:
            critic = self._unroll(weights, "critic", seen.obs, rollout.carry, _done(seen))
        scores = jnp.asarray(self._policy.apply(params["actor"]["policy"], actor))
        logits = losses.mixed_logits(scores, self.agent.epsilon, mask=seen.mask)
        return Replayed(logits, self._values(weights, critic), actor, critic)

    def update(
        self, state: ActorCriticState, batch: Rollout, key: Array, steps: AnyArray
    ) -> Update:
        agent, weights, seen = self.agent, state.weights, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        before, bonus, metrics = self.replay(weights, batch), None, {}
        if agent.novelty and state.novelty is not None:
            reached = agent.novelty.categorize(self.spec, join_time(seen.next_obs), weights.scaler)
            bonus = agent.novelty.bonus(state.novelty, reached).reshape(seen.reward.shape)
            metrics["novelty/entropy"] = losses.categorical_entropy(state.novelty)
            metrics["novelty/bonus"] = bonus.mean()
            state = state._replace(novelty=agent.novelty.learn(state.novelty, reached))
        reward = agent.shape_reward(seen.reward, bonus)
        returns = self._returns(seen, reward, self._next_values(weights, seen, before))
        advantage = returns - before.values
        if agent.normalize_advantages:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        log_prob = batch.log_prob
        if log_prob is None:
            log_prob = losses.categorical_log_prob(before.logits, seen.action)
        entropy_weight = agent.entropy.current(state.entropy, steps)

        def loss(params: Any, data: Any) -> tuple[Array, Metrics]:
            part, *targets = _swap(data[0])
            rollout = Rollout(part, *data[1])
            return self._loss(weights._replace(params=params), rollout, entropy_weight, *targets)

        # With the environments first, so that a minibatch holds whole segments.
        data = _swap((seen, returns, advantage, log_prob)), (batch.memory, batch.carry)
        state, fitted = self._fit(state, loss, data, key, steps, **agent.passes())
        state = state._replace(entropy=agent.entropy.adapt(state.entropy, fitted["entropy/mean"]))
        carry = None
        if batch.carry is not None:
            carry = self.forget(before.critic_features[-1], _done(seen)[-1])
        return Update(state, metrics | fitted | {"entropy/weight": entropy_weight}, carry=carry)

    def _loss(
        self,
        weights: Weights,
        rollout: Rollout,
        entropy_weight: Array,
        returns: Array,
        advantage: Array,
        old_log_prob: Array,
    ) -> tuple[Array, Metrics]:
        agent, seen, now = self.agent, rollout.steps, self.replay(weights, rollout)
        log_prob = losses.categorical_log_prob(now.logits, seen.action)
        entropy = losses.categorical_entropy(now.logits)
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
        return total, metrics

    def _next_values(self, weights: Weights, seen: Transition, before: Replayed) -> Array:
        """V of each step's true successor, which at a time limit is in no later step."""
        owner = "actor" if self.agent.shared else "critic"
        memory = join_time(before.critic_features) if self.agent.memory_size else None
        x = self._step(weights, owner, join_time(seen.next_obs), memory)
        return self._values(weights, x).reshape(seen.reward.shape)

    def _values(self, weights: Weights, features: Array) -> Array:
        return jnp.asarray(self._value.apply(weights.params["critic"]["value"], features))[..., 0]

    def _unroll(self, weights: Weights, owner: str, obs: Array, memory: Any, done: Array) -> Array:
        if memory is None and self.agent.memory_size:
            raise ValueError(f"The rollout lacks the {owner}'s starting state.")
        inputs = unpack(self.spec, join_time(obs), weights.scaler)
        return jnp.asarray(self._core.apply(weights.params[owner]["core"], *inputs, memory, done))

    def _step(self, weights: Weights, owner: str, obs: Array, memory: Any) -> Array:
        return self._unroll(weights, owner, obs[None], memory, _no_ends(len(obs)))[0]

    def _with_action(self, features: Array, action: Array) -> Array:
        return jnp.concatenate([features, jax.nn.one_hot(action, self.spec.num_actions)], axis=-1)


def _done(steps: Transition) -> Array:
    return jnp.logical_or(steps.terminated, steps.truncated) if steps.done is None else steps.done


def _no_ends(num_envs: int) -> Array:
    return jnp.zeros((1, num_envs), bool)


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)
