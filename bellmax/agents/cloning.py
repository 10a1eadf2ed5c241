"""Behaviour cloning, the baseline of offline learning."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax import losses
from bellmax.agents.base import Agent, ReplayLearner, Update, Weights
from bellmax.losses.actions import hide_illegal
from bellmax.networks import ValueNetwork, unpack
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


class CloningState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class CloningLearner(ReplayLearner):
    """The pure functions of `BC`."""

    agent: BC
    sampling = Uniform()

    def __init__(self, agent: BC, spec: Spec) -> None:
        self.agent, self.spec = agent, spec
        self.network = ValueNetwork(agent.torso, spec.num_actions)

    def window_options(self) -> dict[str, Any]:
        return {}

    def init(self, key: Array) -> CloningState:
        params = self.network.init(key, *unpack(self.spec, self._blank_obs()))["params"]
        return CloningState(self._first_weights(params), self.agent.optimizer.init(params))

    def update(self, state: CloningState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        chex.assert_equal_shape_prefix([batch.obs, batch.action], 1)

        def loss(params: Any) -> Array:
            scores = self.scores(state.weights._replace(params=params), batch.obs)
            # On logits, CQL's term is the cross-entropy.
            return losses.cql_penalty(scores, batch.action, mask=batch.mask).mean()

        value, grads = jax.value_and_grad(loss)(state.weights.params)
        params, optimizer = self.agent.optimizer.step(
            state.weights.params, grads, state.optimizer, jnp.asarray(steps)
        )
        state = CloningState(state.weights._replace(params=params), optimizer)
        return Update(state, {"loss": value})

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        inputs = unpack(self.spec, obs, weights.scaler)
        return jnp.asarray(self.network.apply({"params": weights.params}, *inputs))[..., 0]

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
