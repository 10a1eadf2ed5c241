"""The one update behind every value-based agent."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents import microbatches
from bellmax.agents.base import Agent, ReplayLearner, Update, Weights
from bellmax.agents.parts.augmentation import Augmentation
from bellmax.agents.parts.backups import Backup, Greedy
from bellmax.agents.parts.exploration import ActionRule, EpsilonGreedy
from bellmax.agents.parts.heads import Evaluate, Head, Scalar, Target
from bellmax.agents.parts.loss import Loss
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.risk import Neutral, Risk
from bellmax.agents.parts.targets import Hard, TargetNetwork
from bellmax.errors import UserError
from bellmax.losses.actions import hide_illegal, select
from bellmax.networks import ValueNetwork, unpack
from bellmax.replay import Sampling, Uniform
from bellmax.settings import Part, setting
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Batch

_log = logging.getLogger("bellmax")


class ValueAgent(Agent):
    """Q-learning from a replay, put together from parts."""

    head: Head = setting(Scalar(), "What the network predicts for each action.")
    loss: Loss | None = setting(None, "A loss of your own, in place of the head's.")
    backup: Backup = setting(Greedy(), "How the next state's actions become a target.")
    regularizer: Regularizer | None = setting(None, "A penalty on the action values.")
    risk: Risk = setting(Neutral(), "How return distributions are scored.")
    risk_in_target: bool = setting(True, "Risk also picks the target's action, not only acting's.")
    target: TargetNetwork | None = setting(Hard(), "The target network; none allocates none.")
    double: bool = setting(False, "The online network picks the target's action.")
    dueling: bool = setting(False, "Separate streams for the value and the advantages.")
    noise: float | None = setting(
        None, "Makes the last layers noisy, with this first spread; none keeps them plain.", above=0
    )
    augment: Augmentation | None = setting(None, "Random changes to the images in updates.")
    n_step: int = setting(1, "Rewards summed before the bootstrap.", at_least=1, at_most=10_000)
    replay: Sampling = setting(Uniform(), "How experience is kept and drawn.")
    explore: ActionRule = setting(EpsilonGreedy(), "How actions are chosen in training.")

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        reason = "belongs to the head's own loss, which --agent.loss replaces. Remove it."
        return {"head.kappa": reason} if chosen["loss"] else {}

    def check(self) -> None:
        risky, backup = not self.risk.is_neutral, self.backup.choice_name
        if risky and not self.head.distributional:
            raise UserError(
                "Risk needs a return distribution, and a scalar head has none. "
                "Use --agent=iqn, qrdqn or c51."
            )
        if risky and self.risk_in_target and self.backup.soft:
            raise UserError(
                f"The {backup} backup's bonus holds for expected returns only, so risk cannot "
                "pick its target. Add --agent.risk_in_target=false, or use --agent.backup=greedy."
            )
        if self.double and self.backup.has_reward_term:
            raise UserError(
                f"The {backup} backup takes its policy from the target network, so double "
                "Q-learning cannot. Add --agent.double=false."
            )
        if self.target is None and self.double:
            raise UserError(
                "Double Q-learning needs a second network. "
                "Add --agent.double=false, or use --agent.target=hard."
            )
        if self.target is None and self.backup.has_reward_term:
            raise UserError(f"The {backup} backup needs a target network. Use --agent.target=hard.")

    def bind(self, spec: Spec) -> "ValueLearner":
        if self.augment and not spec.has_images:
            raise UserError(
                "Augmentation changes images, and these observations hold none. "
                "Use --agent.augment=none."
            )
        if isinstance(self.regularizer, Conservative) and not self.risk.is_neutral:
            _log.warning(
                "A strong CQL penalty lands mostly on the lowest quantiles, which distorts what "
                "--agent.risk reads."
            )
        return ValueLearner(self, spec)


def _expect(part: Part, what: str, found: Any, shape: tuple[int, ...]) -> None:
    """A shape check that names the plug-in. A wrong shape would often broadcast silently."""
    if (given := getattr(found, "shape", found)) != shape:
        raise UserError(f"{part.choice_name} must return {what}, of shape {shape}, not {given}.")


class ValueState(NamedTuple):
    """All that learning needs. `steps` is the run's step count at the last update."""

    weights: Weights
    target_params: Any
    optimizer: optax.OptState
    steps: Array


