"""Heads: how the return of an action is represented, and the loss that fits it."""

import abc
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import losses
from bellmax.agents.parts.risk import Risk
from bellmax.errors import UserError
from bellmax.settings import Part, setting

# A network that has been given its weights and observations: levels [B, N] or None -> [B, A, N].
Evaluate: TypeAlias = Callable[[Array | None], Array]
Role: TypeAlias = Literal["prediction", "target", "score"]


class Target(NamedTuple):
    """The target `offset + discount * Z(s', policy)`, before a head has given it a form.

    Attributes:
      outputs: the head's outputs at the next state, [B, A, N].
      policy: the backup's action probabilities there, [B, A].
      offset: the reward and the backup's own terms, [B].
      discount: [B].
    """

    outputs: Array
    policy: Array
    offset: Array
    discount: Array

    def outcomes(self) -> Array:
        """[B, N], averaging the actions at each level."""
        mixed = (self.policy[..., None] * self.outputs).sum(axis=1)
        return self.offset[:, None] + self.discount[:, None] * mixed


class Head(Part):
    """What the network predicts for each action."""

    distributional: ClassVar[bool] = True

    @property
    def outputs(self) -> int:
        """The network's outputs per action, and per level where levels are inputs."""
        return 1

    def levels(self, role: Role, batch_size: int, key: Array | None) -> Array | None:
        """The levels to evaluate the network at, [B, N], if it takes any. No key, no randomness."""
        return None

    def embed(self, levels: Array) -> Array:
        """Levels as the network takes them, [B, N, C]."""
        return levels[..., None]

    def mean(self, outputs: Array) -> Array:
        """Expected returns, [B, A], from outputs, [B, A, N]."""
        return outputs.mean(axis=-1)

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        """The worth of each action under `risk`, [B, A]."""
        return self.mean(evaluate(levels))

    @abc.abstractmethod
    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """The loss and the error for priorities, both [B], from the taken action's [B, N]."""

    def fitted_to(self, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """The `target` and `levels` that a `Loss` gets in place of this head's own."""
        outcomes = target.outcomes()
        if levels is None:
            levels = jnp.tile(losses.quantile_levels(self.outputs), (len(outcomes), 1))
        return outcomes, levels

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        """Return quantiles, [B, A, L], at `levels` [B, L]."""
        raise UserError(
            f"A {self.choice_name} head has no return distribution. Do without it, or train an "
            "agent such as qrdqn, iqn or c51."
        )


class Scalar(Head, name="scalar"):
    """The expected return alone."""

    distributional = False

    kappa: float | None = setting(
        1.0, "The Huber threshold; none gives half the squared error.", above=0
    )

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        q, y = prediction[:, 0], target.outcomes()[:, 0]
        return losses.td_loss(q, y, kappa=self.kappa), y - q


class Categorical(Head, name="categorical"):
    """Probabilities of fixed, evenly spaced returns (Bellemare et al., 2017, C51)."""

    num_atoms: int = setting(51, "Returns that get a probability.", at_least=2)
    low: float = setting(-10.0, "The lowest of them, after scaling. Lower returns count as it.")
    high: float = setting(10.0, "The highest of them, after scaling. Higher returns count as it.")

    def check(self) -> None:
        if self.low >= self.high:
            raise UserError("--agent.head.low must be below --agent.head.high.")

    @property
    def outputs(self) -> int:
        return self.num_atoms

    @property
    def support(self) -> Array:
        return jnp.asarray(np.linspace(self.low, self.high, self.num_atoms), jnp.float32)

    def mean(self, outputs: Array) -> Array:
        return (jax.nn.softmax(outputs) * self.support).sum(axis=-1)

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        if risk.is_neutral:
            return self.mean(evaluate(None))
        weights = losses.risk_weights(jax.nn.softmax(evaluate(None)), risk.distort)
        return (weights * self.support).sum(axis=-1)

    def probabilities(self, target: Target) -> Array:
        """The target on the support, [B, N]: the actions are mixed, and then projected once."""
        mixed = (target.policy[..., None] * jax.nn.softmax(target.outputs)).sum(axis=1)
        outcomes = target.offset[:, None] + target.discount[:, None] * self.support
        return losses.project(outcomes, mixed, self.support)

    def fitted_to(self, target: Target, levels: Array | None) -> tuple[Array, Array]:
        return self.probabilities(target), jnp.tile(self.support, (len(target.offset), 1))

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        loss = losses.cross_entropy(prediction, self.probabilities(target))
        return loss, loss

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        below = jax.nn.softmax(evaluate(None)).cumsum(axis=-1)[..., None, :-1]
        return self.support[(below < levels[:, None, :, None]).sum(axis=-1)]


class _QuantileRegression(Head):
    kappa: float = setting(
        1.0, "The Huber threshold. Only a small one learns true quantiles.", at_least=0
    )

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        loss = losses.quantile_huber(prediction, target.outcomes(), levels, kappa=self.kappa)
        return loss, loss


class Quantile(_QuantileRegression, name="quantile"):
    """Quantiles at fixed, evenly spaced levels (Dabney et al., 2018, QR-DQN)."""

    num_quantiles: int = setting(32, "Quantiles per action.", at_least=1)

    @property
    def outputs(self) -> int:
        return self.num_quantiles

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        if risk.is_neutral:
            return self.mean(evaluate(None))
        with jax.ensure_compile_time_eval():
            weights = losses.risk_weights(jnp.full(self.outputs, 1 / self.outputs), risk.distort)
        return jnp.sort(evaluate(None), axis=-1) @ weights

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        known = losses.quantile_levels(self.num_quantiles)
        interpolate = jnp.vectorize(jnp.interp, signature="(l),(n),(n)->(l)")
        return interpolate(levels[:, None], known, jnp.sort(evaluate(None), axis=-1))


class Implicit(_QuantileRegression, name="implicit"):
    """Quantiles at any level, which is an input of the network (Dabney et al., 2018, IQN)."""

    prediction_samples: int = setting(8, "Levels drawn for the prediction (N).", at_least=1)
    target_samples: int = setting(8, "Levels drawn for the target (N').", at_least=1)
    score_samples: int = setting(32, "Levels drawn for choosing an action (K).", at_least=1)
    cosines: int = setting(64, "The size of a level's cosine embedding.", at_least=1)
    first_cosine: int = setting(1, "The index of the embedding's first cosine.", at_least=0)

    def levels(self, role: Role, batch_size: int, key: Array | None) -> Array:
        count = getattr(self, f"{role}_samples")
        if key is None:
            return jnp.broadcast_to(losses.quantile_levels(count), (batch_size, count))
        return jax.random.uniform(key, (batch_size, count))

    def embed(self, levels: Array) -> Array:
        return losses.cosine_embedding(levels, self.cosines, first=self.first_cosine)

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        assert levels is not None
        return self.mean(evaluate(risk.distort(levels)))

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        return evaluate(levels)
