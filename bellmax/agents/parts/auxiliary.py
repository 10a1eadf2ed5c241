"""Auxiliary losses: a second objective for the torso's features, with parameters of its own."""

import abc
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Var

from bellmax.agents.hooks import ExtraLoss, Hooks, TrainingPass
from bellmax.agents.parts.heads.base import expect_shape
from bellmax.agents.streams import Stream
from bellmax.errors import UserError
from bellmax.networks import flax_modules, network
from bellmax.networks.inputs import structure
from bellmax.networks.network import Weights
from bellmax.replay.device import batch_shapes
from bellmax.replay.windows import Window
from bellmax.settings import Part, setting
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.composed import ComposedLearner


class Encoder:
    """The agent's torso, for an auxiliary loss to call on further observations.

    Attributes:
      spec: the task, with its `num_actions`.
    """

    def __init__(
        self, learner: "ComposedLearner", online: Weights, slow: Weights, key: Array
    ) -> None:
        self.spec = learner.spec
        self._features, self._online, self._slow, self._key = learner.features, online, slow, key

    def online(self, obs: Array) -> Array:
        """Computes features, [..., F], in training mode and with a gradient.

        The packed observations `obs` may have any leading axes.
        """
        return self._encode(self._online, obs, train=True)

    def target(self, obs: Array) -> Array:
        """Computes features with the target network, if there is one, and without a gradient."""
        return jax.lax.stop_gradient(self._encode(self._slow, obs, train=False))

    def structure(self, obs: Array) -> Any:
        """Unpacks observations, [B, ...], into the environment's own structure and values.

        This is what a plain Flax torso gets, unless `normalize` is on: a Dict by field name, each
        Box in its shape as float32, and categories as int32.
        """
        return structure(self.spec, obs)

    def _encode(self, weights: Weights, obs: Array, *, train: bool) -> Array:
        self._key, key = jax.random.split(self._key)
        leading = obs.shape[: obs.ndim - len(self.spec.obs_shape)]
        features = self._features(weights, obs.reshape(-1, *self.spec.obs_shape), key, train)
        return features.reshape(*leading, -1)


class Auxiliary(Hooks, Part):
    """Adds `weight * mean(loss)` to the agent's own loss. It does not affect priorities.

    `loss` runs inside a Flax Linen module, so it creates its layers inline, and the agent's
    optimizer trains them together with the network.

    Attributes:
      sequence_steps: how many consecutive steps `batch.sequence` holds; 0 gives none. A subclass
        sets it, and may declare it as a setting.
    """

    owner = "auxiliary"
    sequence_steps: ClassVar[int] = 0

    weight: float = setting(1.0, "The weight of the auxiliary loss.", at_least=0)

    @abc.abstractmethod
    def loss(
        self, features: Array, batch: Batch, encoder: Encoder
    ) -> Array | tuple[Array, Mapping[str, Array]]:
        """Computes the loss of each step of the batch.

        Args:
          features: the torso's features at `batch.obs`, as the agent's own loss uses them, [B, F].
          batch: the agent's n-step transitions, with packed observations. Its `sequence` has the
            single steps, if `sequence_steps` asks for them.
          encoder: gives the features of other observations.

        Returns:
          The losses, [B], alone or with a dict of metrics. Each metric's mean is logged as
          `auxiliary/NAME`.
        """

    def own_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, Stream.AUXILIARY)

    def window_options(self) -> dict[str, Any]:
        return {"sequence_steps": self.sequence_steps} if self.sequence_steps else {}

    def init_variables(
        self, learner: "ComposedLearner", weights: Weights, key: Array
    ) -> tuple[Any, Any]:
        window = Window(**self.window_options())
        shapes = batch_shapes(learner.spec, window, (1,), learner.initial_extras(1))
        batch = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)

        def features(params: Any) -> Array:
            return learner.features(weights._replace(params=params), batch.obs, key)

        if not _depends_on_inputs(features, weights.params):
            raise UserError(
                f"The torso has no layer for {self.choice_name} to train. Give it one, as with "
                "--agent.torso.sizes=64."
            )
        arguments = features(weights.params), batch, Encoder(learner, weights, weights, key)
        with flax_modules.refusing_stray_nnx(self.choice_name):
            variables = _Layers(self).init(jax.random.fold_in(key, 1), *arguments)
        return network.split_variables(variables, self.choice_name)

    def extra_loss(
        self, learner: "ComposedLearner", current: TrainingPass, key: Array
    ) -> ExtraLoss:
        weights, batch = current.weights, self._with_own_sequence(learner, current.batch)
        own_key, encoder_key = jax.random.split(key)
        result, changed = _Layers(self).apply(
            {"params": self.own_params(weights), **(self.own_state(weights) or {})},
            current.features,
            batch,
            Encoder(learner, weights, current.target_weights, encoder_key),
            rngs=network.training_rngs(own_key),
            mutable=network.MUTABLE_IN_TRAINING,
        )
        losses, measured = result if isinstance(result, tuple) else (result, {})
        expect_shape(self, "a loss for each step", losses, batch.action.shape)
        measured = {**measured, "loss": batch.mean(losses)}
        metrics = {f"auxiliary/{name}": jnp.mean(value) for name, value in measured.items()}
        state = network.next_collections(self.own_state(weights), changed, self.choice_name)
        return ExtraLoss(self.weight * measured["loss"], metrics, state)

    def _with_own_sequence(self, learner: "ComposedLearner", batch: Batch) -> Batch:
        """Cuts `batch.sequence` to this part's length, since another part may need more steps."""
        steps, length = batch.sequence, self.sequence_steps
        if not length or steps is None:
            return batch
        options, total = learner.window_options(), steps.action.shape[1]
        first = 0 if total == length else options.get("burn_in_steps", 0)
        # `obs` and `mask` have one more entry than the others.
        steps = jax.tree.map(lambda x: x[:, first : first + length + x.shape[1] - total], steps)
        return batch._replace(sequence=steps)


class _Layers(nn.Module):
    auxiliary: Auxiliary

    @nn.compact
    def __call__(self, features: Array, batch: Batch, encoder: Encoder) -> Any:
        no_sequence = "batch.sequence is None until the class sets sequence_steps."
        cure = "" if self.auxiliary.sequence_steps else no_sequence
        with flax_modules.explaining_failure(f"{self.auxiliary.choice_name} failed", cure=cure):
            return self.auxiliary.loss(features, batch, encoder)


def _depends_on_inputs(function: Callable[[Any], Array], inputs: Any) -> bool:
    traced = jax.make_jaxpr(function)(inputs).jaxpr
    reached = set(traced.invars)
    for step in traced.eqns:
        if any(isinstance(var, Var) and var in reached for var in step.invars):
            reached.update(step.outvars)
    return traced.outvars[0] in reached
