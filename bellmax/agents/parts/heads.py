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
from bellmax.settings.base import MOST_COPIES

# A network that has been given its weights and observations: levels [B, N] or None -> [B, A, N].
Evaluate: TypeAlias = Callable[[Array | None], Array]
Role: TypeAlias = Literal["prediction", "target", "score"]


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
    """

    distributional: ClassVar[bool] = True

    @property
    def outputs(self) -> int:
        """The network's outputs per action: N, or 1 for a head that takes its levels as inputs."""
        return 1

    @property
    def misses_rare_returns(self) -> bool:
        """Whether its loss caps the pull of a far outcome, so that `mean` hardly counts one."""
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


class Categorical(Head, name="categorical"):
    """A categorical distribution over fixed, evenly spaced returns, as in C51.

    The network gives a logit for each of these returns, or atoms. The target distribution is
    projected onto the atoms, and the loss is the cross-entropy (Bellemare et al., 2017,
    https://arxiv.org/abs/1707.06887). A risk distortion reweights the atoms.
    """

    num_atoms: int = setting(51, "Returns that get a probability.", at_least=2, at_most=MOST_COPIES)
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
        """The atoms: `num_atoms` evenly spaced returns from `low` to `high`, [N]."""
        return jnp.asarray(np.linspace(self.low, self.high, self.num_atoms), jnp.float32)

    def mean(self, outputs: Array) -> Array:
        return (jax.nn.softmax(outputs) * self.support).sum(axis=-1)

    def shifted(self, outputs: Array, amount: Array) -> Array:
        # The tilt that moves the mean of even chances by about this much.
        return outputs + amount * (self.support - self.support.mean()) / self.support.var()

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        if risk.is_neutral:
            return self.mean(evaluate(None))
        weights = losses.risk_weights(jax.nn.softmax(evaluate(None)), risk.distort)
        return (weights * self.support).sum(axis=-1)

    def probabilities(self, target: Target) -> Array:
        """The target distribution, projected onto the atoms.

        The actions' distributions are mixed under the backup's policy. Each atom z then moves to
        `offset + discount * z`, and its probability is shared between the two nearest atoms.

        Args:
          target: the Bellman target, whose outputs are logits.

        Returns:
          The probability of each atom, [B, N].
        """
        return losses.project(*self._shifted(target), self.support)

    def share_beyond(self, target: Target) -> Array:
        """The probability of the target's returns that lie outside the atoms, [B]."""
        outcomes, chances = self._shifted(target)
        rounding = 1e-4 * (self.high - self.low)
        is_outside = (outcomes < self.low - rounding) | (outcomes > self.high + rounding)
        return (chances * is_outside).sum(axis=-1)

    def _shifted(self, target: Target) -> tuple[Array, Array]:
        """The target's returns and their probabilities, both [B, N]."""
        mixed = (target.policy[..., None] * jax.nn.softmax(target.outputs)).sum(axis=1)
        return target.offset[:, None] + target.discount[:, None] * self.support, mixed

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
    priority_from: Literal["loss", "error"] = setting(
        "loss",
        "What sets a step's priority: its loss, or its absolute errors, summed over the predicted "
        "quantiles and averaged over the target's.",
    )

    @property
    def misses_rare_returns(self) -> bool:
        return True

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        outcomes = target.outcomes()
        loss = losses.quantile_huber(prediction, outcomes, levels, kappa=self.kappa)
        if self.priority_from == "loss":
            return loss, loss
        errors = outcomes[:, None, :] - prediction[:, :, None]
        return loss, jnp.abs(errors).sum(axis=1).mean(axis=1)


class Quantile(_QuantileRegression, name="quantile"):
    """Return quantiles at fixed, evenly spaced levels, as in QR-DQN.

    The levels are `(i + 0.5) / N`, and the loss is `losses.quantile_huber` (Dabney et al., 2018,
    https://arxiv.org/abs/1710.10044). A risk distortion reweights the sorted quantiles. Quantiles
    at other levels are interpolated linearly.

    N quantiles cannot see an outcome that is rarer than 1 in 2N, however large it is. `with_mean`
    adds a last output for the expected return. Its loss is `N / 4` times the squared TD error,
    which for small errors pulls as hard as all the quantiles together.
    """

    num_quantiles: int = setting(32, "Quantiles per action.", at_least=1, at_most=MOST_COPIES)
    with_mean: bool = setting(
        False, "Learn the expected return beside the quantiles, so that rare outcomes count."
    )

    @property
    def outputs(self) -> int:
        return self.num_quantiles + self.with_mean

    @property
    def misses_rare_returns(self) -> bool:
        return not self.with_mean

    def mean(self, outputs: Array) -> Array:
        return outputs[..., -1] if self.with_mean else outputs.mean(axis=-1)

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        if not self.with_mean:
            return super().loss(prediction, target, levels)
        of_quantiles = target._replace(outputs=target.outputs[..., :-1])
        loss, errors = super().loss(prediction[:, :-1], of_quantiles, levels)
        squared = losses.td_loss(prediction[:, -1], target.outcomes()[:, -1], kappa=None)
        loss += self.num_quantiles / 2 * squared
        return loss, loss if self.priority_from == "loss" else errors

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        outputs, count = evaluate(None), self.num_quantiles
        if risk.is_neutral:
            return self.mean(outputs)
        with jax.ensure_compile_time_eval():
            weights = losses.risk_weights(jnp.full(count, 1 / count), risk.distort)
        quantiles = outputs[..., :count]
        scores = jnp.sort(quantiles, axis=-1) @ weights
        if self.with_mean:  # A rare loss, or a penalty, shows only in the mean.
            scores += jnp.minimum(self.mean(outputs) - quantiles.mean(axis=-1), 0)
        return scores

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        known = losses.quantile_levels(self.num_quantiles)
        ordered = jnp.sort(evaluate(None)[..., : self.num_quantiles], axis=-1)
        interpolate = jnp.vectorize(jnp.interp, signature="(l),(n),(n)->(l)")
        return interpolate(levels[:, None], known, ordered)


class Implicit(_QuantileRegression, name="implicit"):
    """Return quantiles at any level, which is an input of the network, as in IQN.

    Levels are drawn uniformly and encoded by `losses.cosine_embedding`, and the loss is
    `losses.quantile_huber` (Dabney et al., 2018, https://arxiv.org/abs/1806.06923). A risk
    distortion moves the levels that score actions, never those of the loss. Without a random key,
    evenly spaced midpoints take the place of the draws.
    """

    prediction_samples: int = setting(
        8, "Levels drawn for the prediction (N).", at_least=1, at_most=MOST_COPIES
    )
    target_samples: int = setting(
        8, "Levels drawn for the target (N').", at_least=1, at_most=MOST_COPIES
    )
    score_samples: int = setting(
        32, "Levels drawn for choosing an action (K).", at_least=1, at_most=MOST_COPIES
    )
    cosines: int = setting(
        64, "The size of a level's cosine embedding.", at_least=1, at_most=MOST_COPIES
    )
    first_cosine: int = setting(
        1, "The index of the embedding's first cosine.", at_least=0, at_most=MOST_COPIES
    )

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
