"""Writing a data set, a block of episodes at a time."""

import hashlib
import json
import math
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bellmax.datasets import layout
from bellmax.errors import UserError
from bellmax.spaces.spec import Spec
from bellmax.storage import files


def require_disk(folder: Path, size: float, advice: str) -> None:
    """Raises unless `size` more bytes fit on the disk of `folder`."""
    if size > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"This needs {size / 1e9:,.3g} GB of disk, and {free / 1e9:,.3g} GB is free. {advice}, "
            "or put --out on another disk."
        )


def is_sampled(numbers: np.ndarray, share: float) -> np.ndarray:
    """Flags the episode numbers that fall in a fixed random `share` of all numbers."""
    return layout.mix(~layout.mix(numbers)) / 2.0**64 <= share


class _GrowingArray:
    """A `.npy` file that grows. NumPy leaves room in the header for a longer first axis."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
        self.rows = self.checksum = 0
        path.touch()
        self.finish()

    def append(self, rows: np.ndarray) -> None:
        data = rows.tobytes()
        with self.path.open("ab") as file:
            file.write(data)
        self.rows, self.checksum = self.rows + len(rows), zlib.crc32(data, self.checksum)

    def finish(self) -> None:
        descr = np.lib.format.dtype_to_descr(self.dtype)
        header = {"descr": descr, "fortran_order": False, "shape": (self.rows, *self.shape)}
        with self.path.open("r+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.flush()
            os.fsync(file.fileno())


class Writer:
    """Fills an empty folder with a data set.

    Args:
      extras: the arrays of `layout.EXTRAS` that the rows have. Other names are ignored.
      share: the share of its episodes that `add_episode` keeps. A caller of `add` samples the
        episodes itself, with `is_sampled`.

    Attributes:
      left_out: the number of steps in the episodes that were not kept.
    """

    def __init__(
        self,
        folder: Path,
        spec: Spec,
        *,
        propensities: bool,
        extras: Sequence[str] = (),
        share: float = 1.0,
    ) -> None:
        self.spec, self._folder, self._share = spec, folder, share
        self.left_out = self._offered = 0
        columns = layout.columns(spec, propensities=propensities)
        columns |= {name: ((), kind) for name, kind in layout.EXTRAS.items() if name in extras}
        self._arrays = {
            name: _GrowingArray(folder / f"{name}.npy", *column) for name, column in columns.items()
        }
        self._hashes: list[np.ndarray] = []
        self._per_episode: dict[str, list[np.ndarray]] = {"episodes": []}

    def require_room(self, rows: float) -> None:
        """Raises unless the kept share of this many rows fits on the disk."""
        arrays = self._arrays.values()
        row_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        size = self._share * rows * row_bytes
        fitting = 0.9 * shutil.disk_usage(self._folder).free / max(size, 1)
        advice = f"Keep fewer episodes, as with --share={self._share * fitting:.2g}"
        require_disk(self._folder, size, advice)

    def add(
        self,
        rows: Mapping[str, np.ndarray],
        length: ArrayLike,
        terminated: ArrayLike,
        opens: ArrayLike = True,
        **episode_extras: ArrayLike,
    ) -> None:
        """Adds episodes whose rows are concatenated.

        Each has `frame_stack - 1` rows of earlier frames, a row for each step and, unless it is
        terminated, a row for the state that it stopped in. `episode_extras` are among
        `layout.EPISODE_EXTRAS`, with an entry for each episode. Every call must give the same ones.
        """
        earlier = self.spec.frame_stack - 1
        episodes = layout.episode_index(0, length, terminated, opens)
        sizes = earlier + episodes["length"] + ~episodes["terminated"]
        firsts, time = sizes.cumsum() - sizes, layout.counting(sizes)
        episodes["start"] = self._arrays["obs"].rows + firsts + earlier
        is_step = (time >= earlier) & (time < np.repeat(earlier + episodes["length"], sizes))
        block = {}
        for name, array in self._arrays.items():
            is_of_state = name in ("obs", "mask", *layout.EXTRAS)
            values = rows[name] if is_of_state else np.where(is_step, rows[name], 0)
            block[name] = np.asarray(values, array.dtype).reshape(len(time), *array.shape)
            array.append(block[name])
        hashed = [values for name, values in block.items() if name not in layout.EXTRAS]
        sums = np.add.reduceat(layout.hash_rows(time, *hashed), firsts)
        hashes = layout.hash_rows(sums, episodes["terminated"], episodes["opens"])
        for name, given in episode_extras.items():
            values = np.asarray(given, layout.EPISODE_EXTRAS[name]).reshape(len(episodes))
            self._per_episode.setdefault(name, []).append(values)
            if name == "clusters":
                hashes = layout.hash_rows(hashes, values)
        self._hashes.append(hashes)
        self._per_episode["episodes"].append(episodes)

    def add_episode(
        self, steps: Mapping[str, Any], *, terminated: bool, opens: bool, **extras: ArrayLike
    ) -> None:
        """Adds T steps. `obs` starts with the earlier frames; it and `mask` have T + 1 states."""
        earlier, length = self.spec.frame_stack - 1, len(steps["action"])
        self._offered += 1
        if self._share < 1 and not is_sampled(np.array([self._offered]), self._share)[0]:
            self.left_out += length
            return
        size, rows = earlier + length + (not terminated), {}
        for name, array in self._arrays.items():
            first = 0 if name == "obs" else earlier
            values = np.asarray(steps[name])[: size - first]
            rows[name] = np.zeros((size, *array.shape), array.dtype)
            rows[name][first : first + len(values)] = values.reshape(-1, *array.shape)
        self.add(rows, length, terminated, opens, **extras)

    def finish(self, origin: Mapping[str, Any]) -> None:
        """Writes the manifest. Episodes are sorted by hash, so their order has no effect."""
        if not self._hashes:
            raise UserError("There is no transition to keep. Check the source and the flags.")
        hashes = np.concatenate(self._hashes)
        order = hashes.argsort(kind="stable")
        arrays = dict(self._arrays)
        for name, blocks in self._per_episode.items():
            arrays[name] = _GrowingArray(self._folder / f"{name}.npy", (), blocks[0].dtype)
            arrays[name].append(np.concatenate(blocks)[order])
        for array in arrays.values():
            array.finish()
        labels = [self.spec.action_labels, *(column.labels for column in self.spec.columns)]
        digest = hashlib.sha256(json.dumps([item for item in labels if item]).encode())
        digest.update(hashes[order].astype("<u8").tobytes())
        record = {
            "format_version": layout.FORMAT_VERSION,
            "fingerprint": digest.hexdigest()[:32],
            "transitions": sum(int(x["length"].sum()) for x in self._per_episode["episodes"]),
            "episodes": len(hashes),
            "origin": origin,
            "crc32": {name: array.checksum for name, array in arrays.items()},
            "spec": self.spec.to_json(),
        }
        files.replace_json(self._folder / layout.MANIFEST, record)
