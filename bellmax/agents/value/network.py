"""The network of a `ValueAgent`, as its parts shape it."""

import functools
from typing import Any

from bellmax.agents.branching import Listed
from bellmax.agents.value.priors import PRIORS, Priors
from bellmax.losses.rescaling import unsquash
from bellmax.networks import Forward, Network
from bellmax.networks.network import Weights, own_collections
from bellmax.networks.recurrent_value import RecurrentNetwork
from bellmax.spec import Spec


def build(agent: Any, spec: Spec, layout: Listed, **options: Any) -> Network:
    """The layers that are trained. `options` are those of a `ValueNetwork`."""
    readout = functools.partial(layout.module, **options)
    if getattr(agent, "memory", None):
        return RecurrentNetwork(readout, agent.torso, agent.memory, spec)
    return Network(readout(agent.torso), spec)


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
