"""The update and the policy of the actor-critics."""

from typing import TYPE_CHECKING, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.actor_critic.prediction import NextObservationLoss
from bellmax.agents.actor_critic.readouts import make_readouts
from bellmax.agents.base import Update, Weights, merge_leading_axes
from bellmax.agents.branching import Branched
from bellmax.agents.composed import Objective
from bellmax.agents.hooks import TrainingPass
from bellmax.agents.rollout import MinibatchLearner, episode_ends, swap_time
from bellmax.agents.streams import Stream
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Forward
from bellmax.networks.recurrent import RecurrentCore
from bellmax.networks.value import check_action_rows
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Rollout, Transition

if TYPE_CHECKING:
    from bellmax.agents.actor_critic.agent import RecurrentAC


class ActorCriticState(NamedTuple):
    """The training state. `weights.params` has the keys `actor` and `critic`."""

    weights: Weights
    optimizer: optax.OptState
    entropy: Any


class Unrolled(NamedTuple):
    """The networks' results on a rollout.

    Attributes:
      logits: log pi, [T, E, A]. With branching, there is a row for each action dimension.
      values: V, [T, E].
      actor: the result of the actor's core, whose outputs the policy's readout takes.
      critic: the result of the critic's core.
      weights: the weights, with their collections as these calls left them.
    """

    logits: Array
    values: Array
    actor: Forward
    critic: Forward
    weights: Weights


