"""Saves and loads checkpoints, in two generations that share no file.

Saves alternate between the folders `a` and `b`. New files get new names, and renaming the
manifest commits them, so a save that fails at any point leaves both generations as they were.
Long tables, such as the replay buffer, are kept in pieces, and a save adds only the rows that its
own folder lacks. Sharing pieces would halve that cost, but one bad byte would then ruin both.
"""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from bellmax.errors import RunError, UserError
from bellmax.storage import files, migrations

_MANIFEST = "manifest.json"
_PIECE_BYTES = 1 << 24  # Before compression. This bounds the memory that saving and loading take.
_SMALL_PIECE_BYTES = 1 << 16  # A smaller last piece is written again with the new rows.
_UNSETTLED_ROWS = 2  # A table's last rows may still change, so they are always saved again.

_log = logging.getLogger("bellmax")


class Table(Protocol):
    """Rows that are added at one end and dropped at the other. Only the last two may change."""

    @property
    def row_bytes(self) -> int: ...
    def live_rows(self) -> range: ...
    def read_rows(self, rows: range) -> Any: ...
    def write_rows(self, rows: range, piece: Any) -> None: ...


class _DamagedError(Exception):
    """A checkpoint is damaged, in the way that the message says."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One generation of a run's checkpoints.

    Attributes:
      folder: the folder that holds it.
      serial: the number of the save that wrote it.
      header: plain JSON with the counters, the evaluations and the run's record.
      entries: for each file, its name, part, size and checksum, and the rows of a piece.
    """

    folder: Path
    serial: int
    header: dict[str, Any]
    entries: list[dict[str, Any]]
    format_version: int = files.FORMAT_VERSION

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Reads and verifies the manifest."""
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            intact = manifest.pop("sha256") == _checksum(manifest)
        except OSError:
            raise _DamagedError("its manifest is missing") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise _DamagedError("its manifest is damaged")
        files.check_version(manifest, folder)
        header = migrations.upgrade_summary(manifest["header"])
        header["config"] = migrations.upgrade_record(header["config"])
        return cls(
            folder, manifest["serial"], header, manifest["files"], manifest["format_version"]
        )

    def load(self, part: str) -> Any:
        """Reads a part that is not a table, such as `weights`."""
        (entry,) = self._of(part)
        return migrations.upgrade_arrays(self._decode(entry))

    def load_loop(self) -> dict[str, Any]:
        """Reads the loop's snapshot. Its weights are a separate part, for policies to read."""
        loop = self.load("loop")
        loop["agent"]["state"]["weights"] = self.load("weights")
        if self.format_version == 1:
            return migrations.loop_from_format_1(loop, self.header["config"]["settings"])
        return loop

    def pieces(self, part: str) -> Iterator[tuple[range, Any]]:
        """Yields a table's row ranges with their content, oldest first. Ranges may overlap."""
        for entry in self._of(part):
            yield range(*entry["rows"]), self._decode(entry)

    def count_rows(self, part: str) -> int:
        """Returns how many rows had been added to a table."""
        return max((entry["rows"][1] for entry in self._of(part)), default=0)

    def load_table(self, part: str, table: Table) -> None:
        """Writes the saved rows into `table`."""
        for rows, piece in self.pieces(part):
            table.write_rows(rows, piece)

    def _of(self, part: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if entry["part"] == part]

    def _decode(self, entry: Mapping[str, Any]) -> Any:
        try:
            return files.decode(self._read(entry))
        except _DamagedError as damage:
            raise RunError(f"{self.folder} changed while it was read: {damage}. Retry.") from None

    def _read(self, entry: Mapping[str, Any]) -> bytes:
        name = Path(entry["name"]).name
        try:
            data = (self.folder / name).read_bytes()
        except OSError:
            raise _DamagedError(f"{name} is missing or unreadable") from None
        if len(data) < entry["bytes"]:
            raise _DamagedError(f"{name} is cut short")
        if files.checksum(data) != entry["sha256"]:
            raise _DamagedError(f"{name} fails its checksum")
        return data


