"""A folder whose files are the parts of one table."""

import collections
import dataclasses
import logging
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bellmax.columns import plain_name
from bellmax.errors import UserError, some
from bellmax.offline.importing.readers import text_files, workbooks
from bellmax.offline.importing.readers.base import (
    PART_STRIDE,
    Request,
    Source,
    Table,
    natural_key,
    stacked,
)

_log = logging.getLogger("bellmax")

_KINDS = {
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSON Lines"),
    **dict.fromkeys(workbooks.SUFFIXES, "workbook"),
}
# These are parts only where no others are, since they often describe the others.
_VAGUE_KINDS = {".json": "JSON Lines", ".txt": "CSV"}
_MARKER = re.compile(r"(readme|licen[cs]e|manifest|metadata|schema|success|thumbs|desktop)(\.|$)")
# Folders whose own log says which of their files count, and what shows them.
_TABLE_FORMATS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_Key = tuple[str, int]  # A column's plain name, and how often its header had that name before.


def holds(folder: Path) -> bool:
    return bool(_sort_files(folder)[0])


def read(folder: Path, request: Request, read_file: Callable[[Path, Request], Source]) -> Source:
    """The rows of all the parts, in natural order, under the union of their columns."""
    paths = _find_parts(folder)
    names = tuple(path.relative_to(folder).as_posix() for path in paths)
    sources = [read_file(path, dataclasses.replace(request, check=None)) for path in paths]
    sources = [_with_partitions(*pair) for pair in zip(sources, names, strict=True)]
    places = [_places(source.header) for source in sources]
    spelling: dict[_Key, str] = {}
    for source, own in zip(sources, places, strict=True):
        for key, place in own.items():
            spelling.setdefault(key, source.header[place])
    keys = list(spelling)
    for name, own in zip(names, places, strict=True):
        if absent := [spelling[key] for key in keys if key[0] in request.names and key not in own]:
            raise UserError(
                f"{folder / name} has no column {absent[0]!r}, which other parts have. Add the "
                "column, or move the file out of the folder."
            )

    def load(wanted: Sequence[int]) -> Table:
        tables = []
        for name, source, own in zip(names, sources, places, strict=True):
            try:
                tables.append(source.load([own[keys[at]] for at in wanted if keys[at] in own]))
            except UserError as error:
                raise UserError(f"{name}: {error}") from error
        partial = [keys[at] for at in wanted if any(keys[at] not in own for own in places)]
        if partial:
            lacking = some([repr(spelling[key]) for key in partial])
            _log.warning(f"Some parts lack {lacking}. Those cells count as empty.")
        return _joined(tables, [[own.get(key) for key in keys] for own in places], names)

    return Source(list(spelling.values()), load)


def _joined(tables: list[Table], places: list[list[int | None]], names: tuple[str, ...]) -> Table:
    """`places` holds each part's position of each column, or None if it lacks that one."""

    def read_column(place: int) -> pa.ChunkedArray:
        pieces = []
        for table, own in zip(tables, places, strict=True):
            if (at := own[place]) is None:
                pieces.append(pa.chunked_array([pa.nulls(len(table.row_numbers))]))
            else:
                pieces.append(table.read(at))
        return stacked(pieces)

    numbers = [table.row_numbers + part * PART_STRIDE for part, table in enumerate(tables)]
    skipped: collections.Counter[str] = collections.Counter()
    for table in tables:
        skipped.update(table.skipped)
    return Table(read_column, np.concatenate(numbers), dict(skipped), names)


def _places(header: Sequence[str]) -> dict[_Key, int]:
    seen: collections.Counter[str] = collections.Counter()
    places = {}
    for place, name in enumerate(map(plain_name, header)):
        places[name, seen[name]] = place
        seen[name] += 1
    return places


def _with_partitions(source: Source, name: str) -> Source:
    """A subfolder such as `month=3` gives its files a column."""
    own, given = set(map(plain_name, source.header)), {}
    for folder in name.split("/")[:-1]:
        key, equals, text = map(urllib.parse.unquote, folder.partition("="))
        if equals and plain_name(key) not in own:
            is_whole = re.fullmatch(r"-?\d{1,9}", text)
            given[key] = int(text) if is_whole else None if text == _NO_PARTITION else text
    width, values = len(source.header), list(given.values())

    def load(wanted: Sequence[int]) -> Table:
        table = source.load([place for place in wanted if place < width])

        def read_column(place: int) -> pa.ChunkedArray:
            if place < width:
                return table.read(place)
            return pa.chunked_array([pa.repeat(values[place - width], len(table.row_numbers))])

        return dataclasses.replace(table, read=read_column)

    return Source([*source.header, *given], load)


def _find_parts(folder: Path) -> list[Path]:
    kinds, others = _sort_files(folder)
    paths = [path for found in kinds.values() for path in found]
    for place in {parent for path in paths for parent in path.resolve().parents}:
        for name, sign in _TABLE_FORMATS.items():
            if any(place.glob(sign)):
                raise UserError(
                    f"{place} is a table in {name} format, whose log says which of its files are "
                    "out of date. Export it as plain Parquet, or import it as a data frame."
                )
    if not kinds:
        raise UserError(f"{folder} holds no CSV, Parquet, JSON Lines or XLSX files. Name one.")
    if len(kinds) > 1:
        found = " and ".join(f"{kind} files ({files[0].name})" for kind, files in kinds.items())
        raise UserError(
            f"{folder} holds {found}, which may be copies of each other. Keep one kind in it."
        )
    if others:
        _log.warning(f"These files are no parts, and are left out: {some(others, 5)}.")
    return paths


def _sort_files(folder: Path) -> tuple[dict[str, list[Path]], list[str]]:
    """The parts by their kind, and the names of the files that are neither parts nor markers."""
    paths = [path for path in folder.rglob("*") if not _is_ignored(path, folder)]
    paths.sort(key=lambda path: [natural_key(name.casefold()) for name in path.parts])
    kinds = {path: _kind(path) for path in paths}
    if not any(kinds.values()):
        kinds = {path: _VAGUE_KINDS.get(text_files.suffix(path)) for path in paths}
    parts: dict[str, list[Path]] = {}
    for path, kind in kinds.items():
        if kind:
            parts.setdefault(kind, []).append(path)
    return parts, [path.name for path, kind in kinds.items() if not kind]


def _is_ignored(path: Path, folder: Path) -> bool:
    """Hidden, empty and marker files, and the lock file of an open workbook."""
    if any(name.startswith((".", "_", "~$")) for name in path.relative_to(folder).parts):
        return True
    return not path.is_file() or not path.stat().st_size or bool(_MARKER.match(path.name.lower()))


def _kind(path: Path) -> str | None:
    if kind := _KINDS.get(text_files.suffix(path)):
        return kind
    with path.open("rb") as file:  # Hive gives its files no ending.
        return "Parquet" if file.read(4) == b"PAR1" else None
