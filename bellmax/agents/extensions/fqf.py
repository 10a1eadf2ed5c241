"""The fully parameterized quantile function: `--agent=fqf`, or `--agent.head=fractions`."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import agents, losses
from bellmax.agents import Evaluate, ExtraLoss, Risk, TrainingPass, Weights
from bellmax.settings import MOST_QUANTILES, setting


class Fractions(agents.Hooks, agents.Implicit, name="fractions"):
    """IQN's head, with quantile levels that a linear layer proposes for each state.

    A softmax splits [0, 1] into N fractions. Q is the sum of each fraction's width times the
    quantile at its midpoint, and the layer minimizes the 1-Wasserstein error of that staircase.
    Each update trains one random level in each fraction, so that all quantiles are learned.
    """

    owner = "fractions"
    score_samples: ClassVar[int] = 32  # type: ignore[misc]  # Even levels, for other parts.
    with_mean: ClassVar[bool] = False  # type: ignore[misc]

    prediction_samples: int = setting(
        8, "The number of fractions (N).", at_least=2, at_most=MOST_QUANTILES
    )
    rate: float = setting(0.01, "The proposal layer's share of the learning rate.", above=0)
    entropy: float = setting(0.001, "An entropy bonus against collapsing fractions.", at_least=0)

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        features = learner.evaluate(learner.first_member(weights), learner.blank_obs()).features
        size = self.prediction_samples
        return {"kernel": jnp.zeros((features.shape[1], size)), "bias": jnp.zeros(size)}, None

    def logits(self, evaluate: Evaluate) -> Array:
        """Computes the logits of the fractions' widths, [B, N]. No gradient reaches the torso."""
        layer = self.own_params(evaluate.weights)
        features = jax.lax.stop_gradient(evaluate.features)
        return self.rate * (features @ layer["kernel"] + layer["bias"])

    def levels_at(self, evaluate: Evaluate, offset: Array | float) -> Array:
        """Returns a level in each fraction: its start for an `offset` of 0, and its end for 1."""
        widths = jax.lax.stop_gradient(jax.nn.softmax(self.logits(evaluate)))
        return widths.cumsum(axis=-1) - widths * (1 - offset)

    def prediction_levels(self, evaluate: Evaluate, key: Array) -> Array:
        shape = len(evaluate.obs), self.prediction_samples
        return self.levels_at(evaluate, jax.random.uniform(key, shape))

    def scores(self, evaluate: Evaluate, levels: Array | None, risk: Risk) -> Array:
        widths = jax.nn.softmax(self.logits(evaluate))
        weights = widths if risk.is_neutral else losses.risk_weights(widths, risk.distort)
        return (weights[:, None] * evaluate(self.levels_at(evaluate, 0.5))).sum(axis=-1)

    def extra_loss(self, learner: Any, current: TrainingPass, key: Array) -> ExtraLoss:
        evaluate, batch = learner.evaluate(current.weights, current.inputs), current.batch
        at_ends = learner.layout.select(evaluate(self.levels_at(evaluate, 1)), batch.action)
        at_middles = learner.layout.select(evaluate(self.levels_at(evaluate, 0.5)), batch.action)
        gradient = 2 * at_ends[:, :-1] - at_middles[:, :-1] - at_middles[:, 1:]
        logits = self.logits(evaluate)
        ends, entropy = jax.nn.softmax(logits).cumsum(axis=-1), losses.categorical_entropy(logits)
        error = (jax.lax.stop_gradient(gradient) * ends[:, :-1]).sum(axis=-1)
        surrogate = batch.mean(error - self.entropy * entropy)
        # Only its gradient has a meaning, so it adds nothing to the logged loss.
        loss = surrogate - jax.lax.stop_gradient(surrogate)
        return ExtraLoss(loss, {"fractions/entropy": entropy.mean()})


class FQF(agents.IQN, name="fqf"):
    """IQN with learned quantile levels (Yang et al., 2019).

    Paper: https://arxiv.org/abs/1911.02140
    """

    head: agents.Head = Fractions()
