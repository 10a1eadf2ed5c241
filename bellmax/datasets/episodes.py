"""Reading steps, windows and returns from some of a data set's episodes."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bellmax.datasets import layout
from bellmax.spec import Spec
from bellmax.structs import Batch

_CHUNK_STEPS = 1 << 20


class Place(NamedTuple):
    """Where steps lie: their row, their episode, and its steps before them and from them on."""

    row: np.ndarray
    episode: np.ndarray
    time: np.ndarray
    left: np.ndarray


class Episodes:
    """Episodes of a data set. A step's rank counts through them, from 0 to `steps`.

    Attributes:
      spec: the observations and actions.
      arrays: the whole data set's rows, by name.
      index: each episode's `start`, `length`, `terminated` and `opens`.
      steps: the number of their transitions.
    """

    def __init__(self, spec: Spec, arrays: Mapping[str, np.ndarray], index: np.ndarray) -> None:
        self.spec, self.arrays, self.index = spec, arrays, np.asarray(index)
        self._ends = self.index["length"].cumsum()
        self.steps = int(self._ends[-1]) if len(index) else 0

    def __len__(self) -> int:
        return len(self.index)

    def where(self, which: np.ndarray) -> "Episodes":
        return Episodes(self.spec, self.arrays, self.index[which])

    def at_most(self, steps: int) -> "Episodes":
        """A fixed random choice of whole episodes with about `steps` steps, or all of them."""
        if self.steps <= steps:
            return self
        draws = layout.mix(layout.mix(np.arange(len(self))))
        return self.where(draws <= max(draws.min(), np.uint64(2**64 * steps // self.steps)))

    def sample(self, count: int) -> np.ndarray:
        """The same `count` random ranks each time."""
        return (layout.mix(np.arange(count)) % np.uint64(self.steps)).astype(np.intp)

    def locate(self, ranks: np.ndarray) -> Place:
        episode = ranks if self.steps == len(self) else self._ends.searchsorted(ranks, "right")
        left = self._ends[episode] - ranks
        time = self.index["length"][episode] - left
        return Place(self.index["start"][episode] + time, episode, time, left)

    def places(self) -> Iterator[Place]:
        """Every step, in chunks."""
        for first in range(0, self.steps, _CHUNK_STEPS):
            yield self.locate(np.arange(first, min(first + _CHUNK_STEPS, self.steps)))

    def obs(self, rows: np.ndarray) -> np.ndarray:
        if (stack := self.spec.frame_stack) > 1:
            rows = rows[..., None] + np.arange(1 - stack, 1)
        return self.arrays["obs"].take(rows, axis=0)

    def mask(self, rows: np.ndarray) -> np.ndarray | None:
        return self.arrays["mask"].take(rows, axis=0) if self.spec.masked else None

    def windows(
        self,
        ranks: np.ndarray,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        shape_reward: Callable[[np.ndarray], np.ndarray] = lambda reward: reward,
    ) -> Batch:
        """The windows that start at `ranks`, as a replay gives them."""
        row, episode, _, left = self.locate(ranks)
        size, ahead = np.minimum(left, n_step), np.arange(n_step)
        powers = (gamma ** np.arange(n_step + 1.0)).astype(np.float32)
        rewards = shape_reward(self.arrays["reward"].take(row[..., None] + ahead, mode="clip"))
        reward = (rewards * powers[:-1]).sum(axis=-1, where=ahead < size[..., None])
        terminal = self.index["terminated"][episode] & (size == left)
        after = row + size - terminal
        return Batch(
            *(self.obs(row), self.arrays["action"].take(row), reward.astype(np.float32)),
            *(powers[size] * ~terminal, self.obs(after), self.mask(row), self.mask(after)),
        )

    def returns(self, gamma: float = 1.0, horizon: float = np.inf) -> np.ndarray:
        """Each episode's discounted sum of its first `horizon` rewards."""
        totals = np.zeros(len(self))
        for row, episode, time, _ in self.places():
            terms = self.arrays["reward"][row] * np.float64(gamma) ** time * (time < horizon)
            totals[episode[0] : episode[-1] + 1] += np.bincount(episode - episode[0], terms)
        return totals

    def returns_to_go(self, gamma: float) -> np.ndarray:
        """The discounted sum of the rewards from each step on."""
        place = self.locate(np.arange(self.steps))
        totals, span = self.arrays["reward"][place.row].astype(np.float64), 1
        while len(more := np.flatnonzero(place.left > span)):
            totals[more] += gamma**span * totals[more + span]
            span *= 2
        return totals
