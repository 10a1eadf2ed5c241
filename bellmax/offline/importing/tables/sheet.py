"""A table's columns as cells, without the lines that are no rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bellmax.errors import UserError
from bellmax.offline.importing.readers.base import Table, as_text, is_list
from bellmax.offline.importing.tables.cells import Cells, find_decimal_mark, flags_of
from bellmax.offline.importing.tables.report import Report, reasons


class Sheet:
    """Gives the cells of the rows that have not been dropped.

    Attributes:
      header: the columns' names.
      report: accounts for the rows.
      decimal: the table's decimal mark, if that is known.
    """

    def __init__(self, header: Sequence[str], table: Table) -> None:
        self.header, self._table = [name.strip() for name in header], table
        read = len(table.row_numbers) + sum(table.skipped.values())
        if not read:
            raise UserError("The table has a header and no rows.")
        self.report = Report("table", read, dict(table.skipped))
        self.decimal: str | None = None
        self._kept = np.ones(len(table.row_numbers), bool)

    def __len__(self) -> int:
        return int(self._kept.sum())

    def raw(self, place: int) -> pa.ChunkedArray:
        raw = self._table.read(place)
        return raw if self._kept.all() else raw.filter(self._kept)

    def cells(self, place: int, *, lists: bool = False) -> Cells:
        """With `lists`, a cell may hold a list, which then reads as `a|b`."""
        raw, rows = self.raw(place), self._table.row_numbers
        if lists and is_list(raw.type):
            raw = as_text(raw)
        rows = rows if self._kept.all() else rows[self._kept]
        return Cells(self.header[place], raw, rows, self.decimal, self._table.parts)

    def settle_decimal(self, given: str | None, numeric: Iterable[int]) -> None:
        self.decimal = given or find_decimal_mark(map(self.cells, numeric))

    def drop(self, reason: str, which: np.ndarray) -> None:
        self.report.drop(reason, which.sum())
        self._kept[self._kept] = ~which
        if not self._kept.any():
            why = reasons(self.report.dropped)
            raise UserError(f"The table has no row that can be used ({why}).")

    def drop_non_rows(self, used: Sequence[int], telling: Sequence[int]) -> None:
        """Drops rows whose `used` cells are empty, or whose `telling` ones repeat the header."""
        self.drop("blank", self._in_all(used, lambda cells: cells.empty))
        self.drop("a repeated header", self._in_all(telling, _is_its_name))

    def _in_all(self, places: Sequence[int], test: Callable[[Cells], np.ndarray]) -> np.ndarray:
        found = np.ones(len(self), bool)
        for place in places:
            if found.any():
                found &= test(self.cells(place, lists=True))
        return found


def _is_its_name(cells: Cells) -> np.ndarray:
    # Files that were joined end to end have a byte-order mark before each header.
    text = pc.utf8_ltrim(pc.utf8_lower(cells.text), "\ufeff")
    return flags_of(pc.equal(text, cells.name.lower().lstrip("\ufeff")))
