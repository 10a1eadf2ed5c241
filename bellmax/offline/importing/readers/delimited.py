"""CSV and TSV files, as people save them. Arrow parses them; this finds the table in them."""

import contextlib
import csv
import functools
import io
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bellmax.datasets.writer import require_disk
from bellmax.errors import UserError, describe
from bellmax.offline.importing.readers import text_files
from bellmax.offline.importing.readers.base import OUTSIDE, TITLE_ROWS, Request, Source, Table

_DELIMITERS = ",;\t| "
_NAMED = {"tab": "\t", "\\t": "\t", "space": " "}
# Zip archives, Office files, pickles and Zstandard.
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x80\x04", b"\x80\x05", b"(\xb5/\xfd")


class _Header(NamedTuple):
    """`row` counts records and `lines` counts lines, both up to and with the header."""

    cells: list[str]
    delimiter: str
    row: int
    lines: int
    width: int  # Of the rows, which may end in more delimiters than the header.


def read(path: Path, request: Request) -> Source:
    """Finds the header. Loading copies the wanted columns, as text, into the scratch folder."""
    if not request.encoding:
        with text_files.opened(path) as file:
            start = file.read(4096)
        if start.startswith(_BINARY_STARTS):
            raise UserError(f"{path} is not a text table. Save it as CSV, XLSX, Parquet or NPZ.")
        if b"\0" not in start:
            # Refuses a wrong flag or a huge file before the whole of it is read.
            with text_files.opened(path) as file, contextlib.suppress(UnicodeError):
                _start(path, io.TextIOWrapper(file, "utf-8-sig", newline=""), request)
    encoding = text_files.codec(path, request.encoding)
    with text_files.opened(path) as file:
        header = _start(path, io.TextIOWrapper(file, encoding, newline=""), request)
    return Source(header.cells, functools.partial(_copy, path, encoding, header, request.scratch))


def _start(path: Path, text: io.TextIOWrapper, request: Request) -> _Header:
    lines = list(itertools.islice(iter(lambda: text.readline(1 << 22), ""), 5 * TITLE_ROWS))
    header = _find_header(lines, request)
    if header is None:
        raise UserError(f"{path} is empty. Give a file with a header and rows.")
    if request.check:
        line_bytes = len("".join(lines).encode(text.encoding)) / len(lines)
        request.check(header.cells, path.stat().st_size / line_bytes)
    return header


def _find_header(lines: list[str], request: Request) -> _Header | None:
    """The first row with the most of the wanted names, or else the first of the widest."""
    best, best_score = None, (0, False, 0)
    given = _NAMED.get((request.separator or "").lower(), request.separator)
    if given and (len(given.encode()) != 1 or given in '"\r\n'):
        raise UserError(f"--separator must be one ASCII character, tab or space, not {given!r}.")
    for delimiter in given or _DELIMITERS:
        reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, TITLE_ROWS):
                rows.append((cells, reader.line_num))
        for row, (cells, line) in enumerate(rows, 1):
            wanted, filled = request.score(cells)
            # Titles and names hold spaces too, so any other separator that fits as well wins.
            if (score := (wanted, delimiter != " " and filled > 1, filled)) > best_score:
                below = next((other for other, _ in rows[row:] if "".join(other).strip()), cells)
                width = len(cells)
                if not "".join([*cells[len(below) :], *below[len(cells) :]]).strip():
                    width = len(below)
                best, best_score = _Header(cells[:width], delimiter, row, line, width), score
    return best


def _copy(
    path: Path, encoding: str, header: _Header, scratch: Path, places: Sequence[int]
) -> Table:
    names, odd = [str(place) for place in range(header.width)], _OddRows(header)
    used, count = [names[place] for place in places], 0
    share = len(used) / len(names)
    require_disk(scratch, path.stat().st_size * share, "Use fewer --obs columns")
    copy = Path(tempfile.mkdtemp(dir=scratch), "cells.arrow")
    with text_files.opened(path) as file:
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
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise odd.error or UserError(
                    f"{path} is no table ({describe(error)[:160]}). Look for an unclosed quote."
                ) from None

    # The copy is mapped into memory, so a column's pages are read only when it is used.
    cells = pa.ipc.open_file(pa.memory_map(str(copy))).read_all() if count else None

    def read_column(place: int) -> pa.ChunkedArray:
        return cells.column(names[place]) if count else pa.chunked_array([], pa.string())

    numbers = np.delete(np.arange(1, count + len(odd.rows) + 1), np.array(odd.rows, int) - 1)
    return Table(read_column, numbers + header.row, odd.reasons)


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
            reason = "blank" if blank else OUTSIDE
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
