"""The finished episodes of one environment, from which a resume rebuilds its hidden state."""

import array
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from bellmax.envs.base import Snapshot


class History:
    """The actions and the checksums of consecutive episodes.

    Attributes:
      first: the number of the episode with which the environment started, by a seeded reset.
    """

    def __init__(self, first: int) -> None:
        self.first = first
        self._actions, self._lengths = array.array("i"), array.array("i")
        self._checksums = array.array("I")

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        """Reads the history in a snapshot. Without one, the snapshot's episode was seeded."""
        if not (saved := snapshot.get("history")):
            return cls(snapshot["episode"])
        history = cls(saved["first"])
        history._actions.frombytes(saved["actions"].tobytes())
        history._lengths.frombytes(saved["lengths"].tobytes())
        history._checksums.frombytes(saved["checksums"].tobytes())
        return history

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def steps(self) -> int:
        """The number of steps in all episodes."""
        return len(self._actions)

    def add(self, actions: Sequence[int], checksum: int) -> None:
        """Appends an episode."""
        self._actions.extend(actions)
        self._lengths.append(len(actions))
        self._checksums.append(checksum)

    def count_covering(self, steps: int) -> int:
        """Returns how many of the latest episodes it takes to cover `steps`, or else all."""
        covered = np.cumsum(self._lengths[::-1])
        return min(len(self), int(np.searchsorted(covered, steps)) + 1)

    def latest(self, count: int) -> Iterator[tuple[Sequence[int], int]]:
        """Yields the actions and the checksum of the last `count` episodes, oldest first."""
        skipped = len(self) - count
        start = sum(self._lengths[:skipped])
        for length, checksum in zip(
            self._lengths[skipped:], self._checksums[skipped:], strict=True
        ):
            yield self._actions[start : start + length], checksum
            start += length

    def snapshot(self) -> Snapshot:
        """Returns the `history` entry of an environment's snapshot."""
        return {
            "first": self.first,
            "actions": np.array(self._actions, np.int32),
            "lengths": np.array(self._lengths, np.int32),
            "checksums": np.array(self._checksums, np.uint32),
        }


def with_one_episode(snapshot: Snapshot) -> Snapshot:
    """Rewrites a snapshot as if the environment had started with its last finished episode."""
    history, short = History.of(snapshot), History(snapshot["episode"] - 1)
    short.add(*next(history.latest(1)))
    return {**snapshot, "history": short.snapshot()}
