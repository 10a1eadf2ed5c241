"""Reading XLSX, XLS, XLSB and ODS files. This finds the table, and calamine reads the cells."""

import datetime
import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine as calamine

from bellmax.errors import UserError, some, suggest
from bellmax.offline.importing.readers import base
from bellmax.offline.importing.readers.base import Request, Source, Table
from bellmax.offline.importing.rows import explaining
from bellmax.spaces.columns import plain_name

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read(path: Path, request: Request) -> Source:
    """Reads the cells' values, whatever their display format. A formula gives its saved value."""
    advice = "Save it again, as XLSX without a password or as CSV."
    with explaining(f"{path} cannot be read as a workbook", advice, calamine.CalamineError):
        with path.open("rb") as file:
            sheet, top = _find_header(path, calamine.load_workbook(file), request)
        rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down several rows, as an id often is, applies to each of them.
    for (first, left), (last, _) in _merged_cells(sheet):
        if last >= top and first < len(rows) and left < len(rows[first]):
            for row in rows[first + 1 : (last if first > top else top) + 1]:
                row[left] = rows[first][left]
    header = [str(_value(cell)) if cell != "" else "" for cell in rows[top]]
    kept = [index for index in range(top + 1, len(rows)) if not _is_remark(rows[index], header)]

    def read_column(column: int) -> pa.ChunkedArray:
        return base.column_of([_value(rows[index][column]) for index in kept])

    remarks = [base.REMARK] * (len(rows) - top - 1 - len(kept))
    return Source.of(Table(header, read_column, np.array(kept, int) + 1, remarks))


def _find_header(
    path: Path, book: calamine.CalamineWorkbook, request: Request
) -> tuple[calamine.CalamineSheet, int]:
    """Returns the sheet whose header has the most expected names, and that header's row index."""
    every = [one for one in book.sheets_metadata if one.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [one.name for one in every if one.visible == calamine.SheetVisibleEnum.Visible]
    if wanted := request.options.sheet:
        names = [one.name for one in every if plain_name(one.name) == plain_name(wanted)][:1]
        if not names:
            hint = suggest(wanted, [one.name for one in every])
            raise UserError(f"{path} has no sheet {wanted!r}. {hint}".strip())
    found = []  # For each sheet with any content: its expected names, itself and its header's row.
    for sheet in (_load_sheet(book, name) for name in names):
        top = sheet.to_python(skip_empty_area=False, nrows=base.TITLE_ROWS)
        scores = [request.score(row) for row in top]
        if (score := max(scores, default=(0, 0))) > (0, 0):
            found.append((score[0], sheet, scores.index(score)))
    if not found:
        raise UserError(f"{path} is empty. Give a sheet with a header and rows.")
    most = max(count for count, _, _ in found)
    best = [(sheet, row) for count, sheet, row in found if count == most]
    listed = some([repr(sheet.name) for sheet, _ in best])
    if len(best) > 1:
        raise UserError(f"Several sheets of {path} have a table: {listed}. Name one with --sheet.")
    if len(found) > 1:
        logging.getLogger("bellmax").warning(f"Only the sheet {listed} of {path} is read.")
    return best[0]


def _load_sheet(book: calamine.CalamineWorkbook, name: str) -> calamine.CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # calamine cannot read those of an ODS file.
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _merged_cells(sheet: calamine.CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """Returns the first and the last (row, column) of each merged range."""
    try:
        return sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:
        return []


def _is_remark(row: list[Any], header: list[str]) -> bool:
    """Returns whether a row is one text cell at the left edge of a wider table, like a footnote."""
    if row.count("") != len(row) - 1 or len(header) - header.count("") < 2:
        return False
    edge = next(index for index, name in enumerate(header) if name)
    return any(isinstance(cell, str) and cell.strip() for cell in row[: edge + 1])


def _value(cell: Any) -> Any:
    if isinstance(cell, float):  # A workbook stores whole numbers as floats too.
        return int(cell) if cell.is_integer() else cell
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return None if cell == "" else cell
