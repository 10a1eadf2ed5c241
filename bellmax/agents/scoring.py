"""What the agents with one network and one score for each action have in common."""

from typing import Any, NamedTuple

import optax
from jax import Array

from bellmax.agents.branching import layouts
from bellmax.agents.normalization import denormalized
from bellmax.agents.parts.auxiliary import AuxiliaryLoss
from bellmax.agents.recurrence import RecallingLearner
from bellmax.networks.network import Weights
from bellmax.spaces.spec import Spec


class ScoringState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class ScoringLearner(RecallingLearner):
    def __init__(self, agent: Any, spec: Spec) -> None:
        self.agent, self.spec = agent, spec
        self._layout, self._shown = layouts(agent, spec)
        self.network = self._build_network(self._layout)
        self._auxiliary = AuxiliaryLoss(agent.auxiliary, spec, self._features)

    def window_options(self) -> dict[str, Any]:
        return super().window_options() | self._auxiliary.window_options

    def init(self, key: Array) -> ScoringState:
        weights = self.network.init(key, normalize=self.agent.normalize)
        weights = self._auxiliary.init(weights, key, self.window_options(), self.initial_extras(1))
        weights = self._normalizer.init(weights)
        return ScoringState(weights, self.agent.optimizer.init(weights.params))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        outputs = self.network.apply(weights, self._recall(weights, obs, memory)).outputs[..., 0]
        return denormalized(weights, self._shown.read(outputs))

    def _features(self, weights: Weights, obs: Array, key: Array, train: bool) -> Array:
        forward = self.network.apply(weights, obs, train_key=key if train else None)
        return self._of_torso(forward.features)
