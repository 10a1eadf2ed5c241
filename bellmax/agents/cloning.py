"""Behaviour cloning, the baseline of offline learning."""

from collections.abc import Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, ReplayLearner, Update, Weights
from bellmax.agents.scoring import ScoringLearner, ScoringState
from bellmax.losses.actions import hide_illegal
from bellmax.replay import Uniform
from bellmax.settings import setting
from bellmax.spec import Spec
from bellmax.structs import AnyArray, Batch


class BC(Agent, name="bc"):
    """Behaviour cloning: predicts the actions in a data set, and takes the likeliest."""

    needs_data = True

    gamma: float = setting(0.99, "The discount that `ope` uses by default.", at_least=0, at_most=1)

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

    def __init__(self, agent: BC, spec: Spec) -> None:
        self.agent, self.spec = agent, spec

    def update(self, state: ScoringState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_equal_shape_prefix([batch.obs, batch.action], 1)

        def loss(params: Any) -> Array:
            scores = self.scores(state.weights._replace(params=params), batch.obs)
            # On logits, CQL's term is the cross-entropy.
            return losses.cql_penalty(scores, batch.action, mask=batch.mask).mean()

        value, grads = jax.value_and_grad(loss)(state.weights.params)
        params, optimizer = self.agent.optimizer.step(
            state.weights.params, grads, state.optimizer, jnp.asarray(steps)
        )
        state = ScoringState(state.weights._replace(params=params), optimizer)
        return Update(state, {"loss": value})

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
