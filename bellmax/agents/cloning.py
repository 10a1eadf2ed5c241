"""Behaviour cloning, the baseline of offline learning."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, ReplayLearner, Update, Weights
from bellmax.agents.parts.auxiliary import Auxiliary, Objective
from bellmax.agents.scoring import ScoringLearner, ScoringState
from bellmax.losses.actions import hide_illegal
from bellmax.replay import Uniform
from bellmax.settings import setting
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch


class BC(Agent, name="bc"):
    """Behaviour cloning: predicts the actions in a data set, and takes the likeliest.

    The loss is the cross-entropy `-log softmax(logits)[action]`, over the legal actions. Rewards
    play no part, so it is the baseline that offline learning has to beat.
    """

    needs_data = True

    gamma: float = setting(0.99, "The discount that `ope` uses by default.", at_least=0, at_most=1)
    auxiliary: Auxiliary | None = setting(
        None, "A second loss on the torso's features.", role="objective"
    )

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        reason = "is not used by bc, which ignores rewards. Remove it."
        return dict.fromkeys(("reward_scale", "reward_clip"), reason)

    def bind(self, spec: Spec) -> "CloningLearner":
        return CloningLearner(self, spec)


class CloningLearner(ScoringLearner, ReplayLearner):
    """The pure functions of `BC`."""

    agent: BC
    sampling = Uniform()

    def update(self, state: ScoringState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_equal_shape_prefix([batch.obs, batch.action], 1)

        def loss(params: Any) -> tuple[Array, Objective]:
            weights = state.weights._replace(params=params)
            outputs, features, collections = self.network.apply(weights, batch.obs, train_key=key)
            # On logits, CQL's term is the cross-entropy.
            value = losses.cql_penalty(outputs[..., 0], batch.action, mask=batch.mask).mean()
            objective = Objective(value, {}, weights._replace(collections=collections), features)
            objective = self._auxiliary.add(objective, weights, batch, key)
            return objective.loss, objective

        grads, objective = jax.grad(loss, has_aux=True)(state.weights.params)
        params, optimizer = self.agent.optimizer.step(
            state.weights.params, grads, state.optimizer, jnp.asarray(steps)
        )
        state = ScoringState(objective.weights._replace(params=params), optimizer)
        return Update(state, objective.metrics | {"loss": objective.loss})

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
