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
        """The target as N equally likely returns, for heads whose outputs are returns.

        At each level, the actions' outputs are averaged under the policy, discounted, and added to
        the offset.

        Returns:
          The target returns, [B, N].
        """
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
        """The network's outputs per action: N, or 1 for a head that takes its levels as inputs."""
        return 1

    @property
    def misses_rare_returns(self) -> bool:
        """Whether its loss is robust to outliers, so that `mean` underrates rare, large returns."""
        return False

    def levels(self, role: Role, batch_size: int, key: Array | None) -> Array | None:
        """The quantile levels to feed to the network, for a head that takes them as inputs.

        Args:
          role: `"prediction"` or `"target"` for the two sides of the loss, or `"score"` for
            choosing actions.
          batch_size: the number of observations, B.
          key: a JAX random key, or None to ask for deterministic levels.

        Returns:
          The levels, [B, N], or None (the default) if the network takes none.
        """
        return None

    def prediction_levels(self, evaluate: Evaluate, key: Array) -> Array | None:
        """The levels that an update trains, for a head that chooses them from the observations."""
        return self.levels("prediction", len(evaluate.obs), key)

    def embed(self, levels: Array) -> Array:
        """Encodes quantile levels as features for the network.

        Args:
          levels: quantile levels, [B, N].

        Returns:
          C features for each level, [B, N, C]; by default the level itself.
        """
        return levels[..., None]

    def mean(self, outputs: Array) -> Array:
        """The expected return of each action.

        Args:
          outputs: the network's outputs, [B, A, N].

        Returns:
          The action values, [B, A].
        """
        return outputs.mean(axis=-1)

    def shifted(self, outputs: Array, amount: Array) -> Array:
        """The outputs for returns that are larger by `amount`, as an ensemble's priors need.

        Args:
          outputs: the network's outputs, [B, A, N].
          amount: [B, A, 1].
        """
        return outputs + amount

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        """The scores by which actions are ranked: their values under a risk distortion.

        The default ignores `risk`, and gives the expected returns.

        Args:
          evaluate: runs the network on the batch. It maps levels, [B, N] or None, to outputs,
            [B, A, N].
          levels: what the method `levels` gave for the role `"score"`.
          risk: the distortion to apply.

        Returns:
          The scores, [B, A].
        """
        return self.mean(evaluate(levels))

    @abc.abstractmethod
    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """The loss of each step in a batch, and the error that sets its replay priority.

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
        """Scalars to log about a batch's target; none by default."""
        return {}

    def fitted_to(self, target: Target, levels: Array | None) -> tuple[Array, Array]:
        """The `target` and `levels` arguments for a custom `Loss` that replaces this head's own.

        Args:
          target: the Bellman target.
          levels: the levels of the prediction, [B, N], or None if the network takes none.

        Returns:
          target: equally likely returns, [B, N'], or a categorical head's probabilities.
          levels: the given levels or else the N midpoints, [B, N], or a categorical head's atoms.
        """
        outcomes = target.outcomes()
        if levels is None:
            levels = jnp.tile(losses.quantile_levels(self.outputs), (len(outcomes), 1))
        return outcomes, levels

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        """Quantiles of each action's return distribution.

        Args:
          evaluate: runs the network on the batch, as in `scores`.
          levels: the L levels wanted, from 0 to 1, [B, L].

        Returns:
          The quantiles, [B, A, L].

        Raises:
          UserError: if the head has no return distribution, which is the default.
        """
        raise UserError(
            f"A {self.choice_name} head has no return distribution. Do without it, or train an "
            "agent such as qrdqn, iqn or c51."
        )


class Scalar(Head, name="scalar"):
    """One expected return per action, as in DQN.

    The loss is the Huber loss of the TD error, or half its square (Mnih et al., 2015,
    https://www.nature.com/articles/nature14236).
    """

    distributional = False

    kappa: float | None = setting(
        1.0, "The Huber threshold; none gives half the squared error.", above=0
    )

    @property
    def misses_rare_returns(self) -> bool:
        return self.kappa is not None

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        q, y = prediction[:, 0], target.outcomes()[:, 0]
        return losses.td_loss(q, y, kappa=self.kappa), y - q
