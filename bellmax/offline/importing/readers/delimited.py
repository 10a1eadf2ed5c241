"""Reading CSV and TSV files. This finds the header and the separator, and Arrow parses the rows."""

import contextlib
import csv
import functools
import io
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bellmax.datasets.writer import require_disk
from bellmax.errors import UserError, describe
from bellmax.offline.importing import text
from bellmax.offline.importing.readers import base
from bellmax.offline.importing.readers.base import Request, Source, Table, looks_like_data

_SEPARATORS = ",;\t| "
_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
_PADDING = re.compile(r"^ |  | $| \r")
_BLOCK_BYTES = 1 << 22


class _Layout(NamedTuple):
    """Where the table lies in a file."""

    header: list[str]
    separator: str
    header_row: int  # The header's row number, or 0 if there is no header.
    header_line: int  # The same in lines, since a quoted cell may span several.
    width: int  # The cells in a row, which may end in more separators than the header.
    is_aligned: bool  # Whether runs of spaces separate the cells.


def read(path: Path, request: Request) -> Source:
    """Finds the header. Loading copies the wanted columns, as text, into the scratch folder."""
    encoding = text.codec(path, request.options.encoding)
    with text.opened(path) as file:
        decoded = io.TextIOWrapper(file, encoding, newline="")
        every_line = iter(lambda: decoded.readline(_BLOCK_BYTES), "")
        lines = []
        for line in itertools.islice(every_line, 5 * base.TITLE_ROWS):
            base.check_width(_count_cells(line))
            lines.append(line)
    if (layout := _find_layout(lines, request)) is None:
        raise UserError(f"{path} is empty. Give a file with a header and rows.")
    line_bytes = len("".join(lines).encode(encoding)) / len(lines)
    load = functools.partial(_load, path, encoding, layout, request.scratch)
    return Source(layout.header, load, path.stat().st_size / line_bytes)


def _count_cells(line: str) -> int:
    """Counts a line's cells by its commonest separator. Spaces count only if it has no other."""
    unquoted = re.sub(r'"[^"]*"', "x", line)
    separators = max(map(unquoted.count, _SEPARATORS.strip()))
    return separators + 1 if separators else len(unquoted.split())


def _find_layout(lines: list[str], request: Request) -> _Layout | None:
    """Takes as the header the first row with the most expected names, or else the widest row."""
    given = _NAMED_SEPARATORS.get(request.options.separator or "", request.options.separator)
    if given and (len(given.encode()) != 1 or given in '"\r\n'):
        raise UserError(f"--separator must be one ASCII character, tab or space, not {given!r}.")
    best, best_score = None, (0, False, 0)
    for separator in given or _SEPARATORS:
        rows = _first_rows(lines, separator)
        if request.options.headerless:
            width = next((len(cells) for cells, _ in rows if cells), 0)
            rows = [([f"c{number + 1}" for number in range(width)], 0)]
        for index, (cells, _) in enumerate(rows):
            expected, filled = request.score(cells)
            # Titles and names hold spaces too, so any other separator that fits as well wins.
            score = (expected, separator != " " and filled > 1, filled)
            if score > best_score and not _is_among_data(rows, index):
                best, best_score = (separator, rows, index), score
    if best is None:
        return None
    separator, rows, index = best
    header, line = rows[index]
    below = next((cells for cells, _ in rows[index + 1 :] if "".join(cells).strip()), header)
    surplus = "".join([*header[len(below) :], *below[len(header) :]]).strip()
    width = len(header if surplus else below)
    if best_score[0] and any(len(x) == width > 2 and looks_like_data(x) for x, _ in rows[:index]):
        raise UserError(
            f"The header seems to be row {index + 1}, and there are rows of data above it. Move it "
            "to the top or, if the file has none, add --headerless."
        )
    is_aligned = separator == " " and any(map(_PADDING.search, lines[line:]))
    return _Layout(header[:width], separator, index + 1 if line else 0, line, width, is_aligned)


def _is_among_data(rows: list[tuple[list[str], int]], index: int) -> bool:
    """Recognises a row of data that happens to hold an expected name."""
    return index > 0 and all(looks_like_data(cells) for cells, _ in rows[index - 1 : index + 1])


