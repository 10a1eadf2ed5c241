"""Random choices on the host: who explores, what they do, and how ties break."""

from collections.abc import Callable

import numpy as np

_BLOCK_STEPS = 256


class Exploration:
    """Says which environments explore at each step, and what they do then.

    NumPy's cost is per call, so this is worked out for a block of steps at a time. A block follows
    from the seed and its position alone, which leaves nothing to save.

    Args:
      epsilon: each environment's epsilon, [T, E], from step counts, [T, 1], and the episodes ended.
      part: the environments that it speaks of, which are by default all.
    """

    def __init__(
        self,
        epsilon: Callable[[np.ndarray, int], np.ndarray],
        *,
        seed: int,
        num_envs: int,
        part: slice = slice(None),
    ) -> None:
        self._epsilon, self._seed, self._num_envs, self.part = epsilon, seed, num_envs, part
        self._rows = -(-_BLOCK_STEPS // num_envs)
        self._block = self._episodes = -1

    def move_to(self, steps: int, episodes: int) -> int:
        """Moves to the step that follows `steps`, and gives how many environments explore in it."""
        block, self._row = divmod(steps // self._num_envs, self._rows)
        if block != self._block:
            shape = (2, self._rows, self._num_envs)
            self._coins, draws = np.random.default_rng([self._seed, block]).random(shape)
            self._draws = draws[:, self.part]
            self._steps = (block * self._rows + np.arange(self._rows)[:, None]) * self._num_envs
            self._block, self._episodes = block, -1
        if episodes != self._episodes:
            explores = self._coins < self._epsilon(self._steps, episodes)
            self._explores = explores[:, self.part]
            self._counts, self._episodes = self._explores.sum(axis=1).tolist(), episodes
        return self._counts[self._row]

    @property
    def explores(self) -> np.ndarray:
        """Which environments explore in this step, [E]."""
        return self._explores[self._row]

    @property
    def draws(self) -> np.ndarray:
        """A number from [0, 1) for each environment's choice in this step."""
        return self._draws[self._row]
