"""Optimizers: Optax transformations with clipping and a learning-rate schedule."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bellmax.errors import UserError, describe
from bellmax.hardware import keys
from bellmax.hardware.packing import is_key
from bellmax.settings import Part, Ref, Span, setting

# Below this many parameters, launching an operation costs more than its arithmetic, so the
# optimizer works on one flat vector. This shapes the saved state: it is part of the format.
_FLAT_PARAMETERS = 200_000


class Optimizer(Part):
    """How gradients become parameter changes.

    Gradients are clipped by value and then by norm, pass through `transformation`, and are scaled
    by the decay. An optimizer of your own overrides `transformation`. Any Optax function or
    ready-made transformation can also be given where an optimizer is expected.

    Attributes:
      elementwise: whether it ignores the parameters' shapes, so that a small network can be
        optimised as one flat vector.
    """

    elementwise: ClassVar[bool] = False

    clip_norm: float | None = setting(10.0, "Gradient clipping: the largest global norm.", above=0)
    clip_value: float | None = setting(
        None, "Gradient clipping: the largest size of each element.", above=0
    )
    decay_steps: Span | None = setting(
        None,
        "Decay the learning rate linearly over this many steps. none keeps it constant.",
        at_least=1,
    )
    decay_to: float = setting(
        0.02, "The final learning rate, as a fraction of the initial one.", at_least=0, at_most=1
    )

    @abc.abstractmethod
    def transformation(self) -> optax.GradientTransformation:
        """Returns the optimizer itself, with its learning rate but without clipping or decay.

        Its state may be any tree of JAX arrays, random keys among them.
        """

    @classmethod
    def adopt(cls, value: Any) -> "Optimizer | None":
        """Wraps an Optax transformation, or a function that makes one, as an optimizer."""
        if isinstance(value, optax.GradientTransformation):
            return Given(instance=Ref("<given from Python>:<transformation>", value))
        return Optax(factory=value) if callable(value) else None

    def init(self, params: Any) -> optax.OptState:
        """Returns the state before the first step, for any tree of `params`.

        It holds only plain arrays, so that any loop can carry, copy and save it: a random key is
        stored as its data, and no type is weak.
        """
        return jax.tree.map(_to_carried, self._chain(params).init(params))

    def step(
        self, params: Any, grads: Any, state: optax.OptState, steps: Array
    ) -> tuple[Any, optax.OptState]:
        """Returns the parameters and the state after one gradient step at the run's `steps`.

        Raises UserError if the transformation needs more than gradients and parameters.
        """
        chain = self._chain(params)
        template = jax.eval_shape(chain.init, params)
        state = jax.tree.map(_from_carried, template, state)
        if not _is_small(params):
            # A layer is then changed only once no gradient needs it, so XLA does not copy it.
            grads = jax.lax.optimization_barrier(grads)
        try:
            changes, state = chain.update(grads, state, params)
        except (TypeError, ValueError) as error:
            raise UserError(
                "The optimizer cannot step from gradients and parameters alone "
                f"({describe(error)}). Choose another --agent.optimizer; one that needs the "
                "loss's value or a line search does not fit."
            ) from error
        if self.decay_steps is not None:
            scale = 1 - (1 - self.decay_to) * jnp.minimum(steps / float(self.decay_steps), 1)
            changes = jax.tree.map(lambda change: change * scale, changes)
        return optax.apply_updates(params, changes), jax.tree.map(_to_carried, state)

    def _chain(self, params: Any) -> optax.GradientTransformation:
        chain = optax.chain(
            *([optax.clip(self.clip_value)] if self.clip_value else []),
            *([optax.clip_by_global_norm(self.clip_norm)] if self.clip_norm else []),
            self.transformation(),
        )
        return optax.flatten(chain) if self.elementwise and _is_small(params) else chain


def _is_small(params: Any) -> bool:
    return sum(leaf.size for leaf in jax.tree.leaves(params)) < _FLAT_PARAMETERS


def _to_carried(leaf: Any) -> Array:
    if is_key(leaf):
        return jax.random.key_data(leaf)
    return jnp.asarray(leaf, jnp.result_type(leaf))  # A type that is asked for by name is strong.


def _from_carried(original: Any, leaf: Array) -> Array:
    return keys.from_data(leaf, original.dtype) if is_key(original) else leaf


class _WithRate(Optimizer):
    learning_rate: float = setting(1e-3, "The learning rate.", above=0)


class _WithMoments(_WithRate):
    elementwise = True

    beta1: float = setting(0.9, "The decay rate of the first moment.", at_least=0, below=1)
    beta2: float = setting(0.999, "The decay rate of the second moment.", at_least=0, below=1)
    eps: float = setting(1e-8, "The epsilon that is added to the denominator.", above=0)


class Adam(_WithMoments, name="adam"):
    """Adam (Kingma and Ba, 2015).

    Each step is -learning_rate * m / (sqrt(v) + eps), where m and v are the bias-corrected running
    means of the gradient and of its square.
    """

    weight_decay: float = setting(0.0, "Decoupled weight decay, as in AdamW.", at_least=0)

    def transformation(self) -> optax.GradientTransformation:
        common = (self.learning_rate, self.beta1, self.beta2, self.eps)
        if self.weight_decay:
            return optax.adamw(*common, weight_decay=self.weight_decay)
        return optax.adam(*common)


class RAdam(_WithMoments, name="radam"):
    """Rectified Adam (Liu et al., 2020).

    Takes plain momentum steps until the second moment is reliable, and then phases in Adam's
    scaling, so it needs no warm-up.
    """

    def transformation(self) -> optax.GradientTransformation:
        return optax.radam(self.learning_rate, self.beta1, self.beta2, self.eps)


class RMSProp(_WithRate, name="rmsprop"):
    """RMSProp, centred as in the original DQN.

    Each step is -learning_rate * g / sqrt(v - m^2 + eps), where m and v are the running means of
    the gradient g and of its square. Without `centered`, m is 0.
    """

    elementwise = True

    beta2: float = setting(0.95, "The decay rate of the second moment.", at_least=0, below=1)
    eps: float = setting(1e-5, "The epsilon that is added under the square root.", above=0)
    centered: bool = setting(True, "Divide by the gradient's standard deviation, not its RMS.")

    def transformation(self) -> optax.GradientTransformation:
        return optax.rmsprop(self.learning_rate, self.beta2, self.eps, centered=self.centered)


class Optax(_WithRate, name="optax"):
    """Any function from a learning rate to an Optax transformation.

    It is called as `factory(learning_rate, **args)`. Its updates get gradients and parameters, so
    one that also needs the loss, such as `optax.lbfgs`, is refused.
    """

    factory: Ref = setting(
        Ref("optax:sgd"), "The function that makes the optimizer, as module:name."
    )
    args: dict = setting({}, "Further keyword arguments for the factory, as JSON.")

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
    """A ready-made Optax transformation, with its own learning rate.

    Unlike the other optimizers, it clips nothing unless `clip_norm` or `clip_value` is set.
    """

    instance: Ref = setting(Ref(""), "The Optax transformation, as module:name.")
    clip_norm: float | None = None

    def transformation(self) -> optax.GradientTransformation:
        return self.instance.get()
