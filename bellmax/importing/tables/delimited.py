"""CSV and TSV files, as people save them. Arrow parses them; this finds the table in them."""

import codecs
import contextlib
import csv
import io
import itertools
import logging
import lzma
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from bellmax.columns import plain_name
from bellmax.errors import UserError, describe
from bellmax.importing.tables.base import Table, require_room
from bellmax.importing.tables.options import Roles, TableOptions, find_roles
from bellmax.text import find_encoding

_log = logging.getLogger("bellmax")

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 200
# Of fsspec's others, zip would read only the first member, and zstd not notice a missing end.
_COMPRESSIONS = ("gzip", "bz2", "xz", "lzma")
# Zip archives such as XLSX, XLS, pickles and Zstandard.
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x80\x04", b"\x80\x05", b"(\xb5/\xfd")


class _Header(NamedTuple):
    """`row` counts records and `lines` counts lines, both up to and with the header."""

    cells: list[str]
    delimiter: str
    row: int
    lines: int
    width: int  # Of the rows, which may end in more delimiters than the header.


def read(path: Path, options: TableOptions, scratch: Path) -> Table:
    """Copies the wanted columns, as text, into `scratch`, from where each can be read alone."""
    try:
        encoding = _codec(options.encoding or _encoding(path, options))
        return _copy(path, encoding, options, scratch)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not in the encoding that it seemed to have ({describe(error)}). "
            "Name the right one with --encoding."
        ) from error
    except (pa.ArrowInvalid, csv.Error) as error:
        raise UserError(
            f"{path} is no table ({describe(error)[:160]}). Look for an unclosed quote."
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None) or not _compression(path):  # The disk's, not the file's.
            raise
        raise UserError(f"{path} cannot be unpacked ({describe(error)}). Copy it again.") from error


def _compression(path: Path) -> str | None:
    compression = infer_compression(path.name)
    return compression if compression in _COMPRESSIONS else None


def _open(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    # `fsspec.open` would take brackets and stars in the name for a pattern.
    return OpenFile(LocalFileSystem(), str(path.absolute()), compression=_compression(path))


def _encoding(path: Path, options: TableOptions) -> str:
    with _open(path) as file:
        start = file.read(4096)
    if start.startswith(_BINARY_STARTS):
        raise UserError(f"{path} is not a text table. Save it as CSV, Parquet or NPZ.")
    if b"\0" not in start:
        # Refuses a wrong flag or a huge file before the whole of it is read.
        with contextlib.suppress(UnicodeError):
            _start(path, "utf-8-sig", options)
    with _open(path) as file:
        found = find_encoding(file)
    if found is None:
        raise UserError(
            f"{path} is not a text table in any usual encoding. Name its own with --encoding, or "
            "save it as CSV in UTF-8, Parquet or NPZ."
        )
    if found.stray_line:
        raise UserError(
            f"Row {found.stray_line} of {path} is not UTF-8, though other text in the file is. "
            "Save it in one encoding, or name that with --encoding."
        )
    if found.example:
        _log.warning(
            f"{path} is not UTF-8, and is read as {found.name}, which gives {found.example!r}. "
            "If that is wrong, name the encoding with --encoding."
        )
    return found.name


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
        "".encode(name)  # Some codecs, such as hex, are not for text.
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    # Under this name a byte-order mark is dropped, and Arrow has Python check every byte.
    return "utf-8-sig" if name == "utf-8" else name


def _start(path: Path, encoding: str, options: TableOptions) -> tuple[_Header, Roles]:
    with _open(path) as file:
        text = io.TextIOWrapper(file, encoding, newline="")
        lines = list(itertools.islice(iter(lambda: text.readline(1 << 22), ""), 5 * _TITLE_ROWS))
    header = _find_header(lines, options)
    if header is None:
        raise UserError(f"{path} is empty. Give a file with a header and rows.")
    roles = find_roles(header.cells, options)
    line_bytes = len("".join(lines).encode(encoding)) / len(lines)
    require_room(path.stat().st_size / line_bytes, roles)
    return header, roles


def _find_header(lines: list[str], options: TableOptions) -> _Header | None:
    """The first row with the most of the wanted names, or else the first of the widest."""
    wanted = {
        plain_name(name) for name in (options.action, options.reward, options.episode) if name
    }
    best, best_score = None, (0, 0)
    for delimiter in _DELIMITERS:
        reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, _TITLE_ROWS):
                rows.append((cells, reader.line_num))
        for row, (cells, line) in enumerate(rows, 1):
            names = set(filter(None, map(plain_name, cells)))
            if (score := (len(names & wanted), len(names))) > best_score:
                below = next((other for other, _ in rows[row:] if "".join(other).strip()), cells)
                width = len(cells)
                if not "".join([*cells[len(below) :], *below[len(cells) :]]).strip():
                    width = len(below)
                best, best_score = _Header(cells[:width], delimiter, row, line, width), score
    return best


def _copy(path: Path, encoding: str, options: TableOptions, scratch: Path) -> Table:
    header, roles = _start(path, encoding, options)
    names, odd = [str(place) for place in range(header.width)], _OddRows(header)
    used, copy, count = [names[place] for place in roles.used], scratch / "cells.arrow", 0
    no_rows = UserError(f"{path} has a header and no rows.")
    with _open(path) as file:
        try:
            reader = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=names,
                    encoding=encoding,
                    skip_rows=header.lines,
                    use_threads=False,
                    block_size=1 << 22,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=header.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=odd,
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=used, column_types=dict.fromkeys(used, pa.string())
                ),
            )
            with pa.ipc.new_file(str(copy), reader.schema) as writer:
                for batch in reader:
                    writer.write(batch)
                    count += len(batch)
        except pa.ArrowInvalid as error:
            if "Empty CSV" in str(error) or "Could not skip" in str(error):
                raise no_rows from error
            raise odd.error or error from None
    if not count and not odd.rows:
        raise no_rows
    require_room(count, roles)

    def read_column(place: int) -> pa.ChunkedArray:
        with pa.memory_map(str(copy)) as file:  # Only this column's pages are read.
            return pa.ipc.open_file(file).read_all().column(names[place])

    numbers = np.delete(np.arange(1, count + len(odd.rows) + 1), np.array(odd.rows, int) - 1)
    return Table(header.cells, roles, read_column, numbers + header.row, odd.reasons)


class _OddRows:
    """Decides on each line that has the wrong number of cells."""

    def __init__(self, header: _Header) -> None:
        self._header = header
        self.rows: list[int] = []
        self.reasons: dict[str, int] = {}
        self.error: UserError | None = None

    def __call__(self, row: Any) -> str:
        header = self._header
        number = row.number - header.lines  # Counted from the header.
        blank = not row.text.replace(header.delimiter, "").strip()
        if blank or (row.actual_columns == 1 and "\n" not in row.text):
            reason = "blank" if blank else "a line of text outside the table"
            self.rows.append(number)
            self.reasons[reason] = self.reasons.get(reason, 0) + 1
            return "skip"
        cure = f"Put quotes round any cell that holds {header.delimiter!r}."
        if row.actual_columns < header.width:
            name = header.cells[min(row.actual_columns, len(header.cells) - 1)].strip()
            cure = f"It stops before column {name!r}: complete it, close its quotes or remove it."
        self.error = UserError(
            f"Row {number + header.row} has {row.actual_columns} cells, and the header has "
            f"{header.width}. {cure}"
        )
        return "error"
