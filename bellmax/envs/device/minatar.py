"""The MinAtar games (Young and Tian, 2019), from the optional package pgx."""

from typing import Any

import jax
from gymnasium import spaces
from jax import Array

from bellmax.envs.device import DeviceEnv
from bellmax.settings import dependencies


class MinAtar(DeviceEnv):
    """A game with its own minimal set of actions, and no time limit."""

    def __init__(self, game: str, *, sticky_chance: float = 0.1) -> None:
        if not 0 <= sticky_chance < 1:
            raise ValueError("sticky_chance must be at least 0 and below 1")
        module = dependencies.require(
            f"pgx.minatar.{game.lower().replace('invaders', '_invaders')}",
            extra="minatar",
            needed_by="MinAtar, whose games are under GPL-3.0,",
        )
        self._game = getattr(module, f"MinAtar{game}")(sticky_action_prob=sticky_chance)
        board = jax.eval_shape(self._game.init, jax.random.key(0)).observation
        self.observation_space = spaces.Box(0, 1, board.shape, bool)
        self.action_space = spaces.Discrete(len(self._game.minimal_action_set))

    def reset(self, key: Array) -> Any:
        return self._game.init(key)

    def step(self, state: Any, action: Array, key: Array) -> tuple[Any, Array, Array]:
        state = self._game.step(state, action, key)
        return state, state.rewards[0], state.terminated

    def observe(self, state: Any) -> Array:
        return state.observation
