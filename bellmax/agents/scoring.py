"""What the agents with one network and one score for each action have in common."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from bellmax.agents.base import Learner, Weights
from bellmax.networks import ValueNetwork, unpack


class ScoringState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class ScoringLearner(Learner):
    @property
    def network(self) -> ValueNetwork:
        return ValueNetwork(self.agent.torso, self.spec.num_actions)

    def init(self, key: Array) -> ScoringState:
        params = self.network.init(key, *unpack(self.spec, self._blank_obs()))["params"]
        return ScoringState(self._first_weights(params), self.agent.optimizer.init(params))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        inputs = unpack(self.spec, obs, weights.scaler)
        return jnp.asarray(self.network.apply({"params": weights.params}, *inputs))[..., 0]
