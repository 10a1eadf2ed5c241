"""The one update behind every value-based agent."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents import microbatches
from bellmax.agents.base import Metrics, ReplayLearner, Update
from bellmax.agents.branching import Listed, layouts
from bellmax.agents.normalization import INPUTS, REWARDS, conversion, denormalized, unit_of
from bellmax.agents.parts.auxiliary import AuxiliaryLoss, Objective
from bellmax.agents.parts.heads import Categorical, Evaluate, Head, Target
from bellmax.agents.parts.risk import Neutral, Risk, StaticCVaR
from bellmax.errors import UserError
from bellmax.losses.actions import hide_illegal
from bellmax.losses.conservative import large_margin
from bellmax.networks import Forward, Network
from bellmax.networks.layers import POWER_ITERATION
from bellmax.networks.network import Weights, own_collections
from bellmax.networks.torsos import ModuleTorso
from bellmax.replay.sampling import is_built_in
from bellmax.settings import Part
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Batch

# What is folded into a call's key to give each of its random streams.
_NOISE, _AUGMENT, _TRAIN = 2, 3, 4


class ValueState(NamedTuple):
    """All that learning needs. `steps` is the run's step count at the last update."""

    weights: Weights
    target_params: Any
    optimizer: optax.OptState
    steps: Array
    target_collections: Any = None


