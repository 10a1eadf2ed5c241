"""The one update behind every value-based agent."""

from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents.base import Metrics, ReplayLearner, Update
from bellmax.agents.normalization import INPUTS, REWARDS, conversion, denormalized, unit_of
from bellmax.agents.parts.auxiliary import AuxiliaryLoss, Objective
from bellmax.agents.parts.heads import Categorical, Head, Target
from bellmax.agents.parts.risk import Neutral, StaticCVaR
from bellmax.agents.value import members, microbatches
from bellmax.agents.value.functions import ValueFunctions
from bellmax.agents.value.priors import PRIORS, with_priors_of, without_priors
from bellmax.agents.value.sequences import STORED, Sequences
from bellmax.errors import UserError
from bellmax.losses.actions import select
from bellmax.losses.conservative import large_margin
from bellmax.losses.rescaling import squash
from bellmax.networks.layers import POWER_ITERATION
from bellmax.networks.network import Weights, own_collections
from bellmax.networks.recurrent_value import TargetWeights, plain_obs
from bellmax.networks.torsos import ModuleTorso
from bellmax.replay.sampling import is_built_in
from bellmax.settings import Part
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch

_PRIORS = 8  # Folded into the key of the first weights.
_MEMBER_WEIGHTS = "member_weights"  # Among a step's extras.

# The scalar to descend; with the metrics, the network's collections, and the errors.
_Result: TypeAlias = tuple[Array, tuple[Metrics, Any, Array]]


class ValueState(NamedTuple):
    """All that learning needs. `steps` is the run's step count at the last update."""

    weights: Weights
    target_params: Any
    optimizer: optax.OptState
    steps: Array
    target_collections: Any = None