def _first_rows(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Returns the cells of each row that may be the header, and the line on which it ends."""
    stripped = map(str.strip, lines) if separator == " " else lines
    reader, rows = csv.reader(stripped, delimiter=separator, skipinitialspace=True), []
    with contextlib.suppress(csv.Error):
        for cells in itertools.islice(reader, base.TITLE_ROWS):
            rows.append((cells, reader.line_num))
    return rows


def _remove_padding(path: Path, encoding: str, width: int, copy: Path) -> Path:
    """Copies the rows with one space between cells, since Arrow reads two as an empty cell."""
    with text.opened(path) as file, copy.open("w", encoding=encoding, newline="") as out:
        for line in io.TextIOWrapper(file, encoding):
            cells = re.findall(r'(?:"[^"]*"|\S)+', line)
            out.write(" ".join(cells) + "\n" if len(cells) == width else line)
    return copy


def _load(path: Path, encoding: str, layout: _Layout, scratch: Path, used: Sequence[int]) -> Table:
    """Copies the `used` columns to an Arrow file and maps it, so only columns in use are in RAM."""
    require_disk(scratch, path.stat().st_size * len(used) / layout.width, "Use fewer --obs columns")
    copy, plain = Path(tempfile.mkdtemp(dir=scratch), "cells.arrow"), path
    if layout.is_aligned:
        plain = _remove_padding(path, encoding, layout.width, copy.with_suffix(".txt"))
    types, ragged = dict.fromkeys(map(str, used), pa.string()), _RaggedRows(layout)
    reading = pyarrow.csv.ReadOptions(
        column_names=[str(index) for index in range(layout.width)],
        encoding=encoding,
        skip_rows=layout.header_line,
        use_threads=False,
        block_size=_BLOCK_BYTES,
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=layout.separator,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=ragged,
    )
    converting = pyarrow.csv.ConvertOptions(include_columns=list(types), column_types=types)
    with text.opened(plain) as file, pa.ipc.new_file(str(copy), pa.schema(types)) as writer:
        try:
            for batch in pyarrow.csv.open_csv(file, reading, parsing, converting):
                writer.write(batch.select(list(types)))
        except pa.ArrowInvalid as error:
            if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
                raise ragged.error or UserError(
                    f"{path} is not a table ({describe(error)[:160]}). Look for an unclosed quote."
                ) from None
    cells = pa.ipc.open_file(pa.memory_map(str(copy))).read_all()
    rows = np.delete(np.arange(len(cells) + len(ragged.skipped)), list(ragged.skipped))
    rows += layout.header_row + 1
    return Table(layout.header, lambda index: cells[str(index)], rows, ragged.skipped.values())


class _RaggedRows:
    """Handles each line with the wrong number of cells. Only blanks and remarks are skipped."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self.skipped: dict[int, str] = {}  # The reason, by the row's index below the header.
        self.error: UserError | None = None

    def __call__(self, row: pyarrow.csv.InvalidRow) -> str:
        header, separator, header_row, header_line, width, _ = self._layout
        is_blank = not row.text.replace(separator, "").strip()
        # A row that has another separator, or that is quoted as a whole, is not a remark.
        is_row = any(row.text.count(mark) == width - 1 > 1 for mark in _SEPARATORS.strip())
        if is_blank or (row.actual_columns == 1 and "\n" not in row.text and not is_row):
            self.skipped[row.number - header_line - 1] = "blank" if is_blank else base.REMARK
            return "skip"
        advice = f"Put quotes round any cell that holds {separator!r}."
        if row.actual_columns == 1 and is_row:
            advice = f"Separate its cells with {separator!r}, as the header does."
        elif row.actual_columns < width:
            name = header[min(row.actual_columns, len(header) - 1)].strip()
            advice = f"It stops before column {name!r}: complete it, close its quotes or remove it."
        self.error = UserError(
            f"Row {row.number - header_line + header_row} has {row.actual_columns} cells, and the "
            f"header has {width}. {advice}"
        )
        return "error"
