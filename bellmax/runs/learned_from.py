"""Records which episodes a run has trained on, including through the runs that it started from."""

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from bellmax.datasets import Dataset
from bellmax.datasets.episode_ids import EpisodeIds, UnknownOverlapError
from bellmax.errors import UserError
from bellmax.spaces.spec import Spec
from bellmax.storage import files, migrations, weights
from bellmax.storage.folder import fingerprints
from bellmax.training.starting import source_of

_FILE = "learned_from.npz.zst"
_FORMAT_VERSION = 2


class LearnedFrom(NamedTuple):
    """All the episodes that a policy has trained on.

    Attributes:
      sources: the episode ids in each data set.
      lost: the data sets and runs whose episodes are no longer known.
    """

    sources: list[EpisodeIds]
    lost: list[str]

    @classmethod
    def of(
        cls, record: Mapping[str, Any], folder: Path | None, *, within: tuple[Path, ...] = ()
    ) -> "LearnedFrom":
        """Reads a run's file, or else derives the ids from `record`, as it must for an export.

        `within` lists the runs that are already being read, to detect a cycle.
        """
        saved = _read(folder / _FILE) if folder else {}
        sources, is_complete = migrations.episode_sources(saved, record["spec"])
        stored = cls([EpisodeIds(**source) for source in sources], [])
        if is_complete:
            return stored
        found, settings = _own_sources(record), record["settings"]
        if found.lost and saved:
            found = stored
        if start := settings.get("start_from"):
            try:
                source = Path(source_of(start, settings["seed"])).expanduser()
                if source in within:
                    raise UserError("These runs start from each other.")
                source_record = weights.read(source)[0]["config"]
                earlier = cls.of(source_record, source, within=(*within, source))
            except UserError:
                earlier = cls([], [start])
            found = cls(found.sources + earlier.sources, found.lost + earlier.lost)
        return found

    @classmethod
    def keep(cls, record: Mapping[str, Any], folder: Path) -> None:
        """Writes a run's file once, if it trained on data and all of its sources are known."""
        if _read(folder / _FILE):
            return
        found = cls.of(record, None)
        if not found.lost and (found.sources or record["settings"].get("start_from")):
            saved = {"sources": [source._asdict() for source in found.sources]}
            files.replace(folder / _FILE, files.encode(saved | {"format_version": _FORMAT_VERSION}))

    def find_in(self, dataset: Dataset) -> np.ndarray:
        """Flags each episode of `dataset` that was learned from.

        Raises:
          UnknownOverlapError: if that cannot be determined.
        """
        if self.lost:
            raise UnknownOverlapError(
                f"it learned from {self.lost[0]}, which is gone or has changed"
            )
        seen = np.zeros(len(dataset.episodes), bool)
        for source in self.sources:
            seen |= source.find_in(dataset)
        return seen


def _own_sources(record: Mapping[str, Any]) -> LearnedFrom:
    """Returns the ids in a run's data and demonstrations, and the paths of any that are gone."""
    settings, sources, lost = record["settings"], [], []
    for name, fingerprint in fingerprints(record).items():
        dataset = None
        with contextlib.suppress(UserError):
            dataset = Dataset(settings[name])
        if dataset is None or dataset.fingerprint != fingerprint:
            lost.append(settings[name])
            continue
        learned = np.ones(len(dataset.episodes), bool)
        if name == "data":
            learned = ~dataset.held_out_by(settings)
        sources.append(EpisodeIds.of(dataset, learned, Spec.from_json(record["spec"])))
    return LearnedFrom(sources, lost)


def _read(path: Path) -> dict[str, Any]:
    """Returns the file's content, or an empty dict if it is absent or damaged."""
    try:
        saved = files.decode(path.read_bytes())
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zstandard.ZstdError):
        return {}
    files.check_version(saved, path, _FORMAT_VERSION)
    return saved
