"""CSV and TSV files, as people save them. Arrow parses them; this finds the table in them."""

import contextlib
import csv
import gzip
import io
import itertools
import lzma
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from bellmax.columns import plain_name
from bellmax.errors import UserError, describe
from bellmax.importing.tables import encodings
from bellmax.importing.tables.options import TableOptions, find_roles
from bellmax.importing.tables.sources import Table, require_room

_DELIMITERS = ",;\t|"
_TITLE_ROWS = 200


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
        encoding = options.encoding or encodings.from_start(path)
        if not encoding and not encodings.is_compressed(path):
            # Refuses a wrong flag or a huge file before the whole of it is read.
            with contextlib.suppress(UnicodeError):
                _start(path, "utf-8", options)
        return _copy(path, encoding or encodings.from_content(path), options, scratch)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not in the encoding that it seemed to have ({describe(error)}). "
            "Name the right one with --encoding."
        ) from error
    except (pa.ArrowInvalid, csv.Error) as error:
        raise UserError(
            f"{path} is no table ({describe(error)[:160]}). Look for an unclosed quote."
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise UserError(f"{path} cannot be unpacked ({describe(error)}). Copy it again.") from error


def _start(path: Path, encoding: str, options: TableOptions) -> tuple[_Header, Any]:
    with encodings.open_text(path, encoding) as text:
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
    with encodings.open_text(path, encoding) as text:
        for _ in range(header.lines):
            text.readline()
        try:
            reader = pyarrow.csv.open_csv(
                _AsUtf8(text),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 22),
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
            if "Empty CSV" in str(error):
                raise UserError(f"{path} has a header and no rows.") from error
            raise odd.error or error from None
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
        blank = not row.text.replace(header.delimiter, "").strip()
        if blank or (row.actual_columns == 1 and "\n" not in row.text):
            reason = "blank" if blank else "a line of text outside the table"
            self.rows.append(row.number)
            self.reasons[reason] = self.reasons.get(reason, 0) + 1
            return "skip"
        cure = f"Put quotes round any cell that holds {header.delimiter!r}."
        if row.actual_columns < header.width:
            name = header.cells[min(row.actual_columns, len(header.cells) - 1)].strip()
            cure = f"It stops before column {name!r}: complete it, close its quotes or remove it."
        self.error = UserError(
            f"Row {row.number + header.row} has {row.actual_columns} cells, and the header has "
            f"{header.width}. {cure}"
        )
        return "error"


class _AsUtf8(io.RawIOBase):
    """The rest of a text file, as Arrow reads it."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._rest = text, b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._rest + self._text.read(max(0, size - len(self._rest))).encode()
        self._rest = data[size:]
        return data[:size]
