"""A task whose action values are known exactly."""

from typing import Any

import gymnasium
import numpy as np

GAMMA = 0.9
_PRIZES = (0.3, 0.2, 1.0, 0.1)  # For leaving each state. Walking on from the last pays 0.6.
_LAST_PRIZE = 0.6
_SIDE = 36  # The smallest picture that the Nature torso takes.


class Chain(gymnasium.Env):
    """Four states in a row. Action 0 takes the state's prize and ends; action 1 walks on."""

    def __init__(self, pictures: bool = False) -> None:
        self._pictures = pictures
        self.action_space = gymnasium.spaces.Discrete(2)
        self.observation_space = gymnasium.spaces.Discrete(len(_PRIZES))
        if pictures:
            picture = gymnasium.spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
            self.observation_space = gymnasium.spaces.Tuple((self.observation_space, picture))

    def observe(self, state: int) -> Any:
        return (state, np.full((_SIDE, _SIDE), 8 * state, np.uint8)) if self._pictures else state

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state = int(self.np_random.integers(len(_PRIZES)))
        return self.observe(self._state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if action == 1 and self._state < len(_PRIZES) - 1:
            self._state += 1
            return self.observe(self._state), 0.0, False, False, {}
        reward = _LAST_PRIZE if action == 1 else _PRIZES[self._state]
        return self.observe(self._state), reward, True, False, {}


def exact_values() -> np.ndarray:
    """[states, actions]."""
    values = np.array([(prize, _LAST_PRIZE) for prize in _PRIZES])
    for state in reversed(range(len(values) - 1)):
        values[state, 1] = GAMMA * values[state + 1].max()
    return values
