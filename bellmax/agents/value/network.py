"""From a network's own outputs to those that a head reads."""

from typing import Any

from bellmax.agents.value.priors import PRIORS, Priors
from bellmax.losses.rescaling import unsquash
from bellmax.networks import Forward, Network
from bellmax.networks.network import Weights, own_collections


class ReturnsNetwork(Network):
    """A network whose outputs become the head's: unsquashed, and then with a member's prior."""

    def __init__(self, trained: Network, agent: Any, priors: Priors | None) -> None:
        super().__init__(trained.module, trained.spec)
        self._trained, self._agent, self._priors = trained, agent, priors

    def init(self, *arguments: Any, **options: Any) -> Weights:
        return self._trained.init(*arguments, **options)

    def apply(self, weights: Weights, obs: Any, *arguments: Any, **options: Any) -> Forward:
        forward = self._trained.apply(weights, obs, *arguments, **options)
        outputs = unsquash(forward.outputs) if self._agent.rescales else forward.outputs
        if self._priors and own_collections(weights.collections, PRIORS):
            outputs = self._agent.head.shifted(outputs, self._priors.values(weights, obs))
        return forward._replace(outputs=outputs)
