"""An environment that returns whatever a test tells it to."""

import functools

import gymnasium
from gymnasium import spaces

from bellmax import envs

TWO = spaces.Discrete(2)


class Scripted(gymnasium.Env):
    """Episodes of three steps, with one observation, reward and info throughout."""

    def __init__(self, observations=TWO, actions=TWO, *, obs=0, reward=1.0, info=(), **members):
        self.observation_space, self.action_space = observations, actions
        self.obs, self.reward, self.info = obs, reward, {} if info == () else info
        vars(self).update(members)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.obs, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return self.obs, self.reward, self.time == 3, False, self.info


class Licensed(Scripted):
    """Allows one open copy per process. This module imports no JAX, so workers start quickly."""

    in_use, steps = False, 0

    def __init__(self):
        if Licensed.in_use:
            raise OSError("the only seat is taken")
        super().__init__()
        Licensed.in_use = True

    def step(self, action):
        Licensed.steps += 1
        return super().step(action)

    def close(self):
        Licensed.in_use = False


def scripted(*arguments, **options):
    return functools.partial(Scripted, *arguments, **options)


def first_seen(factory, **options):
    """Returns the first packed observation and the first mask."""
    with envs.Task(factory, **options).open() as group:
        return group.obs[0], None if group.mask is None else group.mask[0].tolist()