class ValueLearner(ReplayLearner):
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
        self._layout, self._shown = layouts(agent, spec, needs_list=self._needs_list())
        module = self._layout.module(
            agent.torso, outputs=agent.head.outputs, dueling=agent.dueling, noise=agent.noise
        )
        self.network = Network(module, spec)
        self._auxiliary = AuxiliaryLoss(agent.auxiliary, spec, self._features)
        if agent.regularizer and agent.regularizer.alpha:
            self.value_caveat = (
                "These values are not plain expected returns: the penalty lowers those of actions "
                "that the data seldom takes. For a policy's worth, use `ope` or `evaluate`."
            )
        has_stop = agent.n_step > 1 and agent.n_step_stop_steps is not None
        self._shortens = has_stop and is_built_in(agent.replay)
        is_random = agent.noise or type(agent.head).levels is not Head.levels
        has_own_act = type(self).act is not ValueLearner.act
        has_own_scores = type(self).scores is not ValueLearner.scores
        self.acts_greedily = agent.explore.is_greedy and not (
            is_random or has_own_act or has_own_scores or self._layout.branches
        )

    def window_options(self) -> dict[str, Any]:
        own = {"n_step": self.agent.n_step} | ({"sequence_steps": 1} if self._shortens else {})
        return super().window_options() | own | self._auxiliary.window_options

    def init(self, key: Array) -> ValueState:
        agent, weights = self.agent, self._fresh_weights(key)
        target_params = target_collections = None
        if agent.target:
            target_params = jax.tree.map(jnp.copy, weights.params)
            target_collections = jax.tree.map(jnp.copy, weights.collections)
        optimizer, steps = agent.optimizer.init(weights.params), jnp.zeros((), jnp.int32)
        return ValueState(weights, target_params, optimizer, steps, target_collections)

    def update(self, state: ValueState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch), 1)
        steps = jnp.asarray(steps, jnp.int32)
        single = batch
        if self._shortens and batch.sequence:
            single = self._first_steps(batch)
            is_late = steps >= self.agent.n_step_stop_steps
            batch = jax.tree.map(
                lambda a, b: a if a is b else jnp.where(is_late, a, b), single, batch
            )
        seen = batch.obs, single.reward, single.discount, batch.weight
        online = slow = self._normalizer.observe(state.weights, *seen)
        if self.agent.target:
            slow = self._follow(state, steps)._replace(scaler=online.scaler)
            state = state._replace(target_params=slow.params, target_collections=slow.collections)
        batch = self._normalized(batch, online, slow)

        def gradients(batch: Batch, key: Array) -> tuple[Any, Array]:
            target_key, loss_key = jax.random.split(key)
            target = self.target(online, slow, batch, target_key)

            def objective(params: Any) -> tuple[Array, Any]:
                weights = online._replace(params=params)
                return self._objective(weights, slow, batch, target, loss_key)

            grads, (metrics, collections, errors) = jax.grad(objective, has_aux=True)(online.params)
            return (grads, metrics, collections), errors

        parts = self._count_microbatches(online, batch)
        means, errors = microbatches.average(gradients, batch, key, parts=parts)
        grads, metrics, collections = means
        if "q" in metrics:
            metrics["q"] = denormalized(online, metrics["q"])
        params, optimizer = self.agent.optimizer.step(online.params, grads, state.optimizer, steps)
        weights = online._replace(params=params, collections=collections)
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
        loss, errors = head.loss(prediction, target, levels)
        if self.agent.loss:
            loss = self.agent.loss(prediction, *head.fitted_to(target, levels))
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

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        scores = self._acting_scores(weights, obs, jax.random.fold_in(key, 1))
        rows = hide_illegal(*self._layout.rows(scores, mask))
        return self._layout.index(self.agent.explore.choose(rows, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        evaluate = self._evaluate(weights, obs, layout=self._shown)
        return denormalized(weights, self._scores(evaluate, len(obs), None, self.agent.risk))

    def q_values(self, weights: Weights, obs: Array) -> Array:
        self.spec.require_listed("Values are given for")
        evaluate = self._evaluate(weights, obs, layout=self._shown)
        scaled = self._scores(evaluate, len(obs), None, Neutral())
        return self._in_reward_units(weights, scaled)

    def quantiles(self, weights: Weights, obs: Array, levels: Array) -> Array:
        self.spec.require_listed("Quantiles are given for")
        levels = jnp.broadcast_to(levels, (len(obs), len(levels)))
        scaled = self.agent.head.quantiles(self._evaluate(weights, obs, layout=self._shown), levels)
        return self._in_reward_units(weights, jnp.swapaxes(scaled, 1, 2))

    def _fresh_weights(self, key: Array) -> Weights:
        embedding = self._embed(self.agent.head.levels("prediction", 1, None))
        condition = self._condition(None, None)
        weights = self.network.init(key, embedding, condition, normalize=self.agent.normalize)
        weights = self._auxiliary.init(weights, key, self.window_options(), self.initial_extras(1))
        return self._normalizer.init(weights)

    def _acting_scores(self, weights: Weights, obs: Array, key: Array) -> Array:
        return self._scores(self._evaluate(weights, obs, key), len(obs), key, self.agent.risk)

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
        if online.collections is None:
            return online._replace(params=params)
        followed = follow(state.target_collections, online.collections, state.steps, steps)
        # A counter has no running average.
        collections = jax.tree.map(
            lambda slow, now: slow if slow.dtype == now.dtype else now, followed, online.collections
        )
        return online._replace(params=params, collections=collections)

    def _objective(
        self, weights: Weights, slow: Weights, batch: Batch, target: Target, key: Array
    ) -> tuple[Array, tuple[Metrics, Any, Array]]:
        """The scalar to descend; with the metrics, the network's collections, and the errors."""
        levels = self.agent.head.levels("prediction", len(batch.action), key)
        options: dict[str, Any] = {"augment": True, "condition": self._condition(weights, batch)}
        forward = self._forward(weights, batch.obs, levels, key, train=True, **options)
        outputs = self._layout.read(forward.outputs)
        losses, errors, metrics = self.loss(weights, batch, target, outputs, levels)
        _expect(self.agent, "a loss for each step", losses, batch.action.shape)
        total = (losses if batch.weight is None else batch.weight * losses).mean()
        weights = weights._replace(collections=forward.collections)
        objective = Objective(total, metrics, weights, forward.features)
        total, metrics, weights, _ = self._auxiliary.add(objective, slow, batch, key)
        return total, (metrics | {"loss": total}, weights.collections, errors)

    def _condition(self, weights: Weights | None, batch: Batch | None) -> Array | None:
        """What else the network is told of each step, [B, C]; without a batch, an example."""
        return None

    def _count_microbatches(self, weights: Weights, batch: Batch) -> int:
        """A user's network or loss may look across the batch, and then needs all of it at once."""
        has_own_loss = self.agent.auxiliary or type(self).loss is not ValueLearner.loss
        own_collections = set(weights.collections or ()) - {POWER_ITERATION, REWARDS, INPUTS}
        has_own_network = isinstance(self.agent.torso, ModuleTorso) or own_collections
        if not self.spec.has_images or has_own_loss or has_own_network:
            return 1

        def predict(obs: Array) -> Array:
            levels = self.agent.head.levels("prediction", len(obs), None)
            return self._evaluate(weights, obs)(levels)

        return microbatches.count(predict, batch.obs)

    def _scores(self, evaluate: Evaluate, size: int, key: Array | None, risk: Risk) -> Array:
        head = self.agent.head
        return head.scores(evaluate, head.levels("score", size, key), risk)

    def _evaluate(
        self,
        weights: Weights,
        obs: Array,
        key: Array | None = None,
        *,
        augment: bool = False,
        condition: Array | None = None,
        layout: Listed | None = None,
    ) -> Evaluate:
        """The network on `obs`. Its calls share their noise, and XLA their common layers."""
        options: dict[str, Any] = {"augment": augment, "condition": condition}
        read = (layout or self._layout).read
        return lambda levels: read(self._forward(weights, obs, levels, key, **options).outputs)

    def _features(self, weights: Weights, obs: Array, key: Array, train: bool) -> Array:
        return self._forward(weights, obs, None, key, augment=True, train=train).features

    def _forward(
        self,
        weights: Weights,
        obs: Array,
        levels: Array | None,
        key: Array | None,
        *,
        augment: bool,
        train: bool = False,
        condition: Array | None = None,
    ) -> Forward:
        """One call of the network. Without a key there is no noise and no augmentation."""
        agent, embedding = self.agent, self._embed(levels)
        if key is None:
            return self.network.apply(weights, obs, embedding, condition)

        def change_images(images: list[Array]) -> list[Array]:
            keys = jax.random.split(jax.random.fold_in(key, _AUGMENT), len(images))
            return list(map(agent.augment.apply, images, keys))

        noise_stream = "shared_noise" if agent.shared_noise else "noise"
        return self.network.apply(
            *(weights, obs, embedding, condition),
            train_key=jax.random.fold_in(key, _TRAIN) if train else None,
            rngs={noise_stream: jax.random.fold_in(key, _NOISE)} if agent.noise else None,
            augment=change_images if augment and agent.augment else None,
        )

    def _embed(self, levels: Array | None) -> Array | None:
        return None if levels is None else self.agent.head.embed(levels)


def _expect(part: Part, what: str, found: Any, shape: tuple[int, ...]) -> None:
    """A shape check that names the plug-in. A wrong shape would often broadcast silently."""
    if (given := getattr(found, "shape", found)) != shape:
        raise UserError(f"{part.choice_name} must return {what}, of shape {shape}, not {given}.")
