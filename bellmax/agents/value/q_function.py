"""Calls a value agent's network, for training and for acting."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.layout import Layout
from bellmax.agents.network_learner import NetworkLearner
from bellmax.agents.normalization import with_cost_statistics
from bellmax.agents.parts.heads import Evaluate
from bellmax.agents.parts.risk import Risk
from bellmax.agents.streams import Stream
from bellmax.agents.value import members
from bellmax.agents.value_hooks import ValueHooks
from bellmax.networks.network import Forward, Weights
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent


@dataclasses.dataclass
class Evaluation:
    """An `Evaluate`. Its calls share their noise, and XLA computes their common layers once."""

    function: "QFunction"
    weights: Weights
    obs: Any
    layout: Layout
    key: Array | None = None
    augment: bool = False

    def __call__(self, levels: Array | None) -> Array:
        return self.layout.read(self.forward(levels).outputs)

    @property
    def features(self) -> Array:
        return self.forward(None).features

    def forward(self, levels: Array | None, *, train: bool = False) -> Forward:
        function, apply = self.function, self.function.network.apply
        for part in function.value_hooks:
            apply = part.wrap_network(function, apply)
        embedding = None if levels is None else function.agent.head.embed(levels)
        options = {} if self.key is None else function.call_options(self.key, self.augment, train)
        return apply(self.weights, self.obs, embedding, **options)


class QFunction(NetworkLearner):
    """The network of a `ValueLearner`.

    Attributes:
      value_hooks: the parts among `hooks` that are `ValueHooks`.
    """

    agent: "ValueAgent"
    value_hooks: list[ValueHooks]

    def __init__(self, agent: "ValueAgent", spec: Spec, *, needs_list: bool) -> None:
        super().__init__(agent, spec, needs_list=needs_list)
        self._make_network(
            agent.memory,
            outputs=agent.head.outputs,
            dueling=agent.dueling,
            shared_streams=agent.shared_streams,
            noise=agent.noise,
            noise_cut=agent.noise_cut,
            output_bias=agent.output_bias,
        )

    def evaluate(
        self, weights: Weights, obs: Any, key: Array | None = None, *, augment: bool = False
    ) -> Evaluation:
        """Binds one network's `weights` to packed observations, or to a batch's `obs`.

        Noisy layers draw their noise from `key`, and so does any augmentation if `augment` is set.
        """
        return Evaluation(self, weights, obs, self.layout, key, augment)

    def action_scores(self, evaluate: Evaluate, risk: Risk, key: Array | None) -> Array:
        """Scores each action under a risk measure, [B, A]. `key` draws IQN's levels."""
        head = self.agent.head
        if risk.has_own_scores:
            return risk.action_scores(head, evaluate)
        return head.scores(evaluate, head.levels("score", len(evaluate.obs), key), risk)

    def call_options(self, key: Array, augment: bool, train: bool) -> dict[str, Any]:
        """Derives the random streams of one call, as keyword arguments of `Network.apply`."""
        agent, options = self.agent, dict[str, Any]()
        if train:
            options["train_key"] = jax.random.fold_in(key, Stream.TRAINING)
        if agent.noise:
            name = "shared_noise" if agent.shared_noise else "noise"
            options["rngs"] = {name: jax.random.fold_in(key, Stream.NOISE)}
        if augment and agent.augment:
            options["augment"] = agent.augment.bind(jax.random.fold_in(key, Stream.AUGMENTATION))
        return options

    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        evaluate = self.evaluate(self.first_member(weights), obs, key, augment=True)
        return self._without_rnn(evaluate.forward(None, train=train).features)

    def first_member(self, weights: Weights) -> Weights:
        """Returns the weights of an ensemble's first member, or those of the only network."""
        return members.pick(weights, 0) if self.agent.ensemble else weights

    def _fresh_weights(self, key: Array) -> Weights:
        agent = self.agent
        levels = agent.head.levels("prediction", 1, None)
        embedding = None if levels is None else agent.head.embed(levels)
        conditions = [
            jnp.zeros((1, p.condition_size)) for p in self.value_hooks if p.condition_size
        ]

        def init(key: Array) -> Weights:
            return self.network.init(key, embedding, *conditions, normalize=agent.normalize)

        if not agent.ensemble:
            return self._with_variables_of_parts(init(key), key)
        shared = self.network.torso_layers if agent.shares_torso else None
        weights = members.fresh(init, key, agent.ensemble.members, shared)
        return with_cost_statistics(self._with_variables_of_parts(weights, key))
