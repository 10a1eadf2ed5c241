"""Calling a value agent's network, for training and for acting."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.branching import Listed
from bellmax.agents.composed import ComposedLearner
from bellmax.agents.parts.heads import Evaluate
from bellmax.agents.streams import Stream
from bellmax.agents.value import members
from bellmax.agents.value.priors import Priors
from bellmax.agents.value_hooks import ConditionedObs, ValueHooks
from bellmax.losses.rescaling import unsquash
from bellmax.networks import Forward
from bellmax.networks.network import Weights
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent


class QFunction(ComposedLearner):
    """The network of a `ValueLearner`.

    Attributes:
      network: the torso and the output layers.
    """

    agent: "ValueAgent"

    def __init__(self, agent: "ValueAgent", spec: Spec, *, needs_list: bool) -> None:
        super().__init__(agent, spec, needs_list=needs_list)
        self.network: Any = self._make_value_network(
            agent.memory,
            outputs=agent.head.outputs,
            dueling=agent.dueling,
            shared_streams=agent.shared_streams,
            noise=agent.noise,
            noise_cut=agent.noise_cut,
            output_bias=agent.output_bias,
        )
        self._conditioners = [part for part in self.value_hooks if part.condition_size]
        has_priors = agent.ensemble and agent.ensemble.prior_scale
        self._priors = Priors(agent, spec, self.layout) if has_priors else None

    @property
    def value_hooks(self) -> list[ValueHooks]:
        """The parts that have `ValueHooks`."""
        return [part for part in self.hooks if isinstance(part, ValueHooks)]

    def evaluate(
        self,
        weights: Weights,
        obs: Any,
        key: Array | None = None,
        *,
        augment: bool = False,
        layout: Listed | None = None,
    ) -> Evaluate:
        """Binds the network to one member's weights and a batch, outside training mode.

        Args:
          weights: the online or the target network's.
          obs: B packed observations, or a batch's `obs` or `next_obs` inside an update.
          key: draws the noise of noisy layers. Without one there is no noise.
          augment: whether any augmentation applies, which needs a `key`.
          layout: how to read the outputs; by default as in training.
        """
        return _Evaluation(self, weights, obs, key, augment, layout or self.layout)

    def forward(
        self,
        weights: Weights,
        obs: Any,
        levels: Array | None,
        key: Array | None,
        *,
        augment: bool = False,
        train: bool = False,
    ) -> Forward:
        """Runs the network once. Its outputs are unscaled, and include a member's prior."""
        condition = self._blank_condition(len(obs))
        if isinstance(obs, ConditionedObs):
            obs, condition = obs.obs, self._conditioners[0].embed_condition(weights, obs.condition)
        embedding = None if levels is None else self.agent.head.embed(levels)
        options = {} if key is None else self.call_options(key, augment=augment, train=train)
        forward = self.network.apply(weights, obs, embedding, condition, **options)
        outputs = unsquash(forward.outputs) if self.agent.rescales else forward.outputs
        if self._priors:
            outputs = self.agent.head.shifted(outputs, self._priors.values(weights, obs))
        return forward._replace(outputs=outputs)

    def call_options(self, key: Array, *, augment: bool, train: bool) -> dict[str, Any]:
        """Derives the random streams of one call, as keyword arguments of `Network.apply`."""
        agent, options = self.agent, dict[str, Any]()
        if train:
            options["train_key"] = jax.random.fold_in(key, Stream.TRAINING)
        if agent.noise:
            name = "shared_noise" if agent.shared_noise else "noise"
            options["rngs"] = {name: jax.random.fold_in(key, Stream.NOISE)}
        if augment and agent.augment:
            key = jax.random.fold_in(key, Stream.AUGMENTATION)
            options["augment"] = lambda images: agent.augment.apply_to_each(images, key)
        return options

    def features(
        self, weights: Weights, obs: Array, key: Array | None = None, train: bool = False
    ) -> Array:
        forward = self.forward(
            self.first_member(weights), obs, None, key, augment=True, train=train
        )
        return self._without_rnn(forward.features)

    def first_member(self, weights: Weights) -> Weights:
        """Returns the weights of an ensemble's first member, or those of the only network."""
        return members.pick(weights, 0) if self.agent.ensemble else weights

    def _without_rnn(self, features: Array) -> Array:
        return features[:, : -self.agent.memory.size] if self.agent.memory else features

    def _is_torso(self, path: list[str]) -> bool:
        return path[0] in self.network.torso_layers

    def _blank_condition(self, size: int) -> Array | None:
        return (
            jnp.zeros((size, self._conditioners[0].condition_size)) if self._conditioners else None
        )

    def _fresh_weights(self, key: Array) -> Weights:
        agent = self.agent
        levels = agent.head.levels("prediction", 1, None)
        embedding = None if levels is None else agent.head.embed(levels)

        def init(key: Array) -> Weights:
            condition = self._blank_condition(1)
            return self.network.init(key, embedding, condition, normalize=agent.normalize)

        if agent.ensemble:
            shared = self.network.torso_layers if agent.shares_torso else None
            weights = members.fresh(init, key, agent.ensemble.members, shared)
        else:
            weights = init(key)
        if self._priors:
            weights = self._priors.init(weights, jax.random.fold_in(key, Stream.PRIORS))
        return self._with_variables_of_parts(weights, key)


@dataclasses.dataclass
class _Evaluation:
    """An `Evaluate`. Its calls share their noise, and XLA computes their common layers once."""

    function: QFunction
    weights: Weights
    obs: Any
    key: Array | None
    augment: bool
    layout: Listed

    def __call__(self, levels: Array | None) -> Array:
        return self.layout.read(self._forward(levels).outputs)

    @property
    def features(self) -> Array:
        return self._forward(None).features

    def _forward(self, levels: Array | None) -> Forward:
        return self.function.forward(self.weights, self.obs, levels, self.key, augment=self.augment)
