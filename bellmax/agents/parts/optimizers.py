"""Optimizers: Optax transformations with clipping and a learning-rate schedule."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.errors import UserError, describe
from bellmax.settings import Part, Ref, Span, setting

# Below this many parameters, launching an operation costs more than its arithmetic, so the
# optimizer works on one flat vector. This shapes the saved state: it is part of the format.
_FLAT_PARAMETERS = 200_000


class Optimizer(Part):
    """How gradients become parameter changes."""

    elementwise: ClassVar[bool] = False  # Whether it is blind to the shapes of the parameters.

    clip_norm: float | None = setting(10.0, "Clip the gradient's global norm to this.", above=0)
    clip_value: float | None = setting(None, "Clip each gradient element to this.", above=0)
    decay_steps: Span | None = setting(
        None, "The learning rate falls linearly over this span; none keeps it.", at_least=1
    )
    decay_to: float = setting(
        0.02, "The share of the learning rate left after the decay.", at_least=0, at_most=1
    )

    @abc.abstractmethod
    def transformation(self) -> optax.GradientTransformation:
        """The optimizer itself, without clipping or decay."""

    @classmethod
    def adopt(cls, value: Any) -> "Optimizer | None":
        if isinstance(value, optax.GradientTransformation):
            return Given(instance=Ref("<given from Python>:<transformation>", value))
        return Optax(factory=value) if callable(value) else None

    def init(self, params: Any) -> optax.OptState:
        return self._chain(params).init(params)

    def step(
        self, params: Any, grads: Any, state: optax.OptState, steps: Array
    ) -> tuple[Any, optax.OptState]:
        """New parameters and state, after `steps` steps of the run."""
        changes, state = self._chain(params).update(grads, state, params)
        if self.decay_steps is not None:
            scale = 1 - (1 - self.decay_to) * jnp.minimum(steps / float(self.decay_steps), 1)
            changes = jax.tree.map(lambda change: change * scale, changes)
        return optax.apply_updates(params, changes), state

    def _chain(self, params: Any) -> optax.GradientTransformation:
        chain = optax.chain(
            *([optax.clip(self.clip_value)] if self.clip_value else []),
            *([optax.clip_by_global_norm(self.clip_norm)] if self.clip_norm else []),
            self.transformation(),
        )
        small = sum(leaf.size for leaf in jax.tree.leaves(params)) < _FLAT_PARAMETERS
        return optax.flatten(chain) if self.elementwise and small else chain


class _WithRate(Optimizer):
    learning_rate: float = setting(1e-3, "The learning rate.", above=0)


class _WithMoments(_WithRate):
    elementwise = True

    beta1: float = setting(0.9, "Decay of the gradient's running mean.", at_least=0, below=1)
    beta2: float = setting(0.999, "Decay of its running square.", at_least=0, below=1)
    eps: float = setting(1e-8, "Added to the denominator.", above=0)


class Adam(_WithMoments, name="adam"):
    """Adam (Kingma and Ba, 2015)."""

    weight_decay: float = setting(
        0.0, "Each update shrinks the parameters by this times the rate, as in AdamW.", at_least=0
    )

    def transformation(self) -> optax.GradientTransformation:
        common = (self.learning_rate, self.beta1, self.beta2, self.eps)
        if self.weight_decay:
            return optax.adamw(*common, weight_decay=self.weight_decay)
        return optax.adam(*common)


class RAdam(_WithMoments, name="radam"):
    """Rectified Adam (Liu et al., 2020)."""

    def transformation(self) -> optax.GradientTransformation:
        return optax.radam(self.learning_rate, self.beta1, self.beta2, self.eps)


class RMSProp(_WithRate, name="rmsprop"):
    """RMSProp, centred as in the original DQN."""

    elementwise = True

    beta2: float = setting(0.95, "Decay of the gradient's running square.", at_least=0, below=1)
    eps: float = setting(1e-5, "Added under the square root.", above=0)
    centered: bool = setting(True, "Divide by the spread of the gradient, not its size.")

    def transformation(self) -> optax.GradientTransformation:
        return optax.rmsprop(self.learning_rate, self.beta2, self.eps, centered=self.centered)


class Optax(_WithRate, name="optax"):
    """Any function from a learning rate to an Optax transformation."""

    factory: Ref = setting(Ref("optax:sgd"), "The function, as module:name.")
    args: dict[str, Any] = setting({}, "Its other keyword arguments, as JSON.")

    def transformation(self) -> optax.GradientTransformation:
        factory = self.factory.get()
        try:
            return optax.GradientTransformation(*factory(self.learning_rate, **self.args))
        except TypeError as error:
            raise UserError(
                f"{self.factory.name} must take a learning rate and return an Optax "
                f"transformation ({describe(error)}). Check --agent.optimizer.args."
            ) from error


class Given(Optimizer, name="given"):
    """A finished Optax transformation, with its own learning rate."""

    instance: Ref = setting(Ref(""), "The transformation, as module:name.")
    clip_norm: float | None = None

    def transformation(self) -> optax.GradientTransformation:
        return self.instance.get()
