"""The base of `pqn` and `bc`, which have one network with one output for each action."""

from typing import Any, NamedTuple

import optax
from jax import Array

from bellmax.agents.composed import ComposedAgent, ComposedLearner
from bellmax.networks.network import Weights
from bellmax.networks.recurrent import RecurrentLayer
from bellmax.spaces.spec import Spec


class ScoringState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class ScoringLearner(ComposedLearner):
    def __init__(self, agent: ComposedAgent, spec: Spec, memory: RecurrentLayer | None) -> None:
        super().__init__(agent, spec)
        self.network: Any = self._make_value_network(memory)
        self._rnn_size = memory.size if memory else 0

    def init(self, key: Array) -> ScoringState:
        weights = self.network.init(key, normalize=self.agent.normalize)
        weights = self._with_variables_of_parts(weights, key)
        return ScoringState(weights, self.agent.optimizer.init(weights.params))

    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        forward = self.network.apply(weights, obs, train_key=key if train else None)
        return forward.features[:, : -self._rnn_size or None]

    def _is_torso(self, path: list[str]) -> bool:
        return path[0] in self.network.torso_layers
