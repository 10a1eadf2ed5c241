"""What every reader of tables takes and returns, and the conversions that they share."""

import collections
import contextlib
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.errors import UserError
from bellmax.offline.importing.cells import Cells, is_number
from bellmax.offline.importing.options import FileOptions
from bellmax.offline.importing.rows import reasons
from bellmax.spaces import limits
from bellmax.spaces.columns import plain_name

TITLE_ROWS = 200  # The header is looked for in this many rows.
REMARK = "a line of text outside the table"
# Among decimal commas, the text 1.125 would be read as 1125. So it is written as 1.1250.
_LIKE_THOUSANDS = r"^(-?[1-9]\d{0,2}\.\d{3})$"


class Request(NamedTuple):
    """The user's options, the plain names that the header should have, and a scratch folder."""

    options: FileOptions
    names: set[str]
    scratch: Path

    def score(self, cells: Iterable[Any]) -> tuple[int, int]:
        """Rates a row as the header, by its expected names and then by its width."""
        names = {plain_name(cell) for cell in cells} - {""}
        return len(names & self.names), len(names)


class Table:
    """The rows below a header. Columns are read one at a time, to save memory.

    Args:
      header: the columns' names.
      read: returns the column at an index.
      rows: each row's number, as a spreadsheet shows it.
      dropped: the lines that are left out, counted by reason.
    """

    def __init__(
        self,
        header: Sequence[str],
        read: Callable[[int], pa.ChunkedArray],
        rows: np.ndarray,
        dropped: Iterable[str] | Mapping[str, int] = (),
    ) -> None:
        self.header = [name.strip() for name in header]
        self.read, self.rows, self.dropped = read, rows, collections.Counter(dropped)
        self.name_row: Callable[[int], str] = str
        self._decimal: str | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def wrap(self, name: str, raw: pa.ChunkedArray) -> Cells:
        return Cells(name, raw, self.rows, self._decimal, self.name_row)

    def cells(self, index: int, *, lists: bool = False) -> Cells:
        """Returns a column. With `lists`, a cell may hold a list, which then reads as `a|b`."""
        raw = self.read(index)
        return self.wrap(self.header[index], as_text(raw) if lists and is_list(raw.type) else raw)

    def choose_decimal_mark(self, given: str | None, numeric: Iterable[int]) -> None:
        """Takes the given mark, or else the one that the `numeric` columns agree on."""
        marks = {given} if given else {self.cells(i).decimal_mark() for i in numeric} - {None}
        self._decimal = marks.pop() if len(marks) == 1 else None

    def drop(self, reason: str, which: np.ndarray) -> None:
        if which.any():
            read, kept = self.read, pa.array(~which)
            self.read, self.rows = lambda index: read(index).filter(kept), self.rows[~which]
            self.dropped[reason] += int(which.sum())
        if not len(self) and not self.dropped:
            raise UserError("The table has a header and no rows.")
        if not len(self):
            raise UserError(f"The table has no row that can be used ({reasons(self.dropped)}).")

    def drop_non_rows(self, used: Sequence[int], keys: Sequence[int]) -> None:
        """Drops the rows whose `used` cells are all empty, or whose `keys` repeat the header."""
        self.drop("blank", self._in_all([*keys, *used], lambda cells: cells.empty))
        self.drop("a repeated header", self._in_all(keys, Cells.repeats_header))

    def _in_all(self, indices: Sequence[int], test: Callable[[Cells], np.ndarray]) -> np.ndarray:
        found = np.ones(len(self), bool)
        for index in indices:
            if not found.any():
                break
            found &= test(self.cells(index, lists=True))
        return found


class Source(NamedTuple):
    """An opened table. `load` takes the indices of the columns that will be read."""

    header: list[str]
    load: Callable[[Sequence[int]], Table]
    estimated_rows: float = 0

    @classmethod
    def of(cls, table: Table) -> "Source":
        return cls(table.header, lambda _: table)


def check_width(count: int) -> None:
    """Refuses a table with too many columns. A reader calls it before it works on each of them."""
    advice = "Keep only those that --obs and the other flags need, or import arrays instead."
    limits.require_within(count, limits.MOST_COLUMNS, "The table has {} columns", advice)


def looks_like_data(cells: Sequence[str]) -> bool:
    """Returns whether at least half of a line's cells are numbers, which a header's are not."""
    numbers = sum(bool(re.fullmatch(r"-?\d[\d.,]*", cell.strip())) for cell in cells)
    return 2 * numbers >= len(cells) > 1


def natural_key(name: str) -> list[str]:
    """Returns a sort key that puts f2 before f10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts cells of any type to text. The items of a list are joined by bars."""
    if is_list(cells.type):
        return pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
    text = cells.cast(pa.string())
    if pa.types.is_floating(cells.type):
        return pc.replace_substring_regex(text, _LIKE_THOUSANDS, r"\10")
    return text


def concatenate(pieces: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Joins the pieces of a column. If their types differ, it becomes floats or text."""
    kinds = {piece.type for piece in pieces} - {pa.null()} or {pa.string()}
    if len(kinds) > 1 and all(map(is_number, kinds)):
        with contextlib.suppress(pa.ArrowInvalid):  # A long id would lose digits.
            return concatenate([piece.cast(pa.float64()) for piece in pieces])
    if len(kinds) > 1:
        pieces, kinds = [as_text(piece) for piece in pieces], {pa.string()}
    (kind,) = kinds
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.cast(kind).chunks], kind)


def column_of(values: Sequence[Any]) -> pa.ChunkedArray:
    """Converts Python values to a column. If their types differ, it becomes text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {int, float} or kinds in ({str}, {bool}, {list}):
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.chunked_array([pa.array(values)])
    return pa.chunked_array([pa.array(map(_value_as_text, values), pa.string())])


def _value_as_text(value: Any) -> str | None:
    if value is None or value != value:
        return None
    if isinstance(value, float):
        return re.sub(_LIKE_THOUSANDS, r"\g<1>0", repr(float(value)).removesuffix(".0"))
    return str(value)


def without_binary(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts UUIDs and bytes to text, and other extension types to the type they are saved as."""
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    if cells.type == pa.binary(16):
        return column_of([raw and str(uuid.UUID(bytes=raw)) for raw in cells.to_pylist()])
    is_binary = cells.type in (pa.binary(), pa.large_binary())
    if not is_binary and not pa.types.is_fixed_size_binary(cells.type):
        return cells
    try:
        return cells.cast(pa.binary()).cast(pa.string())
    except pa.ArrowInvalid:
        return column_of([raw and raw.hex() for raw in cells.to_pylist()])
