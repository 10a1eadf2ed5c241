"""A task whose action values are known exactly."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from bellmax.spaces.fields import Field, nest
from bellmax.spaces.spec import Spec

GAMMA = 0.9
_PRIZES = (0.3, 0.2, 1.0, 0.1)  # For leaving each state. Walking on from the last pays 0.6.
_LAST_PRIZE = 0.6
_SIDE = 36  # The smallest picture that the Nature torso takes.


class Chain(gymnasium.Env):
    """Four states in a row. Action 0 takes the state's prize and ends; action 1 walks on.

    Args:
      pictures: whether a picture comes with the state's number.
      fields: another task's, in JSON. The states then look like observations of that task.
    """

    def __init__(self, pictures: bool = False, fields: Sequence[Mapping[str, Any]] = ()) -> None:
        self._pictures = pictures
        self._fields = Spec.from_json({"fields": fields, "action_sizes": [2]}).fields
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Discrete(len(_PRIZES))
        if self._fields:
            leaves = {field.path: _space(field) for field in self._fields}
            self.observation_space = nest(leaves, as_dict=spaces.Dict, as_tuple=spaces.Tuple)
        elif pictures:
            picture = spaces.Box(0, 255, (_SIDE, _SIDE), np.uint8)
            self.observation_space = spaces.Tuple((self.observation_space, picture))

    def observe(self, state: int) -> Any:
        if self._fields:
            return nest({field.path: _look(field, state) for field in self._fields})
        return (state, np.full((_SIDE, _SIDE), 8 * state, np.uint8)) if self._pictures else state

    @property
    def tells_states_apart(self) -> bool:
        """Another task's observations may have too few values for that."""
        return len({str(self.observe(state)) for state in range(len(_PRIZES))}) == len(_PRIZES)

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


def _look(field: Field, state: int) -> np.ndarray:
    """States differ in where their values lie and, for networks that pool, in their sum."""
    places = np.arange(field.size)
    if field.kind == "category":
        values = (places + state) % np.array(field.sizes) + field.starts
    elif field.kind == "binary":
        values = (state >> places % 2) & 1
    elif field.kind == "image":
        lit = np.random.default_rng(state).random(field.size) < (state + 0.5) / len(_PRIZES)
        values = (lit * field.scale).astype(field.dtype)
    else:
        values = (places % len(_PRIZES) == state) + state / 4
    return values.reshape(field.shape)


def exact_values() -> np.ndarray:
    """[states, actions]."""
    values = np.array([(prize, _LAST_PRIZE) for prize in _PRIZES])
    for state in reversed(range(len(values) - 1)):
        values[state, 1] = GAMMA * values[state + 1].max()
    return values
