"""CSV and TSV files, as people save them. Arrow parses them; this finds the table in them."""

import contextlib
import csv
import functools
import io
import itertools
import re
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
from bellmax.offline.importing.readers.base import (
    OUTSIDE,
    TITLE_ROWS,
    Request,
    Source,
    Table,
    lacks_names,
)

_DELIMITERS = ",;\t| "
_PADDING = re.compile(r"^ |  | $| \r")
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
    is_aligned: bool  # Whether runs of spaces separate the cells.


def read(path: Path, request: Request) -> Source:
    """Finds the header. Loading copies the wanted columns, as text, into the scratch folder."""
    with text_files.opened(path) as file:
        if file.read(4).startswith(_BINARY_STARTS):
            raise UserError(f"{path} is not a text table. Save it as CSV, XLSX, Parquet or NPZ.")
    encoding = text_files.codec(path, request.options.encoding)
    with text_files.opened(path) as file:
        text = io.TextIOWrapper(file, encoding, newline="")
        lines = list(itertools.islice(iter(lambda: text.readline(1 << 22), ""), 5 * TITLE_ROWS))
    if (header := _find_header(lines, request)) is None:
        raise UserError(f"{path} is empty. Give a file with a header and rows.")
    line_bytes = len("".join(lines).encode(encoding)) / len(lines)
    load = functools.partial(_copy, path, encoding, header, request.scratch)
    return Source(header.cells, load, path.stat().st_size / line_bytes)


def _find_header(lines: list[str], request: Request) -> _Header | None:
    """Finds the first row with the most of the wanted names, or else the first of the widest."""
    given = _NAMED.get(request.options.separator or "", request.options.separator)
    if given and (len(given.encode()) != 1 or given in '"\r\n'):
        raise UserError(f"--separator must be one ASCII character, tab or space, not {given!r}.")
    best, best_score, above = None, (0, False, 0), []
    for delimiter in given or _DELIMITERS:
        stripped = map(str.strip, lines) if delimiter == " " else lines
        reader, rows = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True), []
        with contextlib.suppress(csv.Error):
            for cells in itertools.islice(reader, TITLE_ROWS):
                rows.append((cells, reader.line_num))
        if request.options.headerless:
            width = next((len(cells) for cells, _ in rows if cells), 0)
            rows = [([f"c{number + 1}" for number in range(width)], 0)]
        for row, (cells, line) in enumerate(rows, 1):
            wanted, filled = request.score(cells)
            # Titles and names hold spaces too, so any other separator that fits as well wins.
            if (score := (wanted, delimiter != " " and filled > 1, filled)) > best_score:
                if row > 1 and lacks_names(cells) and lacks_names(rows[row - 2][0]):
                    continue  # A row of data that happens to hold a wanted name.
                below = next((other for other, _ in rows[row:] if "".join(other).strip()), cells)
                width = len(cells)
                if not "".join([*cells[len(below) :], *below[len(cells) :]]).strip():
                    width = len(below)
                is_aligned = delimiter == " " and any(map(_PADDING.search, lines[line:]))
                best = _Header(
                    cells[:width], delimiter, row if line else 0, line, width, is_aligned
                )
                best_score, above = score, [other for other, _ in rows[: row - 1]]
    if best and best_score[0] and any(len(x) == best.width > 2 and lacks_names(x) for x in above):
        raise UserError(
            f"The header seems to be row {best.row}, and there are rows of data above it. Move it "
            "to the top or, if the file has none, add --headerless."
        )
    return best


def _without_padding(path: Path, encoding: str, header: _Header, scratch: Path) -> Path:
    """Copies the rows with one space between cells, since Arrow takes two for an empty cell."""
    copy = Path(tempfile.mkdtemp(dir=scratch), "cells.txt")
    with text_files.opened(path) as file, copy.open("w", encoding=encoding, newline="") as out:
        for line in io.TextIOWrapper(file, encoding):
            cells = re.findall(r'(?:"[^"]*"|\S)+', line)
            out.write(" ".join(cells) + "\n" if len(cells) == header.width else line)
    return copy


def _copy(
    path: Path, encoding: str, header: _Header, scratch: Path, places: Sequence[int]
) -> Table:
    names, odd = [str(place) for place in range(header.width)], _OddRows(header)
    used, count = [names[place] for place in places], 0
    share = len(used) / len(names)
    require_disk(scratch, path.stat().st_size * share, "Use fewer --obs columns")
    copy = Path(tempfile.mkdtemp(dir=scratch), "cells.arrow")
    plain = _without_padding(path, encoding, header, scratch) if header.is_aligned else path
    with text_files.opened(plain) as file:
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
    cells: Any = pa.ipc.open_file(pa.memory_map(str(copy))).read_all() if count else None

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
        # A row that has another separator, or that is quoted as a whole, is no remark.
        is_row = any(row.text.count(mark) == header.width - 1 > 1 for mark in _DELIMITERS.strip())
        if blank or (row.actual_columns == 1 and "\n" not in row.text and not is_row):
            reason = "blank" if blank else OUTSIDE
            self.rows.append(number)
            self.reasons[reason] = self.reasons.get(reason, 0) + 1
            return "skip"
        cure = f"Put quotes round any cell that holds {header.delimiter!r}."
        if row.actual_columns < header.width:
            name = header.cells[min(row.actual_columns, len(header.cells) - 1)].strip()
            cure = f"It stops before column {name!r}: complete it, close its quotes or remove it."
        if row.actual_columns == 1 and is_row:
            cure = f"Separate its cells with {header.delimiter!r}, as the header does."
        self.error = UserError(
            f"Row {number + header.row} has {row.actual_columns} cells, and the header has "
            f"{header.width}. {cure}"
        )
        return "error"
