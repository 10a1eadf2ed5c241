"""Opening, splitting and verifying a data set of logged episodes."""

import contextlib
import json
import mmap
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.datasets import layout
from bellmax.datasets.episodes import Episodes
from bellmax.errors import UserError, describe
from bellmax.spaces.spec import Spec
from bellmax.storage import files


class Dataset:
    """Logged episodes in a folder, for offline training and off-policy evaluation.

    `import_data` and `collect` write such folders. The arrays are memory-mapped, so a data set may
    be larger than the memory. `len(dataset)` is the number of transitions, and the object can be
    passed wherever its path can.

    Args:
      path: the data set's folder.

    Attributes:
      path: the folder.
      spec: the observations and actions.
      fingerprint: a hash of the transitions, which does not depend on their order or file format.
      origin: where the data came from; after an import, the rows read, used and dropped.

    Raises:
      UserError: if the folder is missing, is not a data set, or cannot be read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / layout.MANIFEST).is_file():
            if not self.path.exists():
                raise UserError(f"There is no data set {self.path}. Check the folder's name.")
            if inner := min(self.path.glob(f"*/{layout.MANIFEST}"), default=None):
                raise UserError(f"{self.path} holds data sets. Name one, such as {inner.parent}.")
            raise UserError(
                f"{self.path} is not a Bellmax data set. Make one from it with: "
                f"bellmax data import {self.path} --out=FOLDER"
            )
        try:
            record = json.loads((self.path / layout.MANIFEST).read_bytes())
            files.check_version(record, self.path, layout.FORMAT_VERSION)
            self.spec = Spec.from_json(record["spec"])
            self.fingerprint: str = record["fingerprint"]
            self.origin: dict[str, Any] = record["origin"]
            self._steps: int = record["transitions"]
            self._checksums: dict[str, int] = record["crc32"]
            names = layout.columns(self.spec, propensities="propensity" in self._checksums)
            extras = [name for name in layout.EXTRAS if name in self._checksums]
            self._arrays = {name: _map(self.path / f"{name}.npy") for name in (*names, *extras)}
            self._index = np.load(self.path / "episodes.npy", mmap_mode="r")
            self._episode_extras = {
                name: _map(self.path / f"{name}.npy")
                for name in layout.EPISODE_EXTRAS
                if name in self._checksums
            }
        except UserError:
            raise
        except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
            raise self._damage(describe(error)) from error

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Dataset({str(self.path)!r})"

    def __len__(self) -> int:
        """Returns the number of transitions."""
        return self._steps

    @property
    def episodes(self) -> Episodes:
        """All the episodes.

        Their `len` is the number of episodes, `steps` is the number of transitions, and `returns()`
        gives each episode's return.
        """
        return Episodes(self.spec, self._arrays, self._index, self._episode_extras)

    def split(
        self, holdout: float, share: float = 1.0, *, fold: int = 0, by: str = "random"
    ) -> tuple[Episodes, Episodes]:
        """Splits whole episodes into a training set and a held-out set.

        The split is pseudo-random but takes no seed, so all runs with the same data and `holdout`
        hold out the same episodes. At least one episode is left for training. If the import named
        a cluster, whole clusters are split in the same way.

        Args:
          holdout: the share of the episodes to hold out, from 0 to 1.
          share: the approximate share of the training steps to keep, as whole episodes. It does not
            affect the held-out set.
          fold: which share is held out. With a `holdout` of 1 / K, the folds from 0 to K - 1 hold
            out each episode once.
          by: `"time"` holds out the latest episodes, and needs an import with a time column.

        Returns:
          training: the episodes to learn from.
          held_out: the episodes to evaluate on.
        """
        held = self.held_out(holdout, fold, by=by)
        training = self.episodes.where(~held)
        return training.at_most(round(share * training.steps)), self.episodes.where(held)

    def held_out(self, holdout: float, fold: int = 0, *, by: str = "random") -> np.ndarray:
        """Flags the episodes that `split` holds out."""
        if by == "time" and "times" not in self._episode_extras:
            raise UserError(f"--holdout_by=time needs {self.path} imported with --time=COLUMN.")
        return self.episodes.pick(holdout, fold, latest=by == "time")

    def held_out_by(self, settings: Mapping[str, Any]) -> np.ndarray:
        """Flags the episodes that a run with these flat `settings` holds out for `ope`."""
        by = settings.get("holdout_by", "random")
        return self.held_out(settings["holdout"], settings.get("fold", 0), by=by)

    def verify(self) -> None:
        """Reads every array in full, and compares it with the checksum that was saved with it.

        Raises:
          UserError: if an array has changed since it was written.
        """
        for name in [*self._arrays, *self._episode_extras, "episodes"]:
            array, checksum = np.load(self.path / f"{name}.npy", mmap_mode="r"), 0
            with (self.path / f"{name}.npy").open("rb") as file:
                file.seek(array.offset)
                while block := file.read(1 << 22):
                    checksum = zlib.crc32(block, checksum)
            if checksum != self._checksums[name]:
                raise self._damage(f"{name}.npy fails its checksum")

    def _damage(self, cause: str) -> UserError:
        return UserError(f"{self.path} is damaged ({cause}). Copy, import or collect it again.")


def _map(path: Path) -> np.ndarray:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    with contextlib.suppress(AttributeError, OSError):  # Access is random, so do not read ahead.
        array.base.madvise(mmap.MADV_RANDOM)
    return np.asarray(array)
