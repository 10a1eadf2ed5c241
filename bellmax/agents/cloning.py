"""Behaviour cloning, the baseline of offline learning."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import ReplayLearner, Update, Weights
from bellmax.agents.composed import ComposedAgent, Objective
from bellmax.agents.hooks import TrainingPass
from bellmax.agents.network_learner import NetworkLearner, NetworkState
from bellmax.losses.actions import hide_illegal
from bellmax.replay import Uniform
from bellmax.settings import setting
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch


class BC(ComposedAgent, name="bc"):
    """Behaviour cloning: predicts the actions in a data set, and takes the most probable one.

    The loss is the cross-entropy `-log softmax(logits)[action]`, over the legal actions. Rewards
    play no part, so it is the baseline that offline learning has to beat.
    """

    needs_data = True

    gamma: float = setting(
        0.99, "The discount factor for off-policy evaluation.", at_least=0, at_most=1
    )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        reason = "is not used by bc, which ignores rewards. Remove it."
        return dict.fromkeys(("reward_scale", "reward_clip"), reason)

    def bind(self, spec: Spec) -> "CloningLearner":
        return CloningLearner(self, spec)


class CloningLearner(NetworkLearner, ReplayLearner):
    """The pure functions of `BC`."""

    sampling = Uniform()

    def __init__(self, agent: BC, spec: Spec) -> None:
        super().__init__(agent, spec)
        self._make_network(memory=None)

    def update(self, state: NetworkState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_equal_shape_prefix([batch.obs, batch.action], 1)
        steps = jnp.asarray(steps)

        def loss_fn(params: Any) -> tuple[Array, Objective]:
            weights = state.weights._replace(params=params)
            outputs, features, collections = self.network.apply(weights, batch.obs, train_key=key)
            # On logits, CQL's penalty is the cross-entropy.
            loss = losses.cql_penalty(outputs[..., 0], batch.action, mask=batch.mask).mean()
            trained = weights._replace(collections=collections)
            current = TrainingPass(trained, weights, batch, features)
            objective = self._add_extra_losses(Objective(loss, {}, trained), current, key)
            return objective.loss, objective

        params = state.weights.params
        grads, objective = jax.grad(loss_fn, has_aux=True)(params)
        params, optimizer = self.agent.optimizer.step(params, grads, state.optimizer, steps)
        state = NetworkState(objective.weights._replace(params=params), optimizer)
        state = self._after_update(state, batch, key, steps)
        return Update(state, objective.metrics | {"loss": objective.loss})

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        return self.network.apply(weights, obs).outputs[..., 0]

    def logits(
        self, weights: Weights, obs: Array, *, mask: Array | None = None, memory: Any = None
    ) -> Array:
        return jax.nn.log_softmax(hide_illegal(self.scores(weights, obs), mask))

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
    ) -> Array:
        return jax.random.categorical(key, self.logits(weights, obs, mask=mask))
