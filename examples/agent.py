"""An agent with an update of its own: bellmax train --agent=examples.agent:Residual ..."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bellmax import agents, losses, networks, replay
from bellmax.settings import setting


class Residual(agents.Agent):
    """Q-learning whose gradient also flows through a share of the target (Baird, 1995)."""

    share: float = setting(0.1, "0 is Q-learning; 1 descends the Bellman error.", at_least=0)

    def bind(self, spec):
        return ResidualLearner(self, spec)


class State(NamedTuple):
    weights: agents.Weights
    optimizer: Any


class ResidualLearner(agents.ReplayLearner):
    sampling, explore = replay.Uniform(), agents.EpsilonGreedy(schedule=agents.Constant())

    def __init__(self, agent, spec):
        self.agent, self.spec = agent, spec
        self.network = networks.Network(networks.ValueNetwork(agent.torso, spec.num_actions), spec)

    def init(self, key):
        weights = self.network.init(key, normalize=self.agent.normalize)
        return State(weights, self.agent.optimizer.init(weights.params))

    def scores(self, weights, obs, *, memory=None):
        return self.network.apply(weights, obs).outputs[..., 0]

    def act(self, weights, obs, key, *, mask=None, memory=None):
        legal = True if mask is None else mask
        return self.explore.choose(jnp.where(legal, self.scores(weights, obs), -jnp.inf), key)

    def update(self, state, batch, key, steps):
        def loss(params):
            weights, share = state.weights._replace(params=params), self.agent.share
            forward = self.network.apply(weights, batch.obs, train_key=key)
            q = forward.outputs[jnp.arange(len(batch.action)), batch.action, 0]
            value = losses.masked_max(self.scores(weights, batch.next_obs), mask=batch.next_mask)
            value = share * value + (1 - share) * jax.lax.stop_gradient(value)
            error = batch.reward + batch.discount * value - q
            return losses.huber(error).mean(), forward.collections

        params, optimizer = state.weights.params, state.optimizer
        (value, collections), grads = jax.value_and_grad(loss, has_aux=True)(params)
        params, optimizer = self.agent.optimizer.step(params, grads, optimizer, steps)
        weights = state.weights._replace(params=params, collections=collections)
        return agents.Update(State(weights, optimizer), {"loss": value})
