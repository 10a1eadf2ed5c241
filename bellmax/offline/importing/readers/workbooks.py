"""Spreadsheets: XLSX, XLS, XLSB and ODS. calamine reads them; this finds the table in them."""

import datetime
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, describe, some, suggest
from bellmax.offline.importing.readers.base import (
    OUTSIDE,
    TITLE_ROWS,
    Request,
    Source,
    Table,
    column_of,
)
from bellmax.spaces.columns import plain_name

_log = logging.getLogger("bellmax")

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


class _Sheet(NamedTuple):
    """`header` is the index of the row that has the `score`."""

    name: str
    content: Any
    header: int
    score: tuple[int, int]


def read(path: Path, request: Request) -> Source:
    """Cells give their values, not what their format shows. A formula gives its saved value."""
    import python_calamine

    try:
        with path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        kinds, states = python_calamine.SheetTypeEnum, python_calamine.SheetVisibleEnum
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == kinds.WorkSheet]
        names = [sheet.name for sheet in sheets if sheet.visible == states.Visible]
        if request.options.sheet:
            names = [_named(path, request.options.sheet, [sheet.name for sheet in sheets])]
        sheet = _choose(path, [_survey(book, name, request) for name in names])
        rows = sheet.content.to_python(skip_empty_area=False)
        _unmerge(rows, sheet)
    except python_calamine.CalamineError as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({describe(error)[:160]}). Save it again, as "
            "XLSX without a password or as CSV."
        ) from error
    header = [str(_value(cell)) if cell != "" else "" for cell in rows[sheet.header]]
    body = rows[sheet.header + 1 :]
    is_row = np.array([not _is_remark(row, header) for row in body], bool)
    body = [row for row, kept in zip(body, is_row, strict=True) if kept]

    def read_column(place: int) -> pa.ChunkedArray:
        return column_of([_value(row[place]) for row in body])

    skipped = {OUTSIDE: int((~is_row).sum())} if not is_row.all() else {}
    table = Table(read_column, np.flatnonzero(is_row) + sheet.header + 2, skipped)
    return Source(header, lambda _: table)


def _named(path: Path, wanted: str, names: list[str]) -> str:
    for name in names:
        if plain_name(name) == plain_name(wanted):
            return name
    raise UserError(f"{path} has no sheet {wanted!r}. {suggest(wanted, names)}".strip())


def _survey(book: Any, name: str, request: Request) -> _Sheet:
    content = book.get_sheet_by_name(name)
    top = content.to_python(skip_empty_area=False, nrows=TITLE_ROWS)
    scores = [request.score(row) for row in top] or [(0, 0)]
    return _Sheet(name, content, scores.index(max(scores)), max(scores))


def _choose(path: Path, sheets: list[_Sheet]) -> _Sheet:
    """The one sheet whose header has the most of the wanted names."""
    filled = [sheet for sheet in sheets if sheet.score[1]]
    if not filled:
        raise UserError(f"{path} is empty. Give a sheet with a header and rows.")
    most = max(sheet.score[0] for sheet in filled)
    best = [sheet for sheet in filled if sheet.score[0] == most]
    if len(best) > 1:
        raise UserError(
            f"{path} has several sheets that may hold the table: "
            f"{some([repr(sheet.name) for sheet in best])}. Name one with --sheet."
        )
    if len(filled) > 1:
        _log.warning(f"Of the sheets of {path}, {best[0].name!r} has the columns, and is read.")
    return best[0]


def _unmerge(rows: list[list[Any]], sheet: _Sheet) -> None:
    """A cell that is merged down several rows, as an id often is, holds for each of them."""
    for (top, left), (bottom, _) in sheet.content.merged_cell_ranges or ():
        if bottom >= sheet.header and top < len(rows) and left < len(rows[top]):
            last = bottom if top > sheet.header else sheet.header
            for row in rows[top + 1 : last + 1]:
                row[left] = rows[top][left]


def _is_remark(row: list[Any], header: list[str]) -> bool:
    """Whether a row is one cell of text at the left edge of a wider table, as a footnote is."""
    if row.count("") != len(row) - 1 or len(header) - header.count("") < 2:
        return False
    edge = next(place for place, name in enumerate(header) if name)
    return any(isinstance(cell, str) and cell.strip() for cell in row[: edge + 1])


def _value(cell: Any) -> Any:
    if isinstance(cell, float):  # A workbook has no other kind of number.
        return int(cell) if cell.is_integer() else cell
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    return None if cell == "" else cell
