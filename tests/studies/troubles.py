"""An environment wrapper for workers to import."""

import os

import gymnasium

from bellmax.storage.folder import RunFolder


class Exits(gymnasium.Wrapper):
    """Exits once `run` has logged something, with an unfinished progress bar as its last output."""

    def __init__(self, env, run):
        super().__init__(env)
        self.folder = RunFolder(run)

    def step(self, action):
        if self.folder.logged_steps():
            os.write(2, b"\r 12%|#         | 50/400")
            os._exit(0)
        return super().step(action)
