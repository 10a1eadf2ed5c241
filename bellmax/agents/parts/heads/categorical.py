"""The categorical head of C51."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax import losses
from bellmax.agents.parts.heads.base import Evaluate, Head, Target
from bellmax.agents.parts.risk import Risk
from bellmax.errors import UserError
from bellmax.settings import setting
from bellmax.spaces import limits


class Categorical(Head, name="categorical"):
    """A categorical distribution over fixed, evenly spaced returns, as in C51.

    The network gives a logit for each of these returns, or atoms. The target distribution is
    projected onto the atoms, and the loss is the cross-entropy (Bellemare et al., 2017,
    https://arxiv.org/abs/1707.06887). A risk distortion reweights the atoms.
    """

    gives_logits = True

    num_atoms: int = setting(
        51,
        "The number of atoms in the return distribution.",
        at_least=2,
        at_most=limits.MOST_QUANTILES,
    )
    low: float = setting(
        -10.0, "V_min: the lowest atom, in scaled rewards. Lower returns are clipped."
    )
    high: float = setting(
        10.0, "V_max: the top atom, in scaled rewards. Higher returns are clipped."
    )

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
        # This tilt moves the mean of a uniform distribution by about `amount`.
        return outputs + amount * (self.support - self.support.mean()) / self.support.var()

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        if risk.is_neutral:
            return self.mean(evaluate(None))
        weights = losses.risk_weights(jax.nn.softmax(evaluate(None)), risk.distort)
        return (weights * self.support).sum(axis=-1)

    def probabilities(self, target: Target) -> Array:
        """Projects the target distribution onto the atoms, and returns its probabilities, [B, N].

        The actions' distributions are mixed under the backup's policy. Each atom z then moves to
        `offset + discount * z`, and its probability is shared between the two nearest atoms.
        """
        return losses.project(*self.distribution(target), self.support)

    def metrics(self, target: Target) -> dict[str, Array]:
        """Logs the probability of the target returns that lie outside the atoms."""
        returns, probabilities = self.distribution(target)
        rounding = 1e-4 * (self.high - self.low)
        is_outside = (returns < self.low - rounding) | (returns > self.high + rounding)
        return {"beyond_atoms": (probabilities * is_outside).sum(axis=-1).mean()}

    def distribution(self, target: Target) -> tuple[Array, Array]:
        """Returns the target's possible returns and their probabilities, both [B, N]."""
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
