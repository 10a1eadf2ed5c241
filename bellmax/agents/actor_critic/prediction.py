"""The actor-critic's optional loss for predicting the next observation."""

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.actor_critic.readouts import Readout
from bellmax.agents.hooks import ExtraLoss, Hooks, TrainingPass
from bellmax.networks import flat_features
from bellmax.networks.network import Weights

if TYPE_CHECKING:
    from bellmax.agents.actor_critic.learner import ActorCriticLearner


class NextObservationLoss(Hooks):
    """Predicts the next observation from the actor's RNN state and the action, by least squares."""

    owner = "predictor"

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        agent, obs = learner.agent, learner.blank_obs()
        width = agent.memory.size if agent.memory else learner.features(weights, obs).shape[1]
        readout = Readout(agent.dense_size, flat_features(learner.spec, obs).shape[1])
        return readout.init(key, jnp.zeros((1, width + learner.layout.width))), None

    def extra_loss(
        self, learner: "ActorCriticLearner", current: TrainingPass, key: Array
    ) -> ExtraLoss:
        agent, batch, weights = learner.agent, current.batch, current.weights
        actual = flat_features(learner.spec, batch.next_obs, weights.scaler)
        state = current.inputs if agent.memory else current.features
        x = jnp.concatenate([state, learner.layout.one_hot(batch.action)], axis=-1)
        predicted = Readout(agent.dense_size, actual.shape[1]).apply(self.own_params(weights), x)
        loss = losses.td_loss(jnp.asarray(predicted), actual, kappa=None).mean()
        return ExtraLoss(agent.prediction_weight * loss, {"prediction_loss": loss})