class Checkpoints:
    """Finds, verifies and saves the checkpoints of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._slots = (folder / "a", folder / "b")
        self._intact: list[Checkpoint] = []  # Newest first.
        self._serial = 0

    @property
    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that has been verified or saved."""
        return self._intact[0] if self._intact else None

    def newest(self) -> Checkpoint | None:
        """Returns the newest checkpoint with an intact manifest, without verifying its files."""
        found = []
        for slot in self._slots:
            with contextlib.suppress(_DamagedError):
                found.append(Checkpoint.open(slot))
        return max(found, key=lambda checkpoint: checkpoint.serial, default=None)

    def scan(self, *, required: bool, part: str | None = None) -> Checkpoint | None:
        """Verifies both generations, or one `part` of each, and returns the newest intact one.

        Returns None only if no save was ever completed and none is `required`.
        """
        verified, problems = [], []
        for slot in self._slots:
            names = [path.name for path in slot.glob("[!.]*")]
            if not names:
                continue
            # Files from any save after the first show that a save was once completed.
            required |= any(not name.startswith("000001-") for name in names)
            try:
                checkpoint = Checkpoint.open(slot)
                self._serial = max(self._serial, checkpoint.serial)
                for entry in checkpoint.entries:
                    if part in (None, entry["part"]):
                        checkpoint._read(entry)
                verified.append(checkpoint)
            except _DamagedError as damage:
                problems.append(f"{slot} cannot be used: {damage}")
        self._intact = sorted(verified, key=lambda checkpoint: -checkpoint.serial)
        if self.latest and problems:
            steps = f"{self.latest.header['steps']:,}"
            _log.warning("%s. Falling back to the checkpoint of step %s.", problems[0], steps)
        if required and not self.latest:
            cause = "; ".join(problems) or f"{self.folder} is empty"
            raise UserError(
                f"No checkpoint loads: {cause}. Restore the folder from a copy or wait until it "
                "has synced, or train afresh with another --out."
            )
        return self.latest

    def require(self, part: str) -> Checkpoint:
        """Returns the newest checkpoint in which `part` is intact, or raises UserError."""
        checkpoint = self.scan(required=True, part=part)
        assert checkpoint
        return checkpoint

    def save(
        self, header: dict[str, Any], parts: Mapping[str, Any], tables: Mapping[str, Table]
    ) -> None:
        """Saves a checkpoint in place of the older generation."""
        slot = next(s for s in self._slots if not self.latest or s != self.latest.folder)
        old = next((checkpoint for checkpoint in self._intact if checkpoint.folder == slot), None)
        self._serial += 1
        entries: list[dict[str, Any]] = []

        def put(part: str, label: str, tree: Any, **extra: Any) -> None:
            data, name = files.encode(tree), f"{self._serial:06d}-{label}.npz.zst"
            files.write(slot / name, data)
            sha256 = files.checksum(data)
            entries.append(dict(name=name, part=part, bytes=len(data), sha256=sha256, **extra))

        with files.writing(slot):
            slot.mkdir(parents=True, exist_ok=True)
        try:
            for part, tree in parts.items():
                put(part, part, tree)
            for part, table in tables.items():
                live, step = table.live_rows(), max(1, _PIECE_BYTES // table.row_bytes)
                kept = _reusable(old, part, live) if old else []
                entries += kept
                first = max(live.start, kept[-1]["rows"][1] - _UNSETTLED_ROWS if kept else 0)
                for start in range(first, live.stop, step):
                    rows = range(start, min(start + step, live.stop))
                    put(part, f"{part}-{start}", table.read_rows(rows), rows=[start, rows.stop])
            manifest = {
                "format_version": files.FORMAT_VERSION,
                "serial": self._serial,
                "header": header,
                "files": entries,
            }
            files.replace_json(slot / _MANIFEST, manifest | {"sha256": _checksum(manifest)})
        except RunError:
            _remove(list(slot.glob(f"{self._serial:06d}-*")))  # Gives a full disk its space back.
            raise
        self._intact = [Checkpoint(slot, self._serial, header, entries), *self._intact[:1]]
        needed = {_MANIFEST, *(entry["name"] for entry in entries)}
        _remove([path for path in slot.iterdir() if path.name not in needed])


def _reusable(old: Checkpoint, part: str, live: range) -> list[dict[str, Any]]:
    """Returns the pieces of an old generation that still hold live rows."""
    kept = [entry for entry in old._of(part) if entry["rows"][1] > live.start]
    for index, entry in enumerate(kept):
        path = old.folder / entry["name"]
        if not path.is_file() or path.stat().st_size != entry["bytes"]:
            return kept[:index]
    return kept[:-1] if kept and kept[-1]["bytes"] < _SMALL_PIECE_BYTES else kept


def _remove(paths: list[Path]) -> None:
    """Empties the files and deletes them. Google Drive keeps a deleted file, and charges for it."""
    for path in paths:
        with contextlib.suppress(OSError):
            if not path.is_symlink() and path.stat().st_nlink == 1:  # A link may be a backup.
                os.truncate(path, 0)
        with contextlib.suppress(OSError):  # The next save tries again.
            path.unlink()


def _checksum(manifest: Mapping[str, Any]) -> str:
    return files.checksum(json.dumps(manifest, sort_keys=True).encode())
