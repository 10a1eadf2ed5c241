"""The learners with one value network: the base of `pqn`, `bc` and the value-based agents."""

import functools
from typing import Any, NamedTuple

import optax
from jax import Array

from bellmax.agents.composed import ComposedLearner
from bellmax.networks import Network
from bellmax.networks.network import Weights
from bellmax.networks.recurrent import RecurrentLayer
from bellmax.networks.recurrent_value import RecurrentNetwork


class NetworkState(NamedTuple):
    weights: Weights
    optimizer: optax.OptState


class NetworkLearner(ComposedLearner):
    """A learner whose `network` is a torso, perhaps an RNN, and outputs for each action."""

    network: Any

    def _make_network(self, memory: RecurrentLayer | None, **options: Any) -> None:
        """Sets `network` to a `ValueNetwork` with these `options`, behind any recurrent layer."""
        make_module: Any = functools.partial(self.layout.module, **options)
        self._rnn_size = memory.size if memory else 0
        if memory:
            self.network = RecurrentNetwork(make_module, self.agent.torso, memory, self.spec)
        else:
            self.network = Network(make_module(self.agent.torso), self.spec)

    def init(self, key: Array) -> Any:
        weights = self.network.init(key, normalize=self.agent.normalize)
        weights = self._with_variables_of_parts(weights, key)
        return NetworkState(weights, self.agent.optimizer.init(weights.params))

    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        forward = self.network.apply(weights, obs, train_key=key if train else None)
        return self._without_rnn(forward.features)

    def _without_rnn(self, features: Array) -> Array:
        """Drops the RNN state, which a recurrent network appends to the torso's features."""
        return features[:, : -self._rnn_size] if self._rnn_size else features

    def _is_torso(self, path: list[str]) -> bool:
        return path[0] in self.network.torso_layers
