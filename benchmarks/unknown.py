"""Tasks that no preset knows, for checking that the default presets learn."""

import gymnasium
import numpy as np


def skewed_cartpole():
    """CartPole whose features lie far from zero, on scales from 0.001 to 1,000."""
    scale, shift = np.float32([1e3, 1e-3, 50, 1]), np.float32([5e3, 0, -20, 0])
    space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs * scale + shift, space)


class Catch(gymnasium.Env):
    """A paddle and a falling ball in a 32x32 picture. A catch pays 1; random play gets 1 in 8."""

    observation_space = gymnasium.spaces.Box(0, 255, (32, 32, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(8), 3
        return self.draw(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action, 0), 7)
        over = self.row == 7
        return self.draw(), float(over and self.paddle == self.column), over, False, {}

    def draw(self):
        board = np.zeros((8, 8, 1), np.uint8)
        board[self.row, self.column] = board[7, self.paddle] = 255
        return board.repeat(4, axis=0).repeat(4, axis=1)
