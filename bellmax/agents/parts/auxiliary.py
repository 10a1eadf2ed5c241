"""Auxiliary losses: a second objective for the torso's features, with parameters of its own."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from bellmax.errors import UserError
from bellmax.networks import flax_modules
from bellmax.networks.inputs import structure
from bellmax.networks.network import (
    MUTABLE_IN_TRAINING,
    Weights,
    next_collections,
    own_collections,
    split_variables,
    training_rngs,
    with_own_collections,
)
from bellmax.replay.device import batch_shapes
from bellmax.replay.windows import Window
from bellmax.settings import Part, setting
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

# A torso's features, [B, F], from weights, packed observations, a key, and whether it is training.
Features: TypeAlias = Callable[[Weights, Array, Array, bool], Array]

_NAME = "auxiliary"  # Of its entry among the parameters, the collections and the metrics.
_STREAM = 5  # Folded into the learner's key, which it uses for other things too.


class Encoder:
    """The agent's torso, for an auxiliary loss to call on further observations.

    Attributes:
      spec: the task, with its `num_actions`.
    """

    def __init__(
        self, spec: Spec, features: Features, online: Weights, slow: Weights, key: Array
    ) -> None:
        self.spec = spec
        self._features, self._online, self._slow, self._key = features, online, slow, key

    def online(self, obs: Array) -> Array:
        """The features in training mode, with a gradient.

        Args:
          obs: packed observations with any leading axes, such as `batch.next_obs`.

        Returns:
          Features with the same leading axes, [..., F].
        """
        return self._encode(self._online, obs, train=True)

    def target(self, obs: Array) -> Array:
        """As `online`, but by the target network if the agent has one, and with no gradient."""
        return jax.lax.stop_gradient(self._encode(self._slow, obs, train=False))

    def structure(self, obs: Array) -> Any:
        """Packed observations, [B, ...], in the environment's own structure and with its values.

        This is what a plain Flax torso gets, unless `normalize` is on: a Dict by field name, each
        Box in its shape as float32, and categories as int32.
        """
        return structure(self.spec, obs)

    def _encode(self, weights: Weights, obs: Array, *, train: bool) -> Array:
        self._key, key = jax.random.split(self._key)
        leading = obs.shape[: obs.ndim - len(self.spec.obs_shape)]
        features = self._features(weights, obs.reshape(-1, *self.spec.obs_shape), key, train)
        return features.reshape(*leading, -1)


class Auxiliary(Part):
    """Adds `weight * mean(loss)` to the agent's own loss. It stays out of the priorities.

    `loss` runs inside a Flax Linen module, so it creates its layers inline, and the agent's
    optimizer trains them together with the network.

    Attributes:
      sequence_steps: how many consecutive steps `batch.sequence` holds; 0 gives none. A subclass
        sets it, and may declare it as a setting.
    """

    sequence_steps: ClassVar[int] = 0

    weight: float = setting(1.0, "Multiplies the auxiliary loss.", at_least=0)

    @abc.abstractmethod
    def loss(
        self, features: Array, batch: Batch, encoder: Encoder
    ) -> Array | tuple[Array, Mapping[str, Array]]:
        """The loss of each step of the batch.

        Args:
          features: the torso's at `batch.obs`, from the call that the agent's loss uses, [B, F].
          batch: the agent's n-step windows, with packed observations. Its `sequence` has the single
            steps, if `sequence_steps` asks for them.
          encoder: gives the features of other observations.

        Returns:
          The losses, [B], alone or with a dict of metrics. Each metric's mean is logged as
          `auxiliary/NAME`.
        """


class Objective(NamedTuple):
    """A learner's loss on one batch.

    Attributes:
      loss: the scalar to descend.
      metrics: further scalars to log.
      weights: those that gave it, with the collections as its training call left them.
      features: the torso's in that call, [B, F].
    """

    loss: Array
    metrics: dict[str, Array]
    weights: Weights
    features: Array


class _Layers(nn.Module):
    auxiliary: Auxiliary

    @nn.compact
    def __call__(self, features: Array, batch: Batch, encoder: Encoder) -> Any:
        no_sequence = "batch.sequence is None until the class sets sequence_steps."
        cure = "" if self.auxiliary.sequence_steps else no_sequence
        with flax_modules.explaining_failure(f"{self.auxiliary.choice_name} failed", cure=cure):
            return self.auxiliary.loss(features, batch, encoder)


class AuxiliaryLoss:
    """An agent's `auxiliary` at work. Its variables lie among the learner's weights.

    Without an auxiliary, `init` and `add` change nothing.

    Attributes:
      window_options: those that its batches need.
    """

    def __init__(self, auxiliary: Any, spec: Spec, features: Features) -> None:
        self._auxiliary, self._spec, self._features = auxiliary, spec, features
        self.window_options = {}
        if auxiliary:
            self._layers, self._name = _Layers(auxiliary), auxiliary.choice_name
            if auxiliary.sequence_steps:
                self.window_options = {"sequence_steps": auxiliary.sequence_steps}

    def init(self, weights: Weights, key: Array, window_options: Any, extras: Any) -> Weights:
        """`weights` with fresh variables of its own, for batches with this window and extras."""
        if not self._auxiliary:
            return weights
        key, window = jax.random.fold_in(key, _STREAM), Window.of(window_options)
        shapes = batch_shapes(self._spec, window, (1,), extras)
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        features = self._features(weights, batch.obs, key, False)
        self._require_a_torso(weights, batch.obs, key)
        encoder = Encoder(self._spec, self._features, weights, weights, key)
        with flax_modules.refusing_stray_nnx(self._name):
            variables = self._layers.init(jax.random.fold_in(key, 1), features, batch, encoder)
        params, collections = split_variables(variables, self._name)
        weights = weights._replace(params=weights.params | {_NAME: params})
        collections = with_own_collections(weights.collections, _NAME, collections)
        return weights._replace(collections=collections)

    def add(self, objective: Objective, slow: Weights, batch: Batch, key: Array) -> Objective:
        """The objective with this loss added. `slow` is the target network."""
        if not self._auxiliary:
            return objective
        online, features = objective.weights, objective.features
        own_key, encoder_key = jax.random.split(jax.random.fold_in(key, _STREAM))
        own = own_collections(online.collections, _NAME)
        result, changed = self._layers.apply(
            {"params": online.params[_NAME], **(own or {})},
            *(features, batch, Encoder(self._spec, self._features, online, slow, encoder_key)),
            rngs=training_rngs(own_key),
            mutable=MUTABLE_IN_TRAINING,
        )
        losses, measured = result if isinstance(result, tuple) else (result, {})
        if (shape := getattr(losses, "shape", losses)) != batch.action.shape:
            raise UserError(
                f"{self._name} must return a loss for each step, of shape {batch.action.shape}, "
                f"not {shape}."
            )
        loss = (losses if batch.weight is None else batch.weight * losses).mean()
        metrics = {f"{_NAME}/{name}": jnp.mean(value) for name, value in measured.items()}
        own = next_collections(own, changed, self._name)
        collections = with_own_collections(online.collections, _NAME, own)
        return objective._replace(
            loss=objective.loss + self._auxiliary.weight * loss,
            metrics=objective.metrics | metrics | {f"{_NAME}/loss": loss},
            weights=online._replace(collections=collections),
        )

    def _require_a_torso(self, weights: Weights, obs: Array, key: Array) -> None:
        """Features that are only the observation itself would leave the agent as it is."""

        def features(params: Any) -> Array:
            return self._features(weights._replace(params=params), obs, key, False)

        traced = jax.make_jaxpr(features)(weights.params).jaxpr
        reached = set(traced.invars)
        for step in traced.eqns:
            if any(isinstance(var, Var) and var in reached for var in step.invars):
                reached.update(step.outvars)
        if traced.outvars[0] not in reached:
            raise UserError(
                f"The torso has no layer for {self._name} to train. Give it one, as with "
                "--agent.torso.sizes=64."
            )
