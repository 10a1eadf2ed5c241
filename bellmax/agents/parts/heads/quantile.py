"""The quantile heads of QR-DQN and IQN."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.parts.heads.base import Evaluate, Head, Role, Target
from bellmax.agents.parts.risk import Risk
from bellmax.settings import setting
from bellmax.spaces import limits

_MEAN_LEVEL = -1.0  # In place of a quantile level, it asks IQN's network for the mean.


class QuantileRegression(Head):
    """A head that is trained with the quantile Huber loss.

    N quantiles cannot see an outcome that is rarer than 1 in 2N, however large it is. `with_mean`
    adds a last output for the expected return. Its loss is `N / 4` times the squared TD error,
    so that for small errors its gradient is as large as that of all the quantiles together.
    """

    kappa: float = setting(
        1.0,
        "The quantile Huber loss's threshold. Only a small one learns true quantiles.",
        at_least=0,
        reward_power=1,
    )
    priority_from: Literal["loss", "error"] = setting(
        "loss",
        "What sets a step's replay priority: its loss, or its absolute TD errors, summed over the "
        "predicted quantiles and averaged over the target's.",
    )
    with_mean: bool = setting(
        False, "Also learn the expected return, so that rare large outcomes are not missed."
    )

    @property
    def misses_rare_returns(self) -> bool:
        return not self.with_mean

    @property
    def loss_power(self) -> int:
        return 2 if self.with_mean else 1

    def mean(self, outputs: Array) -> Array:
        return outputs[..., -1] if self.with_mean else outputs.mean(axis=-1)

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        own = slice(-1 if self.with_mean else None)
        quantiles = prediction[:, own]
        outcomes = target._replace(outputs=target.outputs[..., own]).outcomes()
        levels = None if levels is None else levels[:, own]
        loss = losses.quantile_huber(quantiles, outcomes, levels, kappa=self.kappa)
        if self.with_mean:
            squared = losses.td_loss(prediction[:, -1], target.outcomes()[:, -1], kappa=None)
            loss += quantiles.shape[1] / 2 * squared
        if self.priority_from == "loss":
            return loss, loss
        errors = outcomes[:, None, :] - quantiles[:, :, None]
        return loss, jnp.abs(errors).sum(axis=1).mean(axis=1)

    def _shortfall_of_mean(self, outputs: Array) -> Array:
        """Measures what only the last output sees: a rare loss, or a regularizer's penalty."""
        return jnp.minimum(outputs[..., -1] - outputs[..., :-1].mean(axis=-1), 0)


class Quantile(QuantileRegression, name="quantile"):
    """Return quantiles at fixed, evenly spaced levels, as in QR-DQN.

    The levels are `(i + 0.5) / N`, and the loss is `losses.quantile_huber` (Dabney et al., 2018,
    https://arxiv.org/abs/1710.10044). A risk distortion reweights the sorted quantiles. Quantiles
    at other levels are interpolated linearly. `with_mean` adds an output for the expected return.
    """

    num_quantiles: int = setting(
        32, "The number of quantiles.", at_least=1, at_most=limits.MOST_QUANTILES
    )

    @property
    def outputs(self) -> int:
        return self.num_quantiles + self.with_mean

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        outputs, count = evaluate(None), self.num_quantiles
        if risk.is_neutral:
            return self.mean(outputs)
        with jax.ensure_compile_time_eval():
            weights = losses.risk_weights(jnp.full(count, 1 / count), risk.distort)
        scores = jnp.sort(outputs[..., :count], axis=-1) @ weights
        return scores + self._shortfall_of_mean(outputs) if self.with_mean else scores

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        known = losses.quantile_levels(self.num_quantiles)
        ordered = jnp.sort(evaluate(None)[..., : self.num_quantiles], axis=-1)
        interpolate = jnp.vectorize(jnp.interp, signature="(l),(n),(n)->(l)")
        return interpolate(levels[:, None], known, ordered)


class Implicit(QuantileRegression, name="implicit"):
    """Return quantiles at any level, which is an input of the network, as in IQN.

    Levels are drawn uniformly and encoded by `losses.cosine_embedding`, and the loss is
    `losses.quantile_huber` (Dabney et al., 2018, https://arxiv.org/abs/1806.06923). A risk
    distortion moves the levels that score actions, never those of the loss. Without a random key,
    evenly spaced midpoints take the place of the draws. `with_mean` adds a special last level, at
    which the network gives the expected return.
    """

    prediction_samples: int = setting(
        8,
        "The number of quantile levels sampled for the prediction (N).",
        at_least=1,
        at_most=limits.MOST_QUANTILES,
    )
    target_samples: int = setting(
        8,
        "The number of quantile levels sampled for the target (N').",
        at_least=1,
        at_most=limits.MOST_QUANTILES,
    )
    score_samples: int = setting(
        32,
        "The number of quantile levels sampled to choose an action (K).",
        at_least=1,
        at_most=limits.MOST_QUANTILES,
    )
    cosines: int = setting(
        64,
        "The size of the cosine embedding of a quantile level.",
        at_least=1,
        at_most=limits.MOST_QUANTILES,
    )
    first_cosine: int = setting(
        1,
        "The lowest frequency in the cosine embedding.",
        at_least=0,
        at_most=limits.MOST_QUANTILES,
    )

    def levels(self, role: Role, batch_size: int, key: Array | None) -> Array:
        count = getattr(self, f"{role}_samples")
        if key is None:
            levels = jnp.broadcast_to(losses.quantile_levels(count), (batch_size, count))
        else:
            levels = jax.random.uniform(key, (batch_size, count))
        if self.with_mean:
            return jnp.concatenate([levels, jnp.full((batch_size, 1), _MEAN_LEVEL)], axis=1)
        return levels

    def embed(self, levels: Array) -> Array:
        cosines = losses.cosine_embedding(levels, self.cosines, first=self.first_cosine)
        if not self.with_mean:
            return cosines
        # The mean has an input of its own, with the same norm as the cosines.
        is_mean = (levels == _MEAN_LEVEL)[..., None]
        own = jnp.where(is_mean, (self.cosines / 2) ** 0.5, 0)
        return jnp.concatenate([jnp.where(is_mean, 0, cosines), own], axis=-1)

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        assert levels is not None
        if not self.with_mean:
            return self.mean(evaluate(risk.distort(levels)))
        if risk.is_neutral:
            return self.mean(evaluate(levels[:, -1:]))
        scores = evaluate(risk.distort(levels[:, :-1])).mean(axis=-1)
        return scores + self._shortfall_of_mean(evaluate(self.levels("score", len(levels), None)))

    def quantiles(self, evaluate: Evaluate, levels: Array) -> Array:
        return evaluate(levels)