class ActorCriticLearner(MinibatchLearner):
    """The pure functions of `RecurrentAC` and `RecurrentPPO`.

    The memory is the actor's RNN state, and a rollout's `carry` is the critic's. Collecting
    experience therefore needs only `actor_weights`.
    """

    agent: "RecurrentAC"
    learns_to_sample = True

    def __init__(self, agent: "RecurrentAC", spec: Spec) -> None:
        super().__init__(agent, spec)
        self._core = RecurrentCore(agent.torso, agent.memory, spec)
        self._policy, self._value = make_readouts(
            agent.torso.gives, agent.dense_size, self.layout.width
        )
        if agent.prediction_weight:
            self.hooks.append(NextObservationLoss())

    def init(self, key: Array) -> ActorCriticState:
        agent, keys = self.agent, jax.random.split(key, 5)
        core = self._core.init(keys[0], normalize=agent.normalize)
        x = self._core.step(core, self.blank_obs(), self.initial_memory(1)).outputs
        check_action_rows(agent.torso, x, self.layout.width)
        actor = {"core": _as_variables(core), "policy": self._policy.init(keys[1], x)}
        critic = {"value": self._value.init(keys[2], x)}
        weights = Weights({"actor": actor, "critic": critic}, core.scaler)
        weights = weights.with_collection("actor", core.collections)
        if not agent.shared:
            critic_core = self._core.init(keys[3])
            critic["core"] = _as_variables(critic_core)
            weights = weights.with_collection("critic", critic_core.collections)
        weights = self._with_variables_of_parts(weights, key)
        return ActorCriticState(weights, agent.optimizer.init(weights.params), agent.entropy.init())

    def update(
        self, state: ActorCriticState, batch: Rollout, key: Array, steps: AnyArray
    ) -> Update:
        agent, seen = self.agent, batch.steps
        chex.assert_rank([seen.action, seen.reward], 2)
        weights = self._update_normalization(state.weights, seen)
        before = self.unroll(weights, batch)
        greedy = self.layout.join_actions(before.logits.argmax(axis=-1))
        weights = self._loosen_clip(weights, seen, lambda: greedy)
        returns = self._lambda_returns(weights, seen, self._next_values(weights, seen, before))
        advantage = returns - before.values
        if agent.normalize_advantages:
            advantage = (advantage - advantage.mean()) / (advantage.std() + agent.advantage_eps)
        log_prob = batch.log_prob
        if log_prob is None:
            log_prob = self._log_prob(before.logits, seen.action)
        entropy_weight = agent.entropy.current(state.entropy, steps)

        def objective(weights: Weights, minibatch: Any, key: Array) -> Objective:
            (part, extras, *targets), (memory, carry) = swap_time(minibatch[0]), minibatch[1]
            rollout = Rollout(part, memory, carry, extras=extras)
            return self._objective(weights, rollout, key, entropy_weight, *targets)

        # The environments come first, so that a minibatch holds whole segments.
        by_step = seen, batch.extras, returns, advantage, log_prob
        data = swap_time(by_step), (batch.memory, batch.carry)
        state = state._replace(weights=weights)
        state, metrics = self._train_epochs(state, objective, data, key, steps, **agent.passes())
        state = state._replace(entropy=agent.entropy.adapt(state.entropy, metrics["entropy/mean"]))
        state = self._after_update(state, self._as_batch(batch), key, steps)
        carry = None
        if batch.carry is not None:
            carry = self.forget(before.critic.outputs[-1], episode_ends(seen)[-1])
        return Update(state, metrics | {"entropy/weight": entropy_weight}, carry=carry)

    def _objective(
        self,
        weights: Weights,
        rollout: Rollout,
        key: Array,
        entropy_weight: Array,
        returns: Array,
        advantage: Array,
        old_log_prob: Array,
    ) -> Objective:
        """Computes the value loss minus the policy objective and the entropy bonus."""
        now = self.unroll(weights, rollout, key)
        log_prob = self._log_prob(now.logits, rollout.steps.action)
        entropy = self.layout.total(losses.categorical_entropy(now.logits))
        value_loss = losses.td_loss(now.values, returns, kappa=None).mean()
        gain = self.agent.objective(log_prob, old_log_prob, advantage) + entropy_weight * entropy
        metrics = {
            "value_loss": value_loss,
            "entropy/min": entropy.min(),
            "entropy/mean": entropy.mean(),
            "entropy/max": entropy.max(),
            "log_prob/min": log_prob.min(),
            "log_prob/max": log_prob.max(),
        }
        weights, batch = now.weights, self._as_batch(rollout)
        inputs = merge_leading_axes(now.actor.outputs)
        current = TrainingPass(weights, weights, batch, now.actor.features, inputs)
        objective = Objective(value_loss - gain.mean(), metrics, weights)
        return self._add_extra_losses(objective, current, key)

    def unroll(self, weights: Weights, rollout: Rollout, key: Array | None = None) -> Unrolled:
        """Runs the actor and the critic over a rollout. A `key` makes it a training pass."""
        obs, done = rollout.steps.obs, episode_ends(rollout.steps)
        actor = self._run_core(weights, "actor", obs, rollout.memory, done, key)
        critic, after = actor, weights.with_collection("actor", actor.collections)
        if not self.agent.shared:
            key = None if key is None else jax.random.fold_in(key, Stream.CRITIC)
            critic = self._run_core(weights, "critic", obs, rollout.carry, done, key)
            after = after.with_collection("critic", critic.collections)
        logits = self._log_policy(self._read_policy(weights, actor.outputs), rollout.steps.mask)
        return Unrolled(logits, self._read_value(weights, critic.outputs), actor, critic, after)

    def _run_core(
        self,
        weights: Weights,
        owner: str,
        obs: Array,
        state: Array | None,
        done: Array | None = None,
        train_key: Array | None = None,
    ) -> Forward:
        """Runs the torso and the RNN of the `"actor"` or the `"critic"` over `obs`, [T, E, ...]."""
        if state is None and self.agent.memory:
            raise ValueError(f"The rollout lacks the {owner}'s starting RNN state.")
        params = weights.params[owner].get("core", {}).get("params", {})
        own = Weights(params, weights.scaler, weights.collection(owner))
        done = jnp.zeros(obs.shape[:2], bool) if done is None else done
        return self._core.unroll(own, obs, state, done, train_key=train_key)

    def _next_values(self, weights: Weights, seen: Transition, before: Unrolled) -> Array:
        """Computes V of each step's true next observation, which no step holds at a time limit."""
        owner = "actor" if self.agent.shared else "critic"
        state = merge_leading_axes(before.critic.outputs) if self.agent.memory else None
        x = self._run_core(weights, owner, merge_leading_axes(seen.next_obs)[None], state)
        return self._read_value(weights, x.outputs[0]).reshape(seen.reward.shape)

    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        state, key = self.initial_memory(len(obs)), key if train else None
        return self._run_core(weights, "actor", obs[None], state, None, key).features

    def _is_torso(self, path: list[str]) -> bool:
        return path[1] == "core"

    # Acting.

    def actor_weights(self, state: ActorCriticState) -> Weights:
        """Returns the weights that a separate collector needs for `observe` and `act`."""
        actor = Weights({"actor": state.weights.params["actor"]}, state.weights.scaler)
        return actor.with_collection("actor", state.weights.collection("actor"))

    def with_actor_weights(self, state: ActorCriticState, actor: Weights) -> ActorCriticState:
        """Puts weights from `actor_weights` back into a state."""
        params = state.weights.params | {"actor": actor.params["actor"]}
        chex.assert_trees_all_equal_shapes(params, state.weights.params)
        weights = state.weights._replace(params=params, scaler=actor.scaler)
        return state._replace(weights=weights.with_collection("actor", actor.collection("actor")))

    def initial_memory(self, num_envs: int) -> Array | None:
        return self._core.initial_state(num_envs)

    def initial_carry(self, num_envs: int) -> Array | None:
        return None if self.agent.shared else self.initial_memory(num_envs)

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Array | None:
        if memory is None:
            return None
        return self._run_core(weights, "actor", obs[None], memory).outputs[0]

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        logits = self._log_policy(self._policy_outputs(weights, obs, memory), mask)
        return self.layout.join_actions(losses.categorical_sample(logits, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return self.policy_layout.read(self._policy_outputs(weights, obs, memory))

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        self.spec.require_listed("Probabilities are given for")
        outputs, layout = self._policy_outputs(weights, obs, memory), self.layout
        if not isinstance(layout, Branched):
            return self._log_policy(outputs, mask)
        by_dimension = layout.columns(self._log_policy(outputs, None))
        return jax.nn.log_softmax(hide_illegal(layout.sums(by_dimension), mask))

    def _policy_outputs(self, weights: Weights, obs: Array, memory: Any) -> Array:
        if memory is not None:
            return self._read_policy(weights, memory)
        if self.agent.memory:
            raise ValueError("This agent needs memory=, as `observe` gives it for this `obs`.")
        core = self._run_core(weights, "actor", obs[None], None)
        return self._read_policy(weights, core.outputs[0])

    def _read_policy(self, weights: Weights, x: Array) -> Array:
        return jnp.asarray(self._policy.apply(weights.params["actor"]["policy"], x))

    def _read_value(self, weights: Weights, x: Array) -> Array:
        return jnp.asarray(self._value.apply(weights.params["critic"]["value"], x))[..., 0]

    def _log_policy(self, outputs: Array, mask: Array | None) -> Array:
        """Turns the policy's outputs, [..., B, W], into log-probabilities in the layout's rows."""
        flat = self.layout.read(outputs.reshape(-1, outputs.shape[-1]))
        scores, legal = self.layout.rows(flat.reshape(*outputs.shape[:-1], -1), mask)
        return losses.mixed_logits(scores, self.agent.epsilon, mask=legal)

    def _log_prob(self, logits: Array, action: Array) -> Array:
        return self.layout.total(
            losses.categorical_log_prob(logits, self.layout.split_actions(action))
        )


def _as_variables(core: Weights) -> dict[str, Any]:
    """Wraps a core's parameters in the form in which they are stored."""
    return {"params": core.params} if core.params else {}
