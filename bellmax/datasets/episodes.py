"""Reading steps, windows and returns from some of a data set's episodes."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import layout
from bellmax.replay.windows import Steps, Window, stack_frames
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch

_CHUNK_STEPS = 1 << 20
_SPAN_ROWS = 1 << 15
_SPAN_STEPS = 2_000_000


class Location(NamedTuple):
    """Each step's row and episode, its time there, and the steps left, itself included."""

    row: np.ndarray
    episode: np.ndarray
    time: np.ndarray
    left: np.ndarray


class Episodes:
    """Episodes of a data set. Their steps are numbered from 0 to `steps` - 1, by `rank`.

    Attributes:
      spec: the observations and actions.
      arrays: the whole data set's arrays by name, as docs/data.md lists them, and any `extras`
        that an agent stores for each step.
      index: each episode's `start`, `length`, `terminated` and `opens`.
      extras: each episode's `names`, `clusters` and `times`, where the import was given them.
      steps: the number of transitions.
    """

    def __init__(
        self,
        spec: Spec,
        arrays: Mapping[str, Any],
        index: np.ndarray,
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.spec, self.arrays, self.index = spec, arrays, np.asarray(index)
        self.extras = extras or {}
        self._ends = self.index["length"].cumsum()
        self.steps = int(self._ends[-1]) if len(index) else 0

    def __len__(self) -> int:
        return len(self.index)

    def where(self, which: np.ndarray) -> "Episodes":
        extras = {name: values[which] for name, values in self.extras.items()}
        return Episodes(self.spec, self.arrays, self.index[which], extras)

    def learnable(self) -> "Episodes":
        """Returns the episodes without any last step whose next state is unknown."""
        if "unknown" not in self.arrays:
            return self
        index = self.index.copy()
        final_rows = index["start"] + index["length"] - index["terminated"]
        index["length"] -= self.arrays["unknown"][final_rows]
        return Episodes(self.spec, self.arrays, index, self.extras)

    @property
    def units(self) -> np.ndarray:
        """Each episode's unit, [E]. Only episodes of different units are independent.

        A unit is a cluster or, without clusters, an episode with all its pieces.
        """
        return self.extras.get("clusters", self.extras.get("names", self.index["start"]))

    @property
    def num_independent_units(self) -> int:
        """The number of units that have the start of an episode, which is the sample size."""
        return len(np.unique(self.units[self.index["opens"]]))

    def pick(self, share: float, fold: int = 0, *, latest: bool = False) -> np.ndarray:
        """Flags the `fold`-th `share` of the clusters or, without clusters, of the episodes.

        They are in a fixed random order or, with `latest`, newest first. One is always left over.
        """
        groups = self.extras.get("clusters", np.arange(len(self)))
        keys, group = np.unique(groups, return_inverse=True)
        order = layout.mix(keys).argsort()
        if latest:
            first_times = np.full(len(keys), np.inf)
            np.minimum.at(first_times, group, self.extras["times"])
            order = order[np.argsort(-first_times[order], kind="stable")]
        first = round(fold * share * len(keys))
        stop = min(round((fold + 1) * share * len(keys)), first + len(keys) - 1)
        is_picked = np.zeros(len(keys), bool)
        is_picked[order[first:stop]] = True
        return is_picked[group]

    def at_most(self, steps: int) -> "Episodes":
        """Returns a fixed random sample of episodes, or clusters, with about `steps` steps."""
        if self.steps <= steps:
            return self
        draws = layout.mix(layout.mix(self.extras.get("clusters", np.arange(len(self)))))
        return self.where(draws <= max(draws.min(), np.uint64(2**64 * steps // self.steps)))

    def sample(self, count: int) -> np.ndarray:
        """Returns `count` random ranks, which are the same each time."""
        return (layout.mix(np.arange(count)) % np.uint64(self.steps)).astype(np.intp)

    def locate(self, ranks: np.ndarray) -> Location:
        episode = ranks if self.steps == len(self) else self._ends.searchsorted(ranks, "right")
        left = self._ends[episode] - ranks
        time = self.index["length"][episode] - left
        return Location(self.index["start"][episode] + time, episode, time, left)

    def locate_all(self) -> Iterator[Location]:
        """Yields the location of every step, in chunks."""
        for first in range(0, self.steps, _CHUNK_STEPS):
            yield self.locate(np.arange(first, min(first + _CHUNK_STEPS, self.steps)))

    def obs(self, rows: np.ndarray) -> np.ndarray:
        if self.spec.frame_stack > 1:  # Each episode's rows begin with its earlier frames.
            return stack_frames(self.arrays["obs"], rows, self.spec.frame_stack)
        return self.arrays["obs"].take(rows, axis=0)

    def mask(self, rows: np.ndarray) -> np.ndarray | None:
        return self.arrays["mask"].take(rows, axis=0) if self.spec.masked else None

    def spec_with_spans(self) -> Spec:
        """Returns the spec with the range that each numeric column has in these episodes."""
        if not self.spec.columns:
            return self.spec
        lows, highs = [], []
        for location in self.at_most(_SPAN_STEPS).locate_all():
            for rows in np.array_split(location.row, len(location.row) // _SPAN_ROWS + 1):
                obs = self.obs(rows)
                lows.append(np.fmin.reduce(obs))
                highs.append(np.fmax.reduce(obs))
        spans = zip(np.fmin.reduce(lows).tolist(), np.fmax.reduce(highs).tolist(), strict=True)
        columns = tuple(
            column if column.labels or np.isnan(span[0]) else dataclasses.replace(column, span=span)
            for column, span in zip(self.spec.columns, spans, strict=True)
        )
        return dataclasses.replace(self.spec, columns=columns)

    def windows(self, ranks: np.ndarray, **options: Any) -> Batch:
        """Returns the batch at `ranks`, as a replay buffer would. `options` go to `Window`."""
        return Window(**options).gather(_EpisodeSteps(self), ranks)

    def returns(self, gamma: float = 1.0, horizon: float = np.inf) -> np.ndarray:
        """Returns each episode's discounted sum of its first `horizon` rewards."""
        totals = np.zeros(len(self))
        for row, episode, time, _ in self.locate_all():
            terms = self.arrays["reward"][row] * np.float64(gamma) ** time * (time < horizon)
            totals[episode[0] : episode[-1] + 1] += np.bincount(episode - episode[0], terms)
        return totals

    def returns_to_go(self, gamma: float) -> np.ndarray:
        """Returns the discounted sum of the rewards from each step on."""
        location = self.locate(np.arange(self.steps))
        totals, span = self.arrays["reward"][location.row].astype(np.float64), 1
        while gamma and len(more := np.flatnonzero(location.left > span)):
            totals[more] += gamma**span * totals[more + span]
            span *= 2
        return totals


class _EpisodeSteps(Steps):
    """Lets a `Window` read episodes. A step's slot is its rank."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._located: tuple[np.ndarray, Location] | None = None

    def _locate(self, slots: np.ndarray) -> Location:
        """Caches the last search, since a window reads several arrays at the same slots."""
        if self._located is None or self._located[0] is not slots:
            self._located = slots, self._episodes.locate(slots)
        return self._located[1]

    def shift(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return np.minimum(slots + offsets, self._episodes.steps - 1)

    def count_after(self, slots: np.ndarray, most: int) -> np.ndarray:
        return np.minimum(self._locate(slots).left - 1, most)

    def count_before(self, slots: np.ndarray, most: int) -> np.ndarray:
        return np.minimum(self._locate(slots).time, most)

    def take(self, name: str, slots: np.ndarray) -> Any:
        rows, stored = self._locate(slots).row, self._episodes.arrays.get(name)
        if stored is None:
            return None
        if name == "obs":
            return self._episodes.obs(rows)
        if name == "extras":
            return {key: column.take(rows, axis=0) for key, column in stored.items()}
        return stored.take(rows, axis=0)

    def outcome(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        episodes, location = self._episodes, self._locate(slots)
        terminated = episodes.index["terminated"][location.episode] & (location.left == 1)
        next_rows = location.row + 1 - terminated  # No state is stored after a termination.
        return episodes.obs(next_rows), episodes.mask(next_rows), terminated
