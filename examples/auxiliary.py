"""A self-predictive loss: --agent.auxiliary=examples.auxiliary:SelfPredictive"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bellmax import agents
from bellmax.settings import setting


class SelfPredictive(agents.Auxiliary):
    """Predicts the torso's next features from the actions, after SPR (Schwarzer et al., 2021)."""

    sequence_steps: int = setting(5, "How many steps ahead it predicts.", at_least=1)

    def loss(self, features, batch, encoder):
        sequence, width = batch.sequence, features.shape[-1]
        actions = jax.nn.one_hot(sequence.action, encoder.spec.num_actions)  # [B, T, A]
        transition, predictor = nn.Dense(width), nn.Dense(width)
        latent, predictions = features, []
        for step in range(self.sequence_steps):
            latent = nn.relu(transition(jnp.concatenate([latent, actions[:, step]], axis=-1)))
            predictions.append(predictor(latent))
        targets = encoder.target(sequence.next_obs)  # [B, T, F], without a gradient
        distance = optax.cosine_distance(jnp.stack(predictions, axis=1), targets, epsilon=1e-6)
        return (distance * sequence.next_valid).mean(axis=1)
