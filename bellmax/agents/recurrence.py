"""What acting with a `Memory` takes, for any learner with a value network."""

import functools
from typing import Any

from jax import Array

from bellmax.agents.base import Learner
from bellmax.agents.branching import Listed
from bellmax.networks.network import Network, Weights
from bellmax.networks.recurrent_value import RecurrentNetwork


class RecallingLearner(Learner):
    """A learner whose network has the agent's `memory`, if it has one.

    The recurrent state is the first columns of the learner's own memory.
    """

    _recurrent: RecurrentNetwork | None = None

    def _build_network(self, layout: Listed, **options: Any) -> Network:
        """The layers that are trained. `options` are those of a `ValueNetwork`."""
        torso = self.agent.torso
        if not (memory := getattr(self.agent, "memory", None)):
            return Network(layout.module(torso, **options), self.spec)
        readout = functools.partial(layout.module, **options)
        self._recurrent = RecurrentNetwork(readout, torso, memory, self.spec)
        return self._recurrent

    def initial_memory(self, num_envs: int) -> Any:
        return self._recurrent.blank(num_envs) if self._recurrent else None

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Any:
        if not self._recurrent:
            return None
        return self._recurrent.observe(weights, obs, memory[:, : self._recurrent.size])

    def _recall(self, weights: Weights, obs: Array, memory: Any) -> Any:
        """The observations as the network takes them, given the memory that has seen them."""
        if not self._recurrent:
            return obs
        own = None if memory is None else memory[:, : self._recurrent.size]
        return self._recurrent.recall(weights, obs, own)

    def _of_torso(self, features: Array) -> Array:
        """The network's features without any memory."""
        return features[:, : -self._recurrent.size] if self._recurrent else features
