"""The interface of a head, and the scalar head of DQN."""

import abc
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.parts.risk import Risk
from bellmax.errors import UserError
from bellmax.networks.network import Weights
from bellmax.settings import Part, setting

Role: TypeAlias = Literal["prediction", "target", "score"]


class Evaluate(Protocol):
    """The network, bound to its `weights` and to a batch of B observations, `obs`."""

    weights: Weights
    obs: Any

    def __call__(self, levels: Array | None) -> Array:
        """Returns the outputs, [B, A, N], at the quantile levels [B, N] if the head takes any."""

    @property
    def features(self) -> Array:
        """The input of the output layers, [B, F]."""


class Target(NamedTuple):
    """The ingredients of the Bellman target `offset + discount * Z(s', policy)`.

    `Z(s', policy)` is the return from the next state under the backup's policy. Each head combines
    the ingredients in its own representation of returns.

    Attributes:
      outputs: the head's outputs at the next state, [B, A, N].
      policy: the backup's action probabilities there, [B, A].
      offset: the reward, plus the backup's reward term and discounted bonus, [B].
      discount: `gamma^m` after m steps, or 0 after a termination, [B].
    """

    outputs: Array
    policy: Array
    offset: Array
    discount: Array

    @classmethod
    def certain(cls, outcomes: Array) -> "Target":
        """Makes the target whose `outcomes` are these, [B, N]."""
        ones = jnp.ones(len(outcomes))
        return cls(outcomes[:, None], ones[:, None], jnp.zeros_like(ones), ones)

    def outcomes(self) -> Array:
        """Computes the N equally likely target returns, [B, N], if the outputs are returns."""
        mixed = (self.policy[..., None] * self.outputs).sum(axis=1)
        return self.offset[:, None] + self.discount[:, None] * mixed


class Head(Part):
    """What the network predicts for each action, and the loss that trains it.

    The network gives N numbers per action, [B, A, N]: an expected return, quantiles, or logits. A
    subclass must define `loss`. The other methods' defaults treat the N numbers as equally likely
    returns.

    Attributes:
      distributional: whether the outputs describe a return distribution, which a risk distortion
        needs.
      gives_logits: whether the outputs are logits, which cannot be averaged or rescaled as returns.
    """

    distributional: ClassVar[bool] = True
    gives_logits: ClassVar[bool] = False

    @property
    def outputs(self) -> int:
        """The number of outputs per action: N, or 1 for a head that takes levels as inputs."""
        return 1

    @property
    def misses_rare_returns(self) -> bool:
        """Whether its loss is robust to outliers, so that `mean` underrates rare, large returns."""
        return False

    @property
    def loss_power(self) -> int:
        """The unit of the loss that trains `mean`, as a power of the reward's unit."""
        return 0 if self.gives_logits else 2

    def levels(self, role: Role, batch_size: int, key: Array | None) -> Array | None:
        """Returns the quantile levels to feed to the network, [B, N], or None if it takes none.

        The `role` is a side of the loss, `"prediction"` or `"target"`, or `"score"` for choosing
        actions. Without a `key`, the levels are deterministic.
        """
        return None

    def prediction_levels(self, evaluate: Evaluate, key: Array) -> Array | None:
        """Returns the levels that an update trains. A head may derive them from `evaluate`."""
        return self.levels("prediction", len(evaluate.obs), key)

    def embed(self, levels: Array) -> Array:
        """Encodes quantile levels, [B, N], as C network inputs each, [B, N, C]."""
        return levels[..., None]

    def mean(self, outputs: Array) -> Array:
        """Computes each action's expected return, [B, A], from the outputs, [B, A, N]."""
        return outputs.mean(axis=-1)

    def shifted(self, outputs: Array, amount: Array) -> Array:
        """Changes the outputs, [B, A, N], so that the returns grow by `amount`, [B, A, 1]."""
        return outputs + amount

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        """Scores each action, [B, A], under `risk`, at the `levels` of the role `"score"`.

        The default ignores `risk`, and returns the expected returns.
        """
        return self.mean(evaluate(levels))

    @abc.abstractmethod
    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """Computes each step's loss, and the error that sets its priority in the replay buffer.

        Args:
          prediction: the online network's outputs for the action taken, [B, N].
          target: the Bellman target, which carries no gradient.
          levels: the levels of the prediction, [B, N], or None if the network takes none.

        Returns:
          loss: the loss before importance weights, [B].
          error: the TD error for a scalar head, and by default the loss again for the other
            built-in ones, [B].
        """

    def metrics(self, target: Target) -> dict[str, Array]:
        """Returns scalars to log about a batch's target."""
        return {}

    def fitted_to(self, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """Returns the `target` and `levels` arguments of a custom `Loss`, which documents them.

        A head that takes no levels as inputs passes the N midpoints.
        """
        outcomes = target.outcomes()
        if levels is None:
            levels = jnp.tile(losses.quantile_levels(self.outputs), (len(outcomes), 1))
        return outcomes, levels

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        """Returns each action's return quantiles, [B, A, L], at `levels` from 0 to 1, [B, L].

        The default raises UserError, for a head without a return distribution.
        """
        raise UserError(
            f"A {self.choice_name} head has no return distribution. To get one, train an "
            "agent such as qrdqn, iqn or c51."
        )


class Scalar(Head, name="scalar"):
    """One expected return per action, as in DQN.

    The loss is the Huber loss of the TD error, or half its square (Mnih et al., 2015,
    https://www.nature.com/articles/nature14236).
    """

    distributional = False

    kappa: float | None = setting(
        1.0,
        "The Huber loss's threshold. none gives half the squared error.",
        above=0,
        reward_power=1,
    )

    @property
    def misses_rare_returns(self) -> bool:
        return self.kappa is not None

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        q, y = prediction[:, 0], target.outcomes()[:, 0]
        return losses.td_loss(q, y, kappa=self.kappa), y - q


def expect_shape(part: Part, what: str, found: Any, shape: tuple[int, ...]) -> None:
    """Checks the shape that a plug-in returned, since a wrong one might broadcast silently."""
    if (given := getattr(found, "shape", found)) != shape:
        raise UserError(f"{part.choice_name} must return {what}, of shape {shape}, not {given}.")
