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
        self.network = networks.ValueNetwork(agent.torso, spec.num_actions)

    def init(self, key):
        obs = jnp.zeros((1, *self.spec.obs_shape), self.spec.obs_dtype)
        params = self.network.init(key, *networks.unpack(self.spec, obs))
        scaler = networks.Scaler.identity(self.spec) if self.agent.normalize else None
        return State(agents.Weights(params, scaler), self.agent.optimizer.init(params))

    def scores(self, weights, obs, *, memory=None):
        inputs = networks.unpack(self.spec, obs, weights.scaler)
        return self.network.apply(weights.params, *inputs)[..., 0]

    def act(self, weights, obs, key, *, mask=None, memory=None):
        legal = True if mask is None else mask
        return self.explore.choose(jnp.where(legal, self.scores(weights, obs), -jnp.inf), key)

    def update(self, state, batch, key, steps):
        def loss(params):
            weights, share = state.weights._replace(params=params), self.agent.share
            q = self.scores(weights, batch.obs)[jnp.arange(len(batch.action)), batch.action]
            value = losses.masked_max(self.scores(weights, batch.next_obs), mask=batch.next_mask)
            value = share * value + (1 - share) * jax.lax.stop_gradient(value)
            return losses.huber(batch.reward + batch.discount * value - q).mean()

        params, optimizer = state.weights.params, state.optimizer
        value, grads = jax.value_and_grad(loss)(params)
        params, optimizer = self.agent.optimizer.step(params, grads, optimizer, steps)
        state = State(state.weights._replace(params=params), optimizer)
        return agents.Update(state, {"loss": value})
