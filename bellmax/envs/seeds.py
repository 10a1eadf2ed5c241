"""Seeding. Every episode has random numbers of its own, so a resume can replay it alone."""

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

    Episode k of environment i draws its random numbers from `derive_seed(seed, i, k)`.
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

    generators: GlobalGenerators

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.generators = GlobalGenerators(seed)
        with self.generators.installed():
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        with self.generators.installed():
            return self.env.step(action)


def reseed_generators(env: gymnasium.Env, seed: int) -> None:
    """Gives `np_random` and the global generators the states that `reset(seed=seed)` would.

    The environment is not told of the seed, so it keeps its place in anything that a seed rewinds.
    """
    if isinstance(env, OwnGenerators):
        env.generators = GlobalGenerators(seed)
    # The generator changes in place, since the environment's parts may hold references to it.
    bits = getattr(env.unwrapped._np_random, "bit_generator", None)
    if isinstance(bits, np.random.PCG64):
        bits.state = np.random.PCG64(seed).state
