"""Private states of the global generators, for an environment that draws from those."""

import contextlib
import json
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np


class GlobalGenerators:
    """States of `numpy.random` and `random`, which are the process's own only while `installed`."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Starts both afresh."""
        bits: Any = type(np.random.get_bit_generator())  # A user may have set another kind.
        numpy_state = np.random.RandomState(bits(seed)).get_state(legacy=False)
        self._states = self._seeded = (numpy_state, random.Random(seed).getstate())

    @property
    def have_moved(self) -> bool:
        """Whether anything has drawn from them, or seeded them, since `seed`."""
        return _as_text(self._states) != _as_text(self._seeded)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Puts them in the place of the process's states, which come back untouched."""
        outer = _exchange(self._states)
        try:
            yield
        finally:
            self._states = _exchange(outer)


class OwnGenerators(gymnasium.Wrapper):
    """Gives one copy global generators of its own, which each episode's seed starts afresh."""

    def __init__(self, env: gymnasium.Env, generators: GlobalGenerators) -> None:
        super().__init__(env)
        self._generators = generators

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._generators.seed(seed or 0)
        with self._generators.installed():
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        with self._generators.installed():
            return self.env.step(action)


def _as_text(states: Any) -> str:
    return json.dumps(states, default=np.ndarray.tolist)


def _exchange(states: Any) -> Any:
    before = np.random.get_state(legacy=False), random.getstate()
    np.random.set_state(states[0])
    random.setstate(states[1])
    return before
