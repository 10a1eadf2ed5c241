"""An environment for both online loops: --env=examples.cliff:WindyCliff --env.wind=0.1"""

import jax
import jax.numpy as jnp
from gymnasium import spaces

from bellmax.envs import DeviceEnv

ROWS, COLUMNS = 3, 5
MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))  # Up, right, down, left.


class WindyCliff(DeviceEnv):
    """Walk from the bottom left to the bottom right, around the cliff between them.

    Each step costs 1, and the goal pays 12. On the row beside the cliff, a gust blows the walker
    off with chance `wind`, which costs `fall`. The short route is better on average, and the long
    one is safe.
    """

    observation_space = spaces.Discrete(ROWS * COLUMNS)
    action_space = spaces.Discrete(len(MOVES))
    max_episode_steps = 30

    def __init__(self, wind=0.03, fall=5.0):
        self.wind, self.fall = wind, fall

    def reset(self, key):
        return jnp.zeros(2, int)

    def step(self, state, action, key):
        row, column = jnp.clip(state + jnp.array(MOVES)[action], 0, jnp.array([ROWS, COLUMNS]) - 1)
        gust = (row == 1) & (jax.random.uniform(key) < self.wind)
        fell = (column > 0) & (column < COLUMNS - 1) & ((row == 0) | gust)
        arrived = (row == 0) & (column == COLUMNS - 1)
        return jnp.array([row, column]), 12.0 * arrived - self.fall * fell - 1, fell | arrived

    def observe(self, state):
        return state[0] * COLUMNS + state[1]
