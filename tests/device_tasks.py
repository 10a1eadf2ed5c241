"""Small environments in JAX."""

import os

import jax
import jax.numpy as jnp
from gymnasium import spaces

from bellmax.envs import DeviceEnv
from bellmax.envs.device.classic import CartPole


class Chain(DeviceEnv):
    """The chain of `tasks.chain`."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, key):
        return jax.random.randint(key, (), 0, 4)

    def step(self, state, action, key):
        reward = jnp.where(action, state == 3, jnp.array([0.5, 0.95, 0.2, 0])[state])
        return jnp.minimum(state + action, 3), reward, (action == 0) | (state == 3)

    def observe(self, state):
        return state


class TimeLimit(DeviceEnv):
    """The task of `tasks.time_limit`."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(1)
    max_episode_steps = 5

    def reset(self, key):
        return 0

    def step(self, state, action, key):
        return 1, state, False

    def observe(self, state):
        return state


class Track(DeviceEnv):
    """No chance, and one legal action at a time, so that every loop sees the same steps."""

    observation_space = spaces.Dict(
        {
            "place": spaces.Discrete(9, start=-2),
            "board": spaces.Box(0, 1, (6, 6, 2), bool),
            "wave": spaces.Box(-1, 1, (2,)),
        }
    )
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, goal=99):
        self.goal, self.max_episode_steps = goal, 5

    def reset(self, key):
        return {"time": 0}

    def step(self, state, action, key):
        time = state["time"] + 1
        return {"time": time}, 0.3 * time + action, time == self.goal

    def observe(self, state):
        time = state["time"]
        board = (jnp.arange(72) % 7 == time).reshape(6, 6, 2)
        return {"place": time - 2, "board": board, "wave": jnp.sin(time * jnp.array([1.0, 2]))}

    def action_mask(self, state):
        return jnp.arange(3) == state["time"] % 3


class Brittle(CartPole):
    """Pays NaN with a small chance, unless the file `repaired` exists."""

    def step(self, state, action, key):
        state, reward, ended = super().step(state, action, key)
        chance = 0 if os.access("repaired", os.F_OK) else 0.002
        return state, jnp.where(jax.random.uniform(key) < chance, jnp.nan, reward), ended


class Impure(Chain):
    def step(self, state, action, key):
        return (0 if action else 1), 0.0, False
