"""An environment wrapper for workers to import."""

import os

import gymnasium


class Exits(gymnasium.Wrapper):
    """Leaves the process without a word, as a simulator's own code may."""

    def __init__(self, env, status):
        super().__init__(env)
        self.exit_status = status

    def step(self, action):
        os._exit(self.exit_status)
