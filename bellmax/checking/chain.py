"""A task whose action values are known exactly."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from bellmax.spaces.fields import Field, nest
from bellmax.spaces.spec import Spec

GAMMA = 0.9
_REWARDS = (0.3, 0.2, 1.0, 0.1)  # The reward for ending the episode in each state.
_LAST_REWARD = 0.6  # The reward for walking on from the last state.
_SIDE = 36  # The smallest image that the Nature torso takes.


class Chain(gymnasium.Env):
    """Four states in a row. Action 0 ends the episode with a reward, and action 1 walks on.

    Args:
      pictures: whether an observation holds an image as well as the state's index.
      fields: the observation fields of another task, as JSON. Observations then have that form.
    """

    def __init__(self, pictures: bool = False, fields: Sequence[Mapping[str, Any]] = ()) -> None:
        self._pictures = pictures
        self._fields = Spec.from_json({"fields": fields, "action_sizes": [2]}).fields
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Discrete(len(_REWARDS))
        if self._fields:
            leaves = {field.path: _space(field) for field in self._fields}
            self.observation_space = nest(leaves, as_dict=spaces.Dict, as_tuple=spaces.Tuple)
        elif pictures:
            image = spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
            self.observation_space = spaces.Tuple((self.observation_space, image))

    def observe(self, state: int) -> Any:
        if self._fields:
            return nest({field.path: _value(field, state) for field in self._fields})
        return (state, np.full((_SIDE, _SIDE), 8 * state, np.uint8)) if self._pictures else state

    @property
    def tells_states_apart(self) -> bool:
        """Whether all states look different. Another task's fields may have too few values."""
        return len({str(self.observe(state)) for state in range(len(_REWARDS))}) == len(_REWARDS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._state = int(self.np_random.integers(len(_REWARDS)))
        return self.observe(self._state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if action == 1 and self._state < len(_REWARDS) - 1:
            self._state += 1
            return self.observe(self._state), 0.0, False, False, {}
        reward = _LAST_REWARD if action == 1 else _REWARDS[self._state]
        return self.observe(self._state), reward, True, False, {}


def _space(field: Field) -> spaces.Space:
    if field.kind == "category" and not field.shape:
        return spaces.Discrete(field.sizes[0], start=field.starts[0])
    if field.kind == "category":
        sizes, starts = (np.reshape(x, field.shape) for x in (field.sizes, field.starts))
        return spaces.MultiDiscrete(sizes, start=starts)
    if field.kind == "binary":
        return spaces.MultiBinary(field.shape)
    if field.kind == "image":
        return spaces.Box(0, field.scale, field.shape, np.dtype(field.dtype).type)
    return spaces.Box(-np.inf, np.inf, field.shape)


def _value(field: Field, state: int) -> np.ndarray:
    """Makes a state's value of a field. The sums differ too, for networks that pool."""
    indices = np.arange(field.size)
    if field.kind == "category":
        values = (indices + state) % np.array(field.sizes) + field.starts
    elif field.kind == "binary":
        values = (state >> indices % 2) & 1
    elif field.kind == "image":
        lit = np.random.default_rng(state).random(field.size) < (state + 0.5) / len(_REWARDS)
        values = (lit * field.scale).astype(field.dtype)
    else:
        values = (indices % len(_REWARDS) == state) + state / 4
    return values.reshape(field.shape)


def exact_values() -> np.ndarray:
    """Computes the optimal action values, [states, actions]."""
    values = np.array([(reward, _LAST_REWARD) for reward in _REWARDS])
    for state in reversed(range(len(values) - 1)):
        values[state, 1] = GAMMA * values[state + 1].max()
    return values
