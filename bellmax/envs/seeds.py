"""Seeding. Every episode has a seed of its own, so replaying its actions restores its state."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


def derive_seed(*parts: int | str) -> int:
    """Hashes `parts` into a 31-bit seed, so that neighbouring runs share no random numbers.

    Episode k of environment i is reset with `derive_seed(seed, i, k)`.
    """
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


class GlobalGenerators:
    """Private states for `numpy.random` and `random`, for an environment that draws from those."""

    def __init__(self, seed: int) -> None:
        self._bits = np.random.MT19937(seed)
        self._python_state = random.Random(seed).getstate()

    def state(self) -> tuple[object, ...]:
        """Returns a value that changes whenever either generator is used or seeded."""
        numpy_state: Any = self._bits.state["state"]
        return numpy_state["key"].tobytes(), numpy_state["pos"], self._python_state

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Makes these the states of the global generators for the duration of the block."""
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
    """Gives an environment its own global generators, seeded at the start of each episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._generators = GlobalGenerators(seed or 0)
        with self._generators.installed():
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        with self._generators.installed():
            return self.env.step(action)
