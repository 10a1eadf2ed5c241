"""Environments whose episodes depend on earlier ones. Workers import this module, without JAX."""

import numpy as np
from gymnasium import spaces

from tests.envs.scripted import Scripted


class Days(Scripted):
    """Plays eight recorded days in turn, and a seed rewinds it. Each step pays the day's number."""

    day = -1

    def reset(self, *, seed=None, options=None):
        self.day = (self.day + 1) % 8 if seed is None else 0
        self.reward = float(self.day)
        return super().reset(seed=seed)


class OwnGenerator(Scripted):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.reward = self.rng.random()
        return super().reset()


class FreshGenerator(OwnGenerator):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return super().reset()


class Curriculum(Scripted):
    """Each step pays the level, which rises after every 50 finished episodes."""

    finished = 0

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.reward = self.np_random.random(1), float(self.finished // 50)
        return self.obs, {}

    def step(self, action):
        result = super().step(action)
        self.finished += result[2]
        return result


class SavedCurriculum(Curriculum):
    def state_dict(self):
        return {"finished": self.finished}

    def load_state_dict(self, state):
        self.finished = state["finished"]


class SavedDays(Days):
    def state_dict(self):
        return {"day": np.int64(self.day)}

    def load_state_dict(self, state):
        self.day = state["day"]