class ValueLearner(ValueFunctions, ReplayLearner):
    """The pure functions of a `ValueAgent`.

    An update moves the target network, computes `target`, runs the online network once in training
    mode, and descends `loss` plus any auxiliary loss. To change a step, override its method, and
    return the subclass from your agent's `bind`.

    Args:
      agent: the settings, with every span in steps.
      spec: the task.

    Attributes:
      network: the torso and the output layers.
    """

    _imitates = False

    def __init__(self, agent: Any, spec: Spec) -> None:
        if isinstance(agent.risk, StaticCVaR) and not self.reads_rewards:
            raise UserError(
                f"{agent.choice_name} has a learner of its own, which static_cvar would replace. "
                "Use --agent.risk=cvar."
            )
        if agent.imitation and not self._imitates:
            raise UserError(
                f"{agent.choice_name} has a learner of its own, which --agent.imitation would "
                "replace. Remove it."
            )
        self.agent, self.spec = agent, spec
        self.explore, self.sampling = agent.explore, agent.replay
        self._build(needs_list=self._needs_list())
        self._sequences = None
        if self._recurrent:
            self._sequences = Sequences(agent.memory, self._recurrent, agent.gamma)
        self._auxiliary = AuxiliaryLoss(agent.auxiliary, spec, self._features)
        if agent.regularizer and agent.regularizer.alpha:
            self.value_caveat = (
                "These values are not plain expected returns: the penalty lowers those of actions "
                "that the data seldom takes. For a policy's worth, use `ope` or `evaluate`."
            )
        has_stop = agent.n_step > 1 and agent.n_step_stop_steps is not None
        self._shortens = has_stop and is_built_in(agent.replay)
        is_random = agent.noise or agent.ensemble or type(agent.head).levels is not Head.levels
        has_own_act = type(self).act is not ValueLearner.act
        has_own_scores = type(self).scores is not ValueLearner.scores
        self.acts_greedily = agent.explore.is_greedy and not (
            is_random or has_own_act or has_own_scores or self._layout.branches or agent.memory
        )

    def window_options(self) -> dict[str, Any]:
        own = {"n_step": self.agent.n_step} | ({"sequence_steps": 1} if self._shortens else {})
        if self._sequences:
            own = self._sequences.window_options
        return super().window_options() | own | self._auxiliary.window_options

    def initial_extras(self, num_envs: int) -> dict[str, Array] | None:
        extras = {STORED: self._recurrent.blank(num_envs)} if self._recurrent else {}
        if self.num_members:
            extras[_MEMBER_WEIGHTS] = jnp.zeros((num_envs, self.num_members))
        return extras or None

    def step_extras(
        self, previous: dict[str, Array], *, action: Array, reward: Array, memory: Any, key: Array
    ) -> dict[str, Array]:
        extras = {STORED: memory[:, : self._recurrent.size]} if self._recurrent else {}
        if self.num_members:
            extras[_MEMBER_WEIGHTS] = self.agent.ensemble.weights(key, len(action))
        return extras

    def init(self, key: Array) -> ValueState:
        agent, weights = self.agent, self._fresh_weights(key)
        target_params = target_collections = None
        if agent.target:
            target_params = jax.tree.map(jnp.copy, weights.params)
            target_collections = jax.tree.map(jnp.copy, without_priors(weights.collections))
        optimizer, steps = agent.optimizer.init(weights.params), jnp.zeros((), jnp.int32)
        return ValueState(weights, target_params, optimizer, steps, target_collections)

    def calibrate(self, state: ValueState, obs: Array) -> ValueState:
        state = super().calibrate(state, obs)
        if self._priors and state.weights.scaler is not None:
            state = state._replace(weights=self._priors.calibrate(state.weights, obs))
        return state

    def update(self, state: ValueState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch), 1)
        steps = jnp.asarray(steps, jnp.int32)
        batch, single_steps = self._windows(batch, steps)
        online = slow = self._normalizer.observe(state.weights, *single_steps)
        if self.agent.target:
            slow = self._follow(state, steps)
            state = state._replace(target_params=slow.params, target_collections=slow.collections)
            slow = Weights(slow.params, online.scaler, with_priors_of(online, slow.collections))
        batch, slow = self._normalized(batch, online, slow), TargetWeights(*slow)

        def gradients(batch: Batch, key: Array) -> tuple[Any, Array]:
            def objective(params: Any) -> _Result:
                return self._on_batch(online._replace(params=params), online, slow, batch, key)

            grads, (metrics, collections, errors) = jax.grad(objective, has_aux=True)(online.params)
            return (grads, metrics, without_priors(collections)), errors

        parts = self._count_microbatches(online, batch)
        means, errors = microbatches.average(gradients, batch, key, parts=parts)
        grads, metrics, collections = means
        if "q" in metrics:
            metrics["q"] = denormalized(online, metrics["q"])
        params, optimizer = self.agent.optimizer.step(online.params, grads, state.optimizer, steps)
        weights = online._replace(params=params, collections=with_priors_of(online, collections))
        state = state._replace(weights=weights, optimizer=optimizer, steps=steps)
        return Update(state, metrics, errors)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        """What the batch's predictions are fitted to. It is computed outside the gradient.

        Args:
          online: the weights that are being trained.
          slow: the target network's, or the same if there is none.
          batch: B windows.
          key: for quantile levels, noise and augmentation.
        """
        agent, layout, size = self.agent, self._layout, len(batch.action)
        choice_key, level_key, reward_key = jax.random.split(key, 3)
        risk = agent.risk if agent.risk_in_target else Neutral()
        after = chooser = self._evaluate(slow, batch.next_obs, level_key, augment=True)
        if agent.double:
            chooser = self._evaluate(online, batch.next_obs, choice_key, augment=True)
        scores, legal = layout.rows(self._scores(chooser, size, choice_key, risk), batch.next_mask)
        policy, bonus = agent.backup.policy(scores, legal)
        _expect(agent.backup, "a probability for each action", policy, scores.shape)
        _expect(agent.backup, "a bonus for each step", bonus, (len(scores),))
        offset = batch.reward + batch.discount * layout.total(bonus)
        if agent.backup.has_reward_term:
            scorer = online if agent.backup.online_reward_term else slow
            before = self._evaluate(scorer, batch.obs, reward_key, augment=True)
            scores, legal = layout.rows(self._scores(before, size, reward_key, risk), batch.mask)
            terms = agent.backup.reward_term(scores, layout.digits(batch.action), legal)
            offset += layout.total(terms)
        outputs = after(agent.head.levels("target", size, level_key))
        return Target(*layout.under(outputs, policy), offset, batch.discount)

    def loss(
        self, weights: Weights, batch: Batch, target: Target, outputs: Array, levels: Array | None
    ) -> tuple[Array, Array, Metrics]:
        """The loss of each step: the head's, plus the regularizer's penalty and any margin loss.

        Args:
          weights: the online weights, whose parameters get the gradient.
          batch: B windows.
          target: what `target` gave.
          outputs: the online network's at `batch.obs`, in training mode, [B, A, N].
          levels: for IQN, the quantile levels of those outputs, [B, N]; otherwise None.

        Returns:
          The losses, [B], which the update weights and averages; the errors that set the
          priorities, [B]; and scalar metrics to log.
        """
        head, regularizer, layout = self.agent.head, self.agent.regularizer, self._layout
        prediction = layout.select(outputs, batch.action)
        fitted = prediction
        if self.agent.rescales:
            fitted, target = squash(prediction), _certainly(squash(target.outcomes()))
        loss, errors = head.loss(fitted, target, levels)
        if self.agent.loss:
            loss = self.agent.loss(fitted, *head.fitted_to(target, levels))
            errors = loss if head.distributional else errors
        _expect(self.agent.loss or head, "a loss for each step", loss, batch.action.shape)
        _expect(head, "an error for each step", errors, batch.action.shape)
        metrics = {"q": head.mean(prediction[:, None]).mean()}
        if isinstance(head, Categorical):
            metrics["beyond_atoms"] = head.share_beyond(target).mean()
        if regularizer:
            q, legal = layout.rows(head.mean(outputs), batch.mask)
            penalty = regularizer.penalty(q, layout.digits(batch.action), legal)
            _expect(regularizer, "a penalty for each step", penalty, (len(q),))
            penalty = layout.total(penalty)
            metrics |= {"td_loss": loss.mean(), "penalty": penalty.mean()}
            if regularizer.alpha:
                loss += regularizer.alpha * penalty
        if self.agent.demo_margin and batch.is_demo is not None:
            q, legal = layout.rows(head.mean(outputs), batch.mask)
            lag = large_margin(q, layout.digits(batch.action), self.agent.demo_margin, mask=legal)
            lag = jnp.where(batch.is_demo, layout.total(lag), 0)
            metrics["margin_loss"] = lag.mean()
            loss += self.agent.demo_weight * lag
        return loss, errors, metrics

    def _fresh_weights(self, key: Array) -> Weights:
        agent = self.agent
        given = self._embed(agent.head.levels("prediction", 1, None)), self._condition(None, None)

        def init(key: Array) -> Weights:
            return self.network.init(key, *given, normalize=agent.normalize)

        def features(weights: Weights) -> Array:
            return self.network.apply(weights, self._blank_obs(), *given).features

        if agent.ensemble:
            shared_by = features if agent.ensemble.shared or agent.memory else None
            weights = members.fresh(init, key, agent.ensemble.members, shared_by)
        else:
            weights = init(key)
        weights = self._auxiliary.init(weights, key, self.window_options(), self.initial_extras(1))
        if self._priors:
            weights = self._priors.init(weights, jax.random.fold_in(key, _PRIORS))
        return self._normalizer.init(weights)

    def _needs_list(self) -> bool:
        """Whether a branching network's outputs must be added up for every combination.

        A subclass's methods are written for [B, A], and logits do not average under a soft policy.
        """
        mixes_logits = isinstance(self.agent.head, Categorical) and self.agent.backup.soft
        needs_list = type(self) is not ValueLearner or mixes_logits
        if needs_list:
            self.spec.require_listed(
                "With --agent.risk=static_cvar, a soft backup on atoms, or a learner of your own, "
                "there can be"
            )
        return needs_list

    def _windows(self, batch: Batch, steps: Array) -> tuple[Batch, tuple[Any, ...]]:
        """The windows to learn from; and each step's observation, reward, discount and weight."""
        is_late = self._shortens and steps >= self.agent.n_step_stop_steps
        if self._sequences:
            windows = self._sequences.windows(batch, self.agent.n_step, shortens=is_late)
            return windows, self._sequences.single_steps(batch)
        single = batch
        if self._shortens and batch.sequence:
            single = self._first_steps(batch)
            batch = jax.tree.map(
                lambda a, b: a if a is b else jnp.where(is_late, a, b), single, batch
            )
        return batch, (batch.obs, single.reward, single.discount, batch.weight)

    def _first_steps(self, batch: Batch) -> Batch:
        """The batch with each window cut to one step."""
        steps, first = batch.sequence, self.window_options().get("burn_in_steps", 0)
        return batch._replace(
            reward=steps.reward[:, first],
            discount=jnp.where(steps.terminated[:, first], 0, jnp.float32(self.agent.gamma)),
            next_obs=steps.obs[:, first + 1],
            next_mask=None if steps.mask is None else steps.mask[:, first + 1],
        )

    def _normalized(self, batch: Batch, online: Weights, slow: Weights) -> Batch:
        """The batch in the online network's unit. Its discounts convert from the target's."""
        if not own_collections(online.collections, REWARDS):
            return batch
        unit = unit_of(online)
        steps = batch.sequence and batch.sequence._replace(reward=batch.sequence.reward / unit)
        discount = batch.discount * conversion(slow, online)
        return batch._replace(reward=batch.reward / unit, discount=discount, sequence=steps)

    def _follow(self, state: ValueState, steps: Array) -> Weights:
        """The target network for an update at `steps`. Its collections follow too."""
        online, follow = state.weights, self.agent.target.follow
        params = follow(state.target_params, online.params, state.steps, steps)
        if (current := without_priors(online.collections)) is None:
            return online._replace(params=params, collections=None)
        followed = follow(state.target_collections, current, state.steps, steps)
        # A counter has no running average.
        collections = jax.tree.map(
            lambda slow, now: slow if slow.dtype == now.dtype else now, followed, current
        )
        return online._replace(params=params, collections=collections)

    # The objective. `weights` get the gradient, and `online` are the same without one.

    def _on_batch(
        self, weights: Weights, online: Weights, slow: Weights, batch: Batch, key: Array
    ) -> _Result:
        """Sequences become rows, and then the rows' errors become those of the sequences."""
        if not self._sequences:
            return self._on_rows(weights, online, slow, batch, key)

        def options(train: bool) -> dict[str, Any]:
            return self._options(jax.random.fold_in(key, train), augment=True, train=train)

        rows, collections = self._sequences.recall(weights, slow, batch, options)
        weights = weights._replace(collections=collections)
        total, (metrics, collections, errors) = self._on_rows(weights, online, slow, rows, key)
        return total, (metrics, collections, self._sequences.priorities(errors, batch))

    def _on_rows(
        self, weights: Weights, online: Weights, slow: Weights, batch: Batch, key: Array
    ) -> _Result:
        """That of the one network, or the mean of those of an ensemble's members."""
        target_key, loss_key = jax.random.split(key)

        def of_one(weights: Weights, online: Weights, slow: Weights, own: Any) -> _Result:
            rows = batch._replace(**own)
            target = self.target(online, slow, jax.lax.stop_gradient(rows), target_key)
            if self._sequences and self.agent.memory.correct_returns:
                lost = self._sequences.later_sums(self._regrets(slow, rows), rows)
                target = target._replace(offset=target.offset + lost)
            return self._objective(weights, slow, rows, target, loss_key)

        if not self.num_members:
            return of_one(weights, online, slow, {})
        masks = batch.extras[_MEMBER_WEIGHTS].T
        own = members.one_each(weight=masks if batch.weight is None else masks * batch.weight)
        totals, (metrics, each, errors) = members.for_each(of_one, weights, online, slow, own)
        collections = members.collections_after(weights.collections, without_priors(each) or {})
        means = jax.tree.map(jnp.mean, metrics)
        return totals.mean(), (means, collections, jnp.abs(errors).mean(axis=0))

    def _regrets(self, slow: Weights, batch: Batch) -> Array:
        """How far each action's score is below the backup's value of its state, [B]."""
        layout, risk = self._layout, self.agent.risk if self.agent.risk_in_target else Neutral()
        found = self._scores(self._evaluate(slow, batch.obs), len(batch.action), None, risk)
        scores, legal = layout.rows(found, batch.mask)
        policy, bonus = self.agent.backup.policy(scores, legal)
        value = (policy * scores).sum(axis=1) + bonus
        return layout.total(value - select(scores, layout.digits(batch.action)))

    def _objective(
        self, weights: Weights, slow: Weights, batch: Batch, target: Target, key: Array
    ) -> _Result:
        levels = self.agent.head.levels("prediction", len(batch.action), key)
        options: dict[str, Any] = {"augment": True, "condition": self._condition(weights, batch)}
        forward = self._forward(weights, batch.obs, levels, key, train=True, **options)
        outputs = self._layout.read(forward.outputs)
        losses, errors, metrics = self.loss(weights, batch, target, outputs, levels)
        _expect(self.agent, "a loss for each step", losses, batch.action.shape)
        total = (losses if batch.weight is None else batch.weight * losses).mean()
        total *= self.agent.loss_scale
        weights = weights._replace(collections=forward.collections)
        objective = Objective(total, metrics, weights, self._of_torso(forward.features))
        plain = batch._replace(obs=plain_obs(batch.obs), next_obs=plain_obs(batch.next_obs))
        total, metrics, weights, _ = self._auxiliary.add(objective, slow, plain, key)
        return total, (metrics | {"loss": total}, weights.collections, errors)

    def _condition(self, weights: Weights | None, batch: Batch | None) -> Array | None:
        """What else the network is told of each step, [B, C]; without a batch, an example."""
        return None

    def _count_microbatches(self, weights: Weights, batch: Batch) -> int:
        """A user's network or loss may look across the batch, and then needs all of it at once."""
        has_own_loss = self.agent.auxiliary or type(self).loss is not ValueLearner.loss
        names = set(members.pick(weights.collections, 0) or ())
        has_state = names - {POWER_ITERATION, REWARDS, INPUTS, PRIORS}
        has_own_network = isinstance(self.agent.torso, ModuleTorso) or has_state
        if not self.spec.has_images or has_own_loss or has_own_network:
            return 1

        def predict(obs: Array) -> Array:
            levels = self.agent.head.levels("prediction", len(obs), None)
            return self._evaluate(members.pick(weights, 0), obs)(levels)

        if self._sequences:
            obs = batch.sequence.obs
            return microbatches.count(predict, obs[:, 0], copies=obs.shape[1])
        return microbatches.count(predict, batch.obs)

    def _features(self, weights: Weights, obs: Array, key: Array, train: bool) -> Array:
        own = members.pick(weights, 0)  # If these are not yet one member's weights.
        forward = self._forward(own, obs, None, key, augment=True, train=train)
        return self._of_torso(forward.features)


def _certainly(outcomes: Array) -> Target:
    """The target whose `outcomes` are these, [B, N]."""
    ones = jnp.ones(len(outcomes))
    return Target(outcomes[:, None], ones[:, None], jnp.zeros_like(ones), ones)


def _expect(part: Part, what: str, found: Any, shape: tuple[int, ...]) -> None:
    """A shape check that names the plug-in. A wrong shape would often broadcast silently."""
    if (given := getattr(found, "shape", found)) != shape:
        raise UserError(f"{part.choice_name} must return {what}, of shape {shape}, not {given}.")
