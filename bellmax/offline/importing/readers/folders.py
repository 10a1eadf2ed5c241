"""Reading a folder whose files are the parts of one table."""

import collections
import dataclasses
import fnmatch
import re
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, some
from bellmax.offline.importing import text
from bellmax.offline.importing.readers.base import (
    Request,
    Source,
    Table,
    check_width,
    concatenate,
    natural_key,
)
from bellmax.spaces.columns import plain_name

# These formats have a log that says which files are current. Each is recognised by a pattern.
_TABLE_FORMATS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}
_STRIDE = 1 << 40  # A row's number is that within its file, plus this times the file's index.
_Key = tuple[str, int]  # A column's plain name, and its rank among the columns of that name.


def read(folder: Path, request: Request, open_file: Callable[[Path, Request], Source]) -> Source:
    """Joins the rows of all the files, in natural order. Columns are matched by name."""
    names = _find_files(folder, request.options.files)
    request = request._replace(options=dataclasses.replace(request.options, files=None))
    parts = [_Part(name, open_file(folder / name, request)) for name in names]
    # The first spelling of a column's name is the one that is shown.
    spelling = collections.ChainMap(*(part.names for part in parts))
    keys = list(dict.fromkeys(key for part in parts for key in part.names))
    check_width(len(keys))
    header = [spelling[key] for key in keys]

    def load(indices: Sequence[int]) -> Table:
        loaded = [(part, part.load({keys[i]: header[i] for i in indices})) for part in parts]
        table = Table(
            header,
            lambda index: concatenate([part.read(own, keys[index]) for part, own in loaded]),
            np.concatenate([own.rows + number * _STRIDE for number, (_, own) in enumerate(loaded)]),
            sum((own.dropped for _, own in loaded), collections.Counter[str]()),
        )
        table.name_row = lambda row: f"{row % _STRIDE} of {names[row // _STRIDE]}"
        return table

    return Source(header, load)


class _Part:
    """One file. Besides its own columns, it has one for each subfolder such as `month=3`."""

    def __init__(self, path: str, source: Source) -> None:
        self._path, self._source = path, source
        self.names: dict[_Key, str] = {}
        seen: collections.Counter[str] = collections.Counter()
        for name in source.header:
            seen[plain := plain_name(name)] += 1
            self.names[plain, seen[plain]] = name
        self._indices = {key: index for index, key in enumerate(self.names)}
        self._constants: dict[_Key, str | None] = {}
        for name, value in re.findall(r"([^/=]+)=([^/]*)/", path):
            self.names.setdefault(key := (plain_name(name), 1), name)
            is_null = value == "__HIVE_DEFAULT_PARTITION__"
            self._constants[key] = None if is_null else urllib.parse.unquote(value)

    def load(self, wanted: dict[_Key, str]) -> Table:
        if absent := [name for key, name in wanted.items() if key not in self.names]:
            raise UserError(
                f"{self._path} has no column {absent[0]!r}, which other parts have. Add the "
                "column, leave it out of the flags, or choose the parts with --files."
            )
        try:
            return self._source.load([self._indices[k] for k in wanted if k in self._indices])
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from error

    def read(self, table: Table, key: _Key) -> pa.ChunkedArray:
        if key in self._indices:
            return table.read(self._indices[key])
        return pa.chunked_array([pa.repeat(self._constants[key], len(table))])


def _find_files(folder: Path, pattern: str | None) -> list[str]:
    """Lists the files that are not empty or hidden, and refuses a mix of file types."""
    from pyarrow import dataset

    root = folder.resolve()
    # Given a schema, Arrow opens no file. An open workbook's lock file starts with ~$.
    found = dataset.dataset(root, pa.schema([]), ignore_prefixes=[".", "_", "~$"]).files
    paths = [path for path in map(Path, found) if path.stat().st_size]
    for parent in {parent for path in paths for parent in path.parents}:
        for name, marker in _TABLE_FORMATS.items():
            if any(parent.glob(marker)):
                raise UserError(
                    f"{parent} is a table in {name} format, whose log says which of its files are "
                    "out of date. Export it as plain Parquet, or import it as a data frame."
                )
    names = fnmatch.filter((path.relative_to(root).as_posix() for path in paths), pattern or "*")
    if not names:
        raise UserError(f"{folder} holds no files that match {pattern or '*'}. Name a table.")
    usual = collections.Counter(text.suffix(Path(name)) for name in names).most_common(1)[0][0]
    if not pattern and (others := sorted(n for n in names if text.suffix(Path(n)) != usual)):
        raise UserError(
            f"{folder} holds files of several kinds, such as {some(others, 3)} beside "
            f"{usual or 'other'} files. Choose the parts, as with --files='*{usual}*'."
        )
    return sorted(names, key=lambda name: natural_key(name.casefold()))
