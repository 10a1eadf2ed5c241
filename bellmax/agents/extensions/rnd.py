"""Random network distillation: `--agent.novelty=rnd`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import agents, networks
from bellmax.agents import ComposedLearner, ExtraLoss, TrainingPass, Weights
from bellmax.settings import MOST_UNITS, setting


class RND(agents.Bonus, name="rnd"):
    """A bonus for observations on which a predictor fails to match a fixed random network.

    The predictor is trained on the observations that updates sample, so its error stays large only
    where the agent has seldom been (Burda et al., 2019, https://arxiv.org/abs/1810.12894). The
    bonus is `scale` times that error, divided by the mean error of all updates so far.
    """

    owner = "rnd"

    scale: float = setting(0.05, "The bonus for an observation with the mean error.", above=0)
    max_ratio: float = setting(10.0, "The bonus is at most this many times `scale`.", above=0)
    size: int = setting(64, "The width of both networks.", at_least=1, at_most=MOST_UNITS)

    def init_variables(self, learner: ComposedLearner, weights: Weights, key: Array) -> Any:
        predictor, target = (self._network(learner).init(k).params for k in jax.random.split(key))
        return predictor, {"target": target, "mean_error": jnp.zeros(()), "count": jnp.zeros(())}

    def reward_bonus(self, learner: ComposedLearner, weights: Weights, obs: Array) -> Array:
        errors, state = self.errors(learner, weights, obs), self.own_state(weights)
        mean_error = jnp.where(state["count"] > 0, state["mean_error"], errors.mean())
        return self.scale * jnp.minimum(errors / (mean_error + 1e-12), self.max_ratio)

    def extra_loss(self, learner: ComposedLearner, current: TrainingPass, key: Array) -> ExtraLoss:
        loss = self.errors(learner, current.weights, current.batch.next_obs).mean()
        state = self.own_state(current.weights)
        count = state["count"] + 1
        mean_error = state["mean_error"] + (loss - state["mean_error"]) / count
        state = state | {"mean_error": mean_error, "count": count}
        return ExtraLoss(loss, {"novelty/error": loss}, state)

    def errors(self, learner: ComposedLearner, weights: Weights, obs: Array) -> Array:
        """The predictor's mean squared error on each packed observation, [B]."""
        predicted, actual = (
            self._network(learner).apply(Weights(params, weights.scaler), obs).outputs
            for params in (self.own_params(weights), self.own_state(weights)["target"])
        )
        return jnp.square(predicted - actual).mean(axis=(1, 2))

    def _network(self, learner: ComposedLearner) -> networks.Network:
        torso = networks.Auto(
            sizes=(self.size, self.size), init_scale=2.0, init_scheme="uniform_biases"
        )
        return networks.Network(networks.ValueNetwork(torso, self.size), learner.spec)
