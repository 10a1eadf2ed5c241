"""The value update, with the further layer and loss of an `Imitation` part."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.base import Metrics
from bellmax.agents.parts.heads import Target
from bellmax.agents.value import members
from bellmax.agents.value.learner import ValueLearner
from bellmax.losses.actions import select
from bellmax.networks import MLP, Torso, layers
from bellmax.networks.network import Weights
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

_NAME = "imitation"  # Of its entry among the parameters and the metrics.
_STREAM = 6  # Folded into the learner's key, which it uses for other things too.


class _Stream(nn.Module):
    """A last hidden layer like that of the values, and then the logits and the state's value."""

    torso: Torso
    num_actions: int

    @nn.compact
    def __call__(self, features: Array) -> tuple[Array, Array]:
        hidden = self.torso.dense(features, self.torso.sizes[-1:])
        outputs = layers.dense(hidden, self.num_actions + 1)
        return outputs[:, :-1], outputs[:, -1]


class ImitatingLearner(ValueLearner):
    """The pure functions of a `ValueAgent` that has an `imitation` part."""

    _imitates = True

    def __init__(self, agent: Any, spec: Spec) -> None:
        super().__init__(agent, spec)
        torso = MLP() if isinstance(agent.torso, ModuleTorso) else agent.torso
        self._stream = _Stream(torso, spec.num_actions)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        part = self.agent.imitation
        logits, value = self._imitate(online, batch.next_obs)
        if part.has_own_target:
            return part.target(value, batch)
        narrowed = batch._replace(next_mask=part.allowed(logits, batch.next_mask))
        return super().target(online, slow, narrowed, key)

    def _policy_scores(self, weights: Weights, obs: Any, memory: Any) -> Array:
        logits, _ = self._imitate(weights, obs)
        return self.agent.imitation.scores(logits, super()._policy_scores(weights, obs, memory))

    def _acting_scores(self, weights: Weights, obs: Any, key: Array, memory: Any) -> Array:
        logits, _ = self._imitate(weights, obs)
        scores = super()._acting_scores(weights, obs, key, memory)
        return self.agent.imitation.scores(logits, scores)

    def _fresh_weights(self, key: Array) -> Weights:
        weights = super()._fresh_weights(key)
        first = members.pick(weights, 0)
        features = self._forward(first, self._blank_obs(), None, None, augment=False).features
        own = self._stream.init(jax.random.fold_in(key, _STREAM), features)["params"]
        return weights._replace(params=weights.params | {_NAME: own})

    def _objective(
        self, weights: Weights, slow: Weights, batch: Batch, target: Target, key: Array
    ) -> tuple[Array, tuple[Metrics, Any, Array]]:
        total, (metrics, collections, errors) = super()._objective(
            weights, slow, batch, target, key
        )
        head, size = self.agent.head, len(batch.action)
        outputs = self._evaluate(slow, batch.obs)(head.levels("score", size, None))
        q = jax.lax.stop_gradient(select(head.mean(outputs), batch.action))
        losses = self.agent.imitation.loss(*self._imitate(weights, batch.obs), q, batch)
        loss = jnp.mean(losses if batch.weight is None else batch.weight * losses)
        metrics |= {f"{_NAME}_loss": loss, "loss": total + loss}
        return total + loss, (metrics, collections, errors)

    def _imitate(self, weights: Weights, obs: Array) -> Any:
        """The logits, [B, A], and the state's value, [B]."""
        features = self._forward(weights, obs, None, None, augment=False).features
        return self._stream.apply({"params": weights.params[_NAME]}, features)
