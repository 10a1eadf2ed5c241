"""Private states of the global generators, for an environment that draws from those."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalGenerators:
    """States of `numpy.random` and `random`, which are the process's own only while `installed`."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Starts both afresh."""
        self._bits = np.random.MT19937(seed)
        self._python_state = random.Random(seed).getstate()

    def state(self) -> tuple[Any, ...]:
        """A value that changes if anything draws from them, or seeds them."""
        numpy_state: Any = self._bits.state["state"]
        return numpy_state["key"].tobytes(), numpy_state["pos"], self._python_state

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Puts them in the place of the process's own for a while."""
        outer_bits, outer_state = get_bit_generator(), random.getstate()
        set_bit_generator(self._bits)
        random.setstate(self._python_state)
        try:
            yield
        finally:
            self._python_state = random.getstate()
            set_bit_generator(outer_bits)
            random.setstate(outer_state)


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