class ValueLearner(ReplayLearner):
    """The pure functions of a `ValueAgent`."""

    agent: ValueAgent

    def __init__(self, agent: ValueAgent, spec: Spec) -> None:
        self.agent, self.spec = agent, spec
        self.explore, self.sampling = agent.explore, agent.replay
        self.network = ValueNetwork(
            agent.torso, spec.num_actions, agent.head.outputs, agent.dueling, agent.noise
        )
        is_random = agent.noise or type(agent.head).levels is not Head.levels
        self.acts_greedily = agent.explore.is_greedy and not is_random

    def window_options(self) -> dict[str, Any]:
        return super().window_options() | {"n_step": self.agent.n_step}

    def init(self, key: Array) -> ValueState:
        agent = self.agent
        embedding = self._embed(agent.head.levels("prediction", 1, None))
        params = self.network.init(key, *unpack(self.spec, self._blank_obs()), embedding)["params"]
        return ValueState(
            weights=self._first_weights(params),
            target_params=jax.tree.map(jnp.copy, params) if agent.target else None,
            optimizer=agent.optimizer.init(params),
            steps=jnp.zeros((), jnp.int32),
        )

    def update(self, state: ValueState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_rank([batch.action, batch.reward, batch.discount], 1)
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch), 1)
        agent, online = self.agent, state.weights
        steps = jnp.asarray(steps, jnp.int32)

        target_params, slow = None, online
        if agent.target:
            target_params = agent.target.follow(
                state.target_params, online.params, state.steps, steps
            )
            slow = online._replace(params=target_params)

        def slopes(batch: Batch, key: Array) -> tuple[Any, Array]:
            target_key, loss_key = jax.random.split(key)
            target = self.target(online, slow, batch, target_key)

            def loss(params: Any) -> tuple[Array, tuple[dict[str, Array], Array]]:
                return self.loss(online._replace(params=params), batch, target, loss_key)

            grads, (metrics, errors) = jax.grad(loss, has_aux=True)(online.params)
            return (grads, metrics), errors

        def predict(obs: Array) -> Array:
            return self._evaluate(online, obs)(agent.head.levels("prediction", len(obs), None))

        parts = microbatches.count(predict, batch.obs) if self.spec.has_images else 1
        (grads, metrics), errors = microbatches.average(slopes, batch, key, parts=parts)
        params, optimizer = agent.optimizer.step(online.params, grads, state.optimizer, steps)
        state = ValueState(online._replace(params=params), target_params, optimizer, steps)
        return Update(state, metrics, errors)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        """What the batch's predictions are fitted to. `slow` is the target network."""
        agent, size = self.agent, len(batch.action)
        choice_key, level_key, reward_key = jax.random.split(key, 3)
        risk = agent.risk if agent.risk_in_target else Neutral()
        after = chooser = self._evaluate(slow, batch.next_obs, level_key, augment=True)
        if agent.double:
            chooser = self._evaluate(online, batch.next_obs, choice_key, augment=True)
        scores = self._scores(chooser, size, choice_key, risk)
        policy, bonus = agent.backup.policy(scores, batch.next_mask)
        _expect(agent.backup, "a probability for each action", policy, scores.shape)
        _expect(agent.backup, "a bonus for each step", bonus, (size,))
        offset = batch.reward + batch.discount * bonus
        if agent.backup.has_reward_term:
            before = self._evaluate(slow, batch.obs, reward_key, augment=True)
            scores = self._scores(before, size, reward_key, risk)
            offset += agent.backup.reward_term(scores, batch.action, batch.mask)
        outputs = after(agent.head.levels("target", size, level_key))
        return Target(outputs, policy, offset, batch.discount)

    def loss(
        self, weights: Weights, batch: Batch, target: Target, key: Array
    ) -> tuple[Array, tuple[dict[str, Array], Array]]:
        """The batch's loss, with the metrics and each step's error."""
        head, regularizer = self.agent.head, self.agent.regularizer
        levels = head.levels("prediction", len(batch.action), key)
        outputs = self._evaluate(weights, batch.obs, key, augment=True)(levels)
        prediction = select(outputs, batch.action)
        loss, errors = head.loss(prediction, target, levels)
        if self.agent.loss:
            loss = self.agent.loss(prediction, *head.fitted_to(target, levels))
            errors = loss if head.distributional else errors
        _expect(self.agent.loss or head, "a loss for each step", loss, batch.action.shape)
        _expect(head, "an error for each step", errors, batch.action.shape)
        q = head.mean(outputs)
        metrics = {"q": select(q, batch.action).mean()}
        if regularizer:
            penalty = regularizer.penalty(q, batch.action, batch.mask)
            _expect(regularizer, "a penalty for each step", penalty, loss.shape)
            metrics |= {"td_loss": loss.mean(), "penalty": penalty.mean()}
            if regularizer.alpha:
                loss += regularizer.alpha * penalty
        total = (loss if batch.weight is None else batch.weight * loss).mean()
        return total, (metrics | {"loss": total}, errors)

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        own_key = jax.random.fold_in(key, 1)
        evaluate = self._evaluate(weights, obs, own_key)
        scores = self._scores(evaluate, len(obs), own_key, self.agent.risk)
        return self.agent.explore.choose(hide_illegal(scores, mask), key)

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return self._scores(self._evaluate(weights, obs), len(obs), None, self.agent.risk)

    def q_values(self, weights: Weights, obs: Array) -> Array:
        scaled = self._scores(self._evaluate(weights, obs), len(obs), None, Neutral())
        return scaled / self.agent.reward_scale

    def quantiles(self, weights: Weights, obs: Array, levels: Array) -> Array:
        levels = jnp.broadcast_to(levels, (len(obs), len(levels)))
        scaled = self.agent.head.quantiles(self._evaluate(weights, obs), levels)
        return jnp.swapaxes(scaled, 1, 2) / self.agent.reward_scale

    def _scores(self, evaluate: Evaluate, size: int, key: Array | None, risk: Risk) -> Array:
        head = self.agent.head
        return head.scores(evaluate, head.levels("score", size, key), risk)

    def _evaluate(
        self, weights: Weights, obs: Array, key: Array | None = None, *, augment: bool = False
    ) -> Evaluate:
        """The network on `obs`. All calls of the result share one draw of noise from `key`."""
        agent, streams = self.agent, {}
        images, vector = unpack(self.spec, obs, weights.scaler)
        if key is not None and agent.noise:
            streams["noise"] = jax.random.fold_in(key, 2)
        if key is not None and augment and agent.augment:
            keys = jax.random.split(jax.random.fold_in(key, 3), len(images))
            images = list(map(agent.augment.apply, images, keys))
        # XLA computes the layers that two calls have in common once.
        apply = functools.partial(self.network.apply, {"params": weights.params}, rngs=streams)
        return lambda levels: jnp.asarray(apply(images, vector, self._embed(levels)))

    def _embed(self, levels: Array | None) -> Array | None:
        return None if levels is None else self.agent.head.embed(levels)
