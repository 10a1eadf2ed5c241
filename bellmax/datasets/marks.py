"""Hashes by which steps and episodes are known again in another data set."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from bellmax.datasets import layout
from bellmax.datasets.bridge import Bridge
from bellmax.datasets.dataset import Dataset
from bellmax.datasets.episodes import Episodes
from bellmax.spec import Spec
from bellmax.storage import files

FILE = "learned_from.npz.zst"
FORMAT_VERSION = 1
_MOST_STEPS = 5_000_000
_MOST_NUMBERS = 1_000_000_000
_CHUNK_NUMBERS = 1 << 22


class Marks(NamedTuple):
    """Of some episodes, as a policy reads them.

    Attributes:
      steps: a hash of each step's observation and action, [N].
      histories: a hash of its episode up to and including it, with the rewards, [N].
      lengths: the episodes', [E].
    """

    steps: np.ndarray
    histories: np.ndarray
    lengths: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def episodes(self) -> np.ndarray:
        """A hash of each whole episode, [E]."""
        return self.histories[self.lengths.cumsum() - 1]

    @classmethod
    def of(cls, episodes: Episodes, spec: Spec) -> "Marks | None":
        """For a policy that was made for `spec`. None if there is too much to read."""
        width = int(np.prod(episodes.spec.obs_shape))
        if episodes.steps > min(_MOST_STEPS, _MOST_NUMBERS / width):
            return None
        bridge = Bridge(episodes.spec, spec, "The data", logged=True)
        own_actions = np.full(episodes.spec.num_actions + 1, spec.num_actions)
        own_actions[bridge.actions] = np.arange(len(bridge.actions))
        place = episodes.locate(np.arange(episodes.steps))
        chunks = np.array_split(place.row, episodes.steps * width // _CHUNK_NUMBERS + 1)
        seen = np.concatenate([layout.hash_rows(bridge.obs(episodes.obs(r))) for r in chunks])
        steps = layout.hash_rows(seen, own_actions[episodes.arrays["action"][place.row]])
        terms = layout.hash_rows(steps, place.time, episodes.arrays["reward"][place.row])
        sums = terms.cumsum()
        histories = sums - (sums - terms)[np.arange(len(sums)) - place.time]
        return cls(steps, histories, episodes.index["length"].astype(np.int64))

    @classmethod
    def of_run(cls, settings: Mapping[str, Any], spec: Spec) -> "Marks | None":
        """Of all that a run with these settings learns from: its data and its demonstrations."""
        sources = [Dataset(demos).episodes] if (demos := settings.get("demos")) else []
        if data := settings.get("data"):
            sources.append(
                Dataset(data).split(settings["holdout"], fold=settings.get("fold", 0))[0]
            )
        parts = [marks for episodes in sources if (marks := cls.of(episodes, spec))]
        if not parts or len(parts) < len(sources):
            return None
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def write(self, folder: Path) -> None:
        record = {"format_version": FORMAT_VERSION} | self._asdict()
        files.replace(folder / FILE, files.encode(record))

    @classmethod
    def read(cls, folder: Path) -> "Marks | None":
        """Those that a run has kept, unless they are absent or damaged."""
        try:
            record = files.decode((folder / FILE).read_bytes())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zstandard.ZstdError):
            return None
        files.check_version(record, folder / FILE, FORMAT_VERSION)
        return cls(*(record[name] for name in cls._fields))
