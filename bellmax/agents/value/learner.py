"""The update of every value-based agent.

`update`, `target` and `loss` are the whole algorithm. Reward normalization, recurrent sequences,
ensembles and the like are wrappers around it. Each has its own file, and `wrappers.py` lists them.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents.base import Metrics, ReplayLearner, Update
from bellmax.agents.composed import Objective
from bellmax.agents.hooks import TrainingPass
from bellmax.agents.parts.heads.base import Target, expect_shape
from bellmax.agents.parts.risk import Neutral
from bellmax.agents.parts.targets import TargetNetwork
from bellmax.agents.value import microbatches, penalties, wrappers
from bellmax.agents.value.policy import ValuePolicy
from bellmax.agents.value.priors import PRIORS, Priors
from bellmax.agents.value.sequences import with_plain_obs
from bellmax.agents.value_hooks import ObjectiveFn, UpdateInputs, ValueHooks
from bellmax.losses.rescaling import squash
from bellmax.networks.network import Weights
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
      agent: the hyperparameters, with every percentage of the run converted to steps.
      spec: the task.
      fast_paths: turns on optimizations that are correct only under three conditions: `act` and
        `scores` are not overridden, `loss` treats each transition separately, and no override needs
        to enumerate all combinations of a multi-dimensional action.
    """

    def __init__(self, agent: "ValueAgent", spec: Spec, *, fast_paths: bool = False) -> None:
        super().__init__(agent, spec, needs_list=agent.needs_action_list or not fast_paths)
        self.explore, self.sampling = agent.explore, agent.replay
        self.target_risk = agent.risk if agent.risk_in_target else Neutral()
        self.hooks = [*wrappers.wrappers_for(self), *self.hooks]
        self.value_hooks = [part for part in self.hooks if isinstance(part, ValueHooks)]
        self.has_ensemble = bool(agent.ensemble)
        self.reads_rewards = any(part.reads_rewards for part in self.value_hooks)
        self.normalizer.robust_rewards &= not self.reads_rewards  # Such a part needs true rewards.
        self.acts_greedily = fast_paths and wrappers.acts_greedily(self)
        self.value_caveat = penalties.value_caveat(agent)
        self._batch_gradients: microbatches.Gradients = self._gradients
        if fast_paths and spec.has_images:
            self._batch_gradients = partial(microbatches.accumulate, self, self._gradients)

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
        agent, steps = self.agent, jnp.asarray(steps, jnp.int32)

        # 1. Move the target network towards the online one.
        online = slow = state.weights
        if agent.target:
            params = agent.target.follow(state.target_params, online.params, state.steps, steps)
            state, slow = state._replace(target_params=params), online._replace(params=params)
            if online.collections:
                state, slow = _follow_collections(agent.target, state, slow, steps)

        # 2. Take a gradient step on the loss.
        inputs = UpdateInputs(online, slow, batch, key, steps)
        for part in self.value_hooks:
            inputs = part.before_update(self, inputs)
        grads, objective = self._batch_gradients(inputs)
        params, optimizer = agent.optimizer.step(online.params, grads, state.optimizer, steps)
        weights = objective.weights._replace(params=params)
        state = state._replace(weights=weights, optimizer=optimizer, steps=steps)
        if self.hooks:
            state = self._after_update(state, batch, key, steps)
        return Update(state, objective.metrics | {"loss": objective.loss}, objective.errors)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        """Computes the Bellman target of B n-step transitions. It gets no gradient.

        `slow` is the target network's weights, or the `online` ones if there is none.
        """
        for part in self.value_hooks:
            if (target := part.replace_target(self, online, batch)) is not None:
                return target
        head, layout = self.agent.head, self.layout
        choice_key, level_key, reward_key = jax.random.split(key, 3)

        # Choose the next action. Double Q-learning does so with the online network.
        next_q = chooser = self.evaluate(slow, batch.next_obs, level_key, augment=True)
        if self.agent.double:
            chooser = self.evaluate(online, batch.next_obs, choice_key, augment=True)
        scores = self.action_scores(chooser, self.target_risk, choice_key)
        scores, legal = layout.rows(scores, batch.next_mask)
        backup = self.in_network_units(chooser.weights).backup
        policy, bonus = backup.policy(scores, legal)
        expect_shape(backup, "a probability for each action", policy, scores.shape)
        expect_shape(backup, "a bonus for each step", bonus, (len(scores),))

        offset = batch.reward + batch.discount * layout.total(bonus)
        if backup.has_reward_term:
            offset += self._reward_term(online, slow, batch, reward_key)
        outputs = next_q(head.levels("target", len(batch.action), level_key))
        return Target(*layout.for_target(outputs, policy), offset, batch.discount)

    def loss(
        self, weights: Weights, batch: Batch, target: Target, outputs: Array, levels: Array | None
    ) -> tuple[Array, Array, Metrics]:
        """Returns the losses [B], the errors [B] that set priorities, and scalar metrics to log.

        `outputs` [B, A, N] are those of the online `weights` at `batch.obs`, in training mode, and
        for IQN at the quantile `levels` [B, N]. The update weights and averages the losses.
        """
        agent = self.in_network_units(weights)
        head, prediction = agent.head, self.layout.select(outputs, batch.action)
        metrics = {"q": head.mean(prediction[:, None]).mean()}
        if agent.rescale_values and not head.gives_logits:
            prediction, target = squash(prediction), Target.certain(squash(target.outcomes()))
        losses, errors = head.loss(prediction, target, levels)
        if agent.loss:
            losses = agent.loss(prediction, *head.fitted_to(target, levels))
            errors = losses if head.distributional else errors
        expect_shape(agent.loss or head, "a loss for each step", losses, batch.action.shape)
        expect_shape(head, "an error for each step", errors, batch.action.shape)
        if agent.regularizer or agent.demo_margin is not None:
            losses, metrics = penalties.add(
                self, weights, losses, metrics, head.mean(outputs), batch
            )
        return losses, errors, metrics | head.metrics(target)

    def _objective(self, weights: Weights, inputs: UpdateInputs) -> Objective:
        """Computes the mean loss of one network on B transitions."""
        online, slow, batch = inputs.online, inputs.slow, inputs.batch
        target_key, key = jax.random.split(inputs.key)
        for part in self.value_hooks:
            batch = part.prepare_batch(self, inputs._replace(batch=batch), part.own_key(key))

        target = self.target(online, slow, jax.lax.stop_gradient(batch), target_key)
        levels = self.agent.head.prediction_levels(self.evaluate(online, batch.obs), key)
        forward = self.evaluate(weights, batch.obs, key, augment=True).forward(levels, train=True)
        outputs = self.layout.read(forward.outputs)
        losses, errors, metrics = self.loss(weights, batch, target, outputs, levels)
        expect_shape(self.agent, "a loss for each step", losses, batch.action.shape)

        weights = weights._replace(collections=forward.collections)
        objective = Objective(batch.mean(losses) * self.agent.loss_scale, metrics, weights, errors)
        if not self.hooks:
            return objective
        sampled, features = with_plain_obs(inputs.batch), self._without_rnn(forward.features)
        current = TrainingPass(weights, slow, sampled, features, batch.obs, target)
        return self._add_extra_losses(objective, current, key)

    def _gradients(self, inputs: UpdateInputs) -> tuple[Any, Objective]:
        def loss_fn(params: Any) -> tuple[Array, Objective]:
            objective = objective_fn(inputs.online._replace(params=params), inputs)
            return objective.loss, objective

        objective_fn: ObjectiveFn = self._objective
        for part in reversed(self.value_hooks):
            objective_fn = part.wrap_objective(self, objective_fn)
        return jax.grad(loss_fn, has_aux=True)(inputs.online.params)

    def _reward_term(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Array:
        """Computes the backup's addition to the reward, such as Munchausen's log-policy."""
        weights = online if self.agent.backup.online_reward_term else slow
        backup, layout = self.in_network_units(weights).backup, self.layout
        q = self.evaluate(weights, batch.obs, key, augment=True)
        scores, legal = layout.rows(self.action_scores(q, self.target_risk, key), batch.mask)
        return layout.total(backup.reward_term(scores, layout.split_actions(batch.action), legal))

    def window_options(self) -> dict[str, Any]:
        options = super().window_options() | {"n_step": self.agent.n_step}
        return options | (self.agent.memory.window_options if self.agent.memory else {})

    def calibrate(self, state: ValueState, obs: Array) -> ValueState:
        state = super().calibrate(state, obs)
        for part in self.hooks:
            if isinstance(part, Priors) and state.weights.scaler is not None:
                state = state._replace(weights=part.calibrate(state.weights, obs))
        return state


def _follow_collections(
    target: TargetNetwork, state: ValueState, slow: Weights, steps: Array
) -> tuple[ValueState, Weights]:
    """Updates the target network's non-trainable variables, except for the fixed priors."""
    online = state.weights.with_collection(PRIORS, None).collections
    if online is None:
        return state, slow
    moved = target.follow(state.target_collections, online, state.steps, steps)
    # An integer counter has no running average, so it is copied.
    moved = jax.tree.map(lambda new, now: new if new.dtype == now.dtype else now, moved, online)
    slow = slow._replace(collections=slow.collections | moved)
    return state._replace(target_collections=moved), slow
