"""What every reader of tables takes and gives, and the steps that they share."""

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.settings import Settings, setting
from bellmax.spaces.columns import plain_name

TITLE_ROWS = 200  # How far down a header is looked for.
OUTSIDE = "a line of text outside the table"
# In a folder, a row's number is that within its part, plus this times the part's position.
PART_STRIDE = 1 << 40
# As text among decimal commas, 1.125 would pass for a thousand. 1.1250 cannot.
_LIKE_THOUSANDS = r"^(-?[1-9]\d{0,2}\.\d{3})$"


class FileOptions(Settings):
    """How a table's files are read. Each field is also a flag of `bellmax data import`."""

    separator: str | None = setting(
        None, "What separates a text file's cells: one character, tab or space; none finds it."
    )
    headerless: bool = setting(False, "A text file has no header. Its columns are c1, c2, ...")
    encoding: str | None = setting(None, "A text file's encoding; none finds it.")
    sheet: str | None = setting(None, "A workbook's sheet; none takes the one with the columns.")
    files: str | None = setting(None, "Which of a folder's files to read, such as '*.csv'.")


class Request(NamedTuple):
    """The user's options, the plain `names` that the header should have, and a scratch folder."""

    options: FileOptions
    names: frozenset[str]
    scratch: Path

    def score(self, cells: Iterable[Any]) -> tuple[int, int]:
        """How much a row looks like the header: by its wanted names, and then by its width."""
        names = {plain_name(cell) for cell in cells} - {""}
        return len(names & self.names), len(names)


@dataclasses.dataclass
class Table:
    """The rows below a header.

    Attributes:
      read: the cells of the column at a position.
      row_numbers: each row's number, as a spreadsheet shows it.
      skipped: lines that were no rows, counted by reason.
      parts: the names of a folder's files.
    """

    read: Callable[[int], pa.ChunkedArray]
    row_numbers: np.ndarray
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    parts: tuple[str, ...] = ()


class Source(NamedTuple):
    """A table's header, a function that loads some columns, and any estimate of its row count."""

    header: list[str]
    load: Callable[[Sequence[int]], Table]
    rows: float = 0


def row_name(number: int, parts: Sequence[str]) -> str:
    """A row's number for a message, with its file if the table has several."""
    part, row = divmod(int(number), PART_STRIDE)
    return f"{row} of {parts[part]}" if parts else str(number)


def lacks_names(cells: Sequence[str]) -> bool:
    """Says whether a line looks like a row of data, in that half of its cells are numbers."""
    numbers = sum(bool(re.fullmatch(r"-?\d[\d.,]*", cell.strip())) for cell in cells)
    return 2 * numbers >= len(cells) > 1


def natural_key(name: str) -> list[str]:
    """Sorts f2 before f10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def is_list(kind: pa.DataType) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in tests)


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cells of any type as text. The items of a list are joined by bars."""
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    text = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        return pc.replace_substring_regex(text, _LIKE_THOUSANDS, r"\10")
    return text


def stacked(pieces: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """A column from its pieces: in their type if they agree on one, and otherwise as text."""
    kinds = {piece.type for piece in pieces} - {pa.null()} or {pa.string()}
    if len(kinds) > 1 and all(map(is_number, kinds)):
        with contextlib.suppress(pa.ArrowInvalid):  # A long id would lose digits.
            return stacked([piece.cast(pa.float64()) for piece in pieces])
    if len(kinds) > 1:
        pieces, kinds = [as_text(piece) for piece in pieces], {pa.string()}
    (kind,) = kinds
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.cast(kind).chunks], kind)


def column_of(values: Sequence[Any]) -> pa.ChunkedArray:
    """Python's values as a column: in their type if they share one, and otherwise as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} or kinds in ({str}, {bool}, {list}):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.chunked_array([pa.array(values)])
    return pa.chunked_array([pa.array(map(_spelt, values), pa.string())])


def _spelt(value: Any) -> str | None:
    if value is None or value != value:
        return None
    if isinstance(value, float):
        return re.sub(_LIKE_THOUSANDS, r"\g<1>0", repr(float(value)).removesuffix(".0"))
    return str(value)


def plain_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """UUIDs and bytes as text, and other extension types, such as periods, as they are stored."""
    if isinstance(cells.type, pa.BaseExtensionType):
        stored = [chunk.storage for chunk in cells.chunks]
        cells = pa.chunked_array(stored, cells.type.storage_type)
    if cells.type == pa.binary(16):
        return column_of([raw and str(uuid.UUID(bytes=raw)) for raw in cells.to_pylist()])
    tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    if not any(test(cells.type) for test in tests):
        return cells
    try:
        return cells.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return column_of([raw and raw.hex() for raw in cells.to_pylist()])
