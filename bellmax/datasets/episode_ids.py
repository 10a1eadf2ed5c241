"""The ids of the episodes that a run has learned from, and finding them in any data set.

An episode's id is a hash of its name, where the import gave it one, and of its observations and
actions. The name tells equal episodes apart, and the content tells apart two files that each count
their episodes from 0. Rewards are left out, so the same logs with another reward have the same ids.
"""

from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import layout
from bellmax.datasets.bridge import Bridge
from bellmax.datasets.dataset import Dataset
from bellmax.datasets.episodes import Episodes
from bellmax.errors import UserError
from bellmax.spaces.spec import Spec

_MAX_STEPS = 5_000_000
_MAX_NUMBERS = 1_000_000_000
_CHUNK_NUMBERS = 1 << 22
_NEGLIGIBLE_SHARE = 0.02  # Leaving out this share of the episodes hardly biases the rest.


class UnknownOverlapError(Exception):
    """The ids cannot show which episodes were learned from. The message says why."""


class EpisodeIds(NamedTuple):
    """One data set that a run has learned from, with N steps in E episodes.

    Attributes:
      fingerprint: the data set's fingerprint, or None if it is not known.
      learned: flags the episodes that were learned from, [E].
      spec: the run's spec, which decides the columns that the hashes cover.
      steps: a hash of each step's observation and action, [N]. None if the data was too large.
      lengths: the episodes' lengths, [E].
      names: the episodes' hashed names, [E], or None.
      clusters: their hashed clusters, [E], or None.
      last_time: when the latest episode began, if they have times.
    """

    fingerprint: str | None
    learned: np.ndarray
    spec: dict[str, Any]
    steps: np.ndarray | None
    lengths: np.ndarray
    names: np.ndarray | None = None
    clusters: np.ndarray | None = None
    last_time: float | None = None

    @classmethod
    def of(cls, dataset: Dataset, learned: np.ndarray, spec: Spec) -> "EpisodeIds":
        return cls._of(dataset.episodes, dataset.fingerprint, learned, spec)

    @classmethod
    def _of(
        cls, episodes: Episodes, fingerprint: str | None, learned: np.ndarray, spec: Spec
    ) -> "EpisodeIds":
        return cls(
            fingerprint,
            learned,
            spec.to_json(),
            _hash_steps(episodes, spec),
            np.array(episodes.index["length"]),
            episodes.extras.get("names"),
            episodes.extras.get("clusters"),
            float(episodes.extras["times"].max()) if "times" in episodes.extras else None,
        )

    def find_in(self, dataset: Dataset) -> np.ndarray:
        """Flags each episode of `dataset` that was learned from, or whose cluster was.

        Raises:
          UnknownOverlapError: if the ids cannot tell.
        """
        if dataset.fingerprint == self.fingerprint:
            return self.learned
        episodes, seen = dataset.episodes, np.zeros(len(dataset.episodes), bool)
        may_be_old = ~seen
        if self.last_time is not None and "times" in episodes.extras:
            may_be_old = episodes.extras["times"] <= self.last_time
        if may_be_old.any():
            seen[may_be_old] = self._find(episodes.where(may_be_old))
        if self.clusters is not None and "clusters" in episodes.extras:
            seen |= np.isin(episodes.extras["clusters"], self.clusters[self.learned])
        return seen

    def _find(self, episodes: Episodes) -> np.ndarray:
        try:
            new = EpisodeIds._of(episodes, None, np.zeros(0), Spec.from_json(self.spec))
        except UserError as error:  # The policy started from a run that read other columns.
            raise UnknownOverlapError("it also learned from data with other columns") from error
        if self.steps is None or new.steps is None:
            raise UnknownOverlapError("the data is too large to compare")
        is_named = self.names is not None and new.names is not None
        return self._find_named(new) if is_named else self._find_unnamed(new)

    def _find_named(self, new: "EpisodeIds") -> np.ndarray:
        """Matches episodes by name and content. One version may be a prefix of the other."""
        old_ids, new_ids = self._ids_so_far(self.names), new._ids_so_far(new.names)
        has_grown = np.isin(new_ids, old_ids[self._lasts[self.learned]])
        is_start = np.isin(new_ids[new._lasts], old_ids[self.learned.repeat(self.lengths)])
        return is_start | np.logical_or.reduceat(has_grown, new._lasts - new.lengths + 1)

    def _find_unnamed(self, new: "EpisodeIds") -> np.ndarray:
        """Matches episodes by content alone, and refuses if matches could be coincidences."""
        old_ids, so_far = self._ids_so_far(None)[self._lasts], new._ids_so_far(None)
        new_ids, firsts = so_far[new._lasts], new._lasts - new.lengths + 1
        seen = np.logical_or.reduceat(np.isin(so_far, old_ids[self.learned]), firsts)
        repeats = 1 - len(np.unique(old_ids)) / len(old_ids)
        if min(seen.mean(), repeats) <= _NEGLIGIBLE_SHARE:
            return seen
        # Logs that have grown hold every old episode. Equal episodes are interchangeable.
        if np.isin(_numbered(old_ids), _numbered(new_ids)).all():
            return np.isin(_numbered(new_ids), _numbered(old_ids[self.learned]))
        raise UnknownOverlapError(
            f"{seen.sum():,} of them equal its training episodes, which have no ids and also equal "
            "each other by chance"
        )

    @property
    def _lasts(self) -> np.ndarray:
        return self.lengths.cumsum() - 1

    def _ids_so_far(self, names: np.ndarray | None) -> np.ndarray:
        """Returns the id that each step's episode would have if it ended there, [N]."""
        assert self.steps is not None
        time = layout.counting(self.lengths)
        terms = layout.hash_rows(self.steps, time)
        sums = terms.cumsum()
        ids = sums - (sums - terms)[np.arange(len(sums)) - time]
        return ids if names is None else layout.hash_rows(ids, names.repeat(self.lengths))


def _numbered(ids: np.ndarray) -> np.ndarray:
    """Makes equal ids differ, by hashing each with the number of equal ones before it."""
    order = ids.argsort(kind="stable")
    numbers = np.zeros(len(ids), int)
    numbers[order] = layout.counting(np.unique(ids, return_counts=True)[1])
    return layout.hash_rows(ids, numbers)


def _hash_steps(episodes: Episodes, spec: Spec) -> np.ndarray | None:
    """Hashes each step as a policy for `spec` reads it, unless there is too much to read."""
    width = int(np.prod(episodes.spec.obs_shape))
    if episodes.steps > min(_MAX_STEPS, _MAX_NUMBERS / width):
        return None
    bridge = Bridge(episodes.spec, spec, "The data", logged=True)
    own_actions = np.full(episodes.spec.num_actions + 1, spec.num_actions)
    own_actions[bridge.actions] = np.arange(len(bridge.actions))
    rows = episodes.locate(np.arange(episodes.steps)).row
    chunks = np.array_split(rows, episodes.steps * width // _CHUNK_NUMBERS + 1)
    seen = np.concatenate([layout.hash_rows(bridge.obs(episodes.obs(part))) for part in chunks])
    return layout.hash_rows(seen, own_actions[episodes.arrays["action"][rows]])
