"""The update of every value-based agent.

`update`, `target` and `loss` are the whole algorithm. Reward normalization, recurrent sequences,
ensembles and the like wrap it from files of their own, which `wrappers.py` lists.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents.base import Metrics, ReplayLearner, Update, expect_shape
from bellmax.agents.composed import Objective
from bellmax.agents.hooks import TrainingPass
from bellmax.agents.normalization import unit_of
from bellmax.agents.parts.heads import Target
from bellmax.agents.value import microbatches, penalties, wrappers
from bellmax.agents.value.policy import ValuePolicy
from bellmax.agents.value.priors import PRIORS
from bellmax.agents.value_hooks import ObjectiveFn, UpdateInputs
from bellmax.losses.rescaling import squash
from bellmax.networks.network import Weights
from bellmax.networks.recurrent_value import EncodedObs, TargetWeights
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent


class ValueState(NamedTuple):
    """The training state. `steps` is the run's step count at the last update."""

    weights: Weights
    target_params: Any
    optimizer: optax.OptState
    steps: Array
    target_collections: Any = None


class ValueLearner(ValuePolicy, ReplayLearner):
    """The pure functions of a `ValueAgent`.

    To change the algorithm, override `target` or `loss`, and return the subclass from your agent's
    `bind`. All parts still apply.

    Args:
      agent: the settings, with every span in steps.
      spec: the task.
      fast_paths: allows speed-ups that are right only if `act` and `scores` are not overridden,
        `loss` treats each step separately, and no override needs a list of all composite actions.
    """

    def __init__(self, agent: "ValueAgent", spec: Spec, *, fast_paths: bool = False) -> None:
        super().__init__(agent, spec, needs_list=agent.needs_action_list or not fast_paths)
        self.explore, self.sampling = agent.explore, agent.replay
        self.hooks = [*wrappers.wrappers_for(self), *self.hooks]
        self.has_ensemble = bool(agent.ensemble)
        self.reads_rewards = any(part.reads_rewards for part in self.value_hooks)
        self.acts_greedily = fast_paths and wrappers.acts_greedily(self)
        self.value_caveat = penalties.value_caveat(agent)
        self._may_use_microbatches = fast_paths and spec.has_images

    def init(self, key: Array) -> ValueState:
        weights = self._fresh_weights(key)
        optimizer = self.agent.optimizer.init(weights.params)
        state = ValueState(weights, None, optimizer, jnp.zeros((), jnp.int32))
        if not self.agent.target:
            return state
        params, _, collections = jax.tree.map(jnp.copy, weights.with_collection(PRIORS, None))
        return state._replace(target_params=params, target_collections=collections)

    def update(self, state: ValueState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch), 1)
        steps = jnp.asarray(steps, jnp.int32)

        # 1. Move the target network towards the online one.
        slow = state.weights
        if self.agent.target:
            slow = self._next_target_network(state, steps)
            state = state._replace(target_params=slow.params, target_collections=slow.collections)
            slow = slow.with_collection(PRIORS, state.weights.collection(PRIORS))

        # 2. Let the wrappers prepare the batch.
        inputs = UpdateInputs(state.weights, slow, batch, key, steps)
        for part in self.value_hooks:
            inputs = part.before_update(self, inputs)

        # 3. Take a gradient step on the loss.
        if self._may_use_microbatches:
            grads, objective = microbatches.accumulate(self, self._gradients, inputs)
        else:
            grads, objective = self._gradients(inputs)
        params, optimizer = self.agent.optimizer.step(
            state.weights.params, grads, state.optimizer, steps
        )
        weights = objective.weights._replace(params=params)
        state = state._replace(weights=weights, optimizer=optimizer, steps=steps)
        state = self._after_update(state, batch, key, steps)
        return Update(state, objective.metrics | {"loss": objective.loss}, objective.errors)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        """Computes the Bellman target, which gets no gradient.

        Args:
          online: the weights that are being trained.
          slow: the target network's weights, or the online ones if there is none.
          batch: B n-step transitions.
          key: a random key for quantile levels, noise and augmentation.
        """
        for part in self.value_hooks:
            if (target := part.replace_target(self, online, batch)) is not None:
                return target
        head, backup, layout = self.agent.head, self.agent.backup, self.layout
        choice_key, level_key, reward_key = jax.random.split(key, 3)

        # Choose the next action. Double Q-learning does so with the online network.
        next_q = chooser = self.evaluate(slow, batch.next_obs, level_key, augment=True)
        if self.agent.double:
            chooser = self.evaluate(online, batch.next_obs, choice_key, augment=True)
        scores = self.agent.target_risk.action_scores(head, chooser, choice_key)
        scores, legal = layout.rows(scores, batch.next_mask)
        policy, bonus = backup.policy(scores, legal)
        expect_shape(backup, "a probability for each action", policy, scores.shape)
        expect_shape(backup, "a bonus for each step", bonus, (len(scores),))

        offset = batch.reward + batch.discount * layout.total(bonus)
        if backup.has_reward_term:  # Munchausen adds the log-policy to the reward.
            weights = online if backup.online_reward_term else slow
            current_q = self.evaluate(weights, batch.obs, reward_key, augment=True)
            scores = self.agent.target_risk.action_scores(head, current_q, reward_key)
            scores, legal = layout.rows(scores, batch.mask)
            offset += layout.total(backup.reward_term(scores, layout.digits(batch.action), legal))

        outputs = next_q(head.levels("target", len(batch.action), level_key))
        return Target(*layout.under(outputs, policy), offset, batch.discount)

    def loss(
        self, weights: Weights, batch: Batch, target: Target, outputs: Array, levels: Array | None
    ) -> tuple[Array, Array, Metrics]:
        """Computes each step's loss: the head's, plus any regularizer and demonstration margin.

        Args:
          weights: the online weights, whose parameters get the gradient.
          batch: B n-step transitions.
          target: what `target` returned.
          outputs: the online network's outputs at `batch.obs`, in training mode, [B, A, N].
          levels: for IQN, the quantile levels of those outputs, [B, N]; otherwise None.

        Returns:
          The losses, [B], which the update weights and averages; the errors that set the
          priorities, [B]; and scalar metrics to log.
        """
        agent, head = self.agent, self.agent.head
        prediction = self.layout.select(outputs, batch.action)
        metrics = {"q": head.mean(prediction[:, None]).mean() * unit_of(weights)}
        if agent.rescales:
            prediction, target = squash(prediction), Target.certain(squash(target.outcomes()))
        losses, errors = head.loss(prediction, target, levels)
        if agent.loss:
            losses = agent.loss(prediction, *head.fitted_to(target, levels))
            errors = losses if head.distributional else errors
        expect_shape(agent.loss or head, "a loss for each step", losses, batch.action.shape)
        expect_shape(head, "an error for each step", errors, batch.action.shape)
        if agent.regularizer or agent.demo_margin:
            losses, metrics = penalties.add(self, losses, metrics, head.mean(outputs), batch)
        return losses, errors, metrics | head.metrics(target)

    def _objective(self, weights: Weights, inputs: UpdateInputs) -> Objective:
        """Computes the mean loss of one network on B transitions."""
        sampled, (target_key, key) = inputs.batch, jax.random.split(inputs.key)
        for part in self.value_hooks:
            inputs = inputs._replace(batch=part.prepare_batch(self, inputs, part.own_key(key)))
        online, slow, batch = inputs[:3]

        target = self.target(online, slow, jax.lax.stop_gradient(batch), target_key)
        levels = self.agent.head.prediction_levels(self.evaluate(online, batch.obs), key)
        forward = self.forward(weights, batch.obs, levels, key, augment=True, train=True)
        outputs = self.layout.read(forward.outputs)
        losses, errors, metrics = self.loss(weights, batch, target, outputs, levels)
        expect_shape(self.agent, "a loss for each step", losses, batch.action.shape)

        weights = weights._replace(collections=forward.collections)
        objective = Objective(batch.mean(losses) * self.agent.loss_scale, metrics, weights, errors)
        features = self._without_rnn(forward.features)
        current = TrainingPass(weights, slow, _with_plain_obs(sampled), features, batch.obs, target)
        return self._add_extra_losses(objective, current, key)

    def _gradients(self, inputs: UpdateInputs) -> tuple[Any, Objective]:
        """Differentiates `_objective`, inside the wrappers for sequences and ensembles."""
        objective_fn: ObjectiveFn = self._objective
        for part in reversed(self.value_hooks):
            objective_fn = part.wrap_objective(self, objective_fn)
        inputs = inputs._replace(slow=TargetWeights(*inputs.slow))

        def loss_fn(params: Any) -> tuple[Array, Objective]:
            objective = objective_fn(inputs.online._replace(params=params), inputs)
            return objective.loss, objective

        return jax.grad(loss_fn, has_aux=True)(inputs.online.params)

    def _next_target_network(self, state: ValueState, steps: Array) -> Weights:
        """Moves the target network's parameters and collections. Priors never change."""
        assert self.agent.target
        online, follow = state.weights.with_collection(PRIORS, None), self.agent.target.follow
        params = follow(state.target_params, online.params, state.steps, steps)
        collections = online.collections
        if collections is not None:
            followed = follow(state.target_collections, collections, state.steps, steps)
            # An integer counter has no running average, so it is copied.
            collections = jax.tree.map(
                lambda slow, now: slow if slow.dtype == now.dtype else now, followed, collections
            )
        return Weights(params, online.scaler, collections)

    def window_options(self) -> dict[str, Any]:
        options = super().window_options() | {"n_step": self.agent.n_step}
        return options | (self.agent.memory.window_options if self.agent.memory else {})

    def calibrate(self, state: ValueState, obs: Array) -> ValueState:
        state = super().calibrate(state, obs)
        if self._priors and state.weights.scaler is not None:
            state = state._replace(weights=self._priors.calibrate(state.weights, obs))
        return state


def _with_plain_obs(batch: Batch) -> Batch:
    """Replaces a recurrent agent's `EncodedObs` by the packed observations."""
    if not isinstance(batch.obs, EncodedObs):
        return batch
    obs, next_obs = (encoded.pick(encoded.obs) for encoded in (batch.obs, batch.next_obs))
    return batch._replace(obs=obs, next_obs=next_obs)
