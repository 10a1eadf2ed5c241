"""The actor-critic's optional loss for predicting the next observation."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.actor_critic.networks import Readout
from bellmax.agents.composed import ComposedLearner
from bellmax.agents.hooks import ExtraLoss, Hooks, TrainingPass
from bellmax.networks import flat_features
from bellmax.networks.network import Weights


class NextObservationLoss(Hooks):
    """Predicts the next observation from the actor's RNN state and the action, by least squares."""

    owner = "predictor"

    def __init__(self, weight: float, *, hidden_size: int, rnn_size: int | None) -> None:
        self._weight, self._hidden_size, self._rnn_size = weight, hidden_size, rnn_size

    def init_variables(
        self, learner: ComposedLearner, weights: Weights, key: Array
    ) -> tuple[Any, Any]:
        obs = learner.blank_obs()
        width = self._rnn_size or learner.features(weights, obs).shape[1]
        readout = Readout(self._hidden_size, flat_features(learner.spec, obs).shape[1])
        return readout.init(key, jnp.zeros((1, width + learner.layout.width))), None

    def extra_loss(self, learner: ComposedLearner, current: TrainingPass, key: Array) -> ExtraLoss:
        batch, weights = current.batch, current.weights
        actual = flat_features(learner.spec, batch.next_obs, weights.scaler)
        state = current.inputs if self._rnn_size else current.features
        x = jnp.concatenate([state, learner.layout.one_hot(batch.action)], axis=-1)
        predicted = Readout(self._hidden_size, actual.shape[1]).apply(self.own_params(weights), x)
        loss = losses.td_loss(jnp.asarray(predicted), actual, kappa=None).mean()
        return ExtraLoss(self._weight * loss, {"prediction_loss": loss})
