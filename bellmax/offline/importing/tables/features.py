"""Reading the observation's columns as numbers, dates or categories."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from bellmax.errors import some
from bellmax.offline.importing.cells import Cells
from bellmax.offline.importing.options import ImportOptions
from bellmax.offline.importing.readers.base import Table
from bellmax.offline.importing.rows import Report
from bellmax.offline.importing.tables import times
from bellmax.spaces.columns import DAY_SECONDS, Column, plain_name
from bellmax.spaces.fields import Field
from bellmax.spaces.limits import MOST_CATEGORIES

_TOO_MANY_ADVICE = (
    f"All columns together may have {MOST_CATEGORIES:,}. Leave it out, or group them."
)


def read(
    table: Table,
    indices: Mapping[str, list[int]],
    order: np.ndarray,
    options: ImportOptions,
    report: Report,
) -> tuple[np.ndarray, np.ndarray | None, list[Column]]:
    """Returns the observations and any next ones in the rows' `order`, [N, D], and the columns."""
    obs, next_obs, categorical = indices["obs"], indices["next_obs"], set(indices["categorical"])
    arrays = np.empty((2 if next_obs else 1, len(order), len(obs)), np.float32)
    columns, room = [], MOST_CATEGORIES
    for feature, index in enumerate(obs):
        cells = table.cells(index)
        if next_obs:
            cells = _concatenate(cells, table.cells(next_obs[feature]))
        found = None if index in categorical else _read_numbers(cells, options.date_format, report)
        if found:
            values, column = found
        else:
            values, labels = cells.labels(room, _TOO_MANY_ADVICE)
            report.check_labels(cells.name, labels)
            column = Column(name=plain_name(cells.name), labels=tuple(labels))
        arrays[..., feature] = values.reshape(-1, len(order))[:, order]
        columns.append(column)
        room -= len(column.labels)
    if names := [f"{c.name} ({len(c.labels):,})" for c in columns if c.labels]:
        report.notes.append(f"Read as categories: {some(names)}.")
    if names := [c.name for c in columns if c.date_format]:
        report.notes.append(f"Read as dates, in days since 1970: {some(names)}.")
    if names := [c.name for c in columns if not c.labels and c.filler is None]:
        report.notes.append(f"Some numbers are missing in: {some(names)}.")
    return arrays[0], arrays[1] if next_obs else None, columns


def fields(columns: list[Column]) -> tuple[Field, ...]:
    """Makes one field for each run of columns of the same kind."""
    found = []
    runs = itertools.groupby(columns, lambda column: (bool(column.labels), column.filler is None))
    for (is_categorical, gaps), run in runs:
        sizes = tuple(len(column.labels) for column in run)
        shape = (len(sizes),)
        category = Field(kind="category", shape=shape, starts=(0,) * len(sizes), sizes=sizes)
        found.append(category if is_categorical else Field(shape=shape, gaps=gaps))
    return tuple(found)


def _concatenate(now: Cells, later: Cells) -> Cells:
    """Joins a feature and its next value into one column, so that both are read the same way."""
    parts = (now.raw, later.raw) if now.raw.type == later.raw.type else (now.text, later.text)
    raw = pa.chunked_array([*parts[0].chunks, *parts[1].chunks])
    return dataclasses.replace(now, raw=raw, rows=np.tile(now.rows, 2))


def _read_numbers(
    cells: Cells, given_format: str | None, report: Report
) -> tuple[np.ndarray, Column] | None:
    """Reads numbers, or dates as days since 1970. Returns None for other text."""
    values = cells.numbers_unless_text("Correct it, empty the cell, or use --categorical.")
    date_format = None
    if values is None:
        advice = "Correct it, give --date_format, or use --categorical."
        if not (readings := times.read_dates(cells, given_format, advice)):
            return None
        date_format, seconds = times.only_reading(cells, readings)
        values = seconds / DAY_SECONDS
    if np.isnan(values).all():
        report.warnings.append(
            f"Column {cells.name!r} is empty in every row. If it holds formulas, have a "
            "spreadsheet program calculate and save them."
        )
    elif (far := _outliers(values)).any():
        report.warnings.append(
            f"Column {cells.name!r} has {far.sum():,} value(s) far from the rest, such as "
            f"{values[far.argmax()]:g} in row {cells.row(far.argmax())}. They distort the "
            "column's scaling. If they stand for 'unknown', empty those cells."
        )
    filler = None if np.isnan(values).any() else float(f"{values.mean():.6g}")
    return values, Column(name=plain_name(cells.name), filler=filler, date_format=date_format)


def _outliers(values: np.ndarray) -> np.ndarray:
    """Flags the values that lie a hundred times further out than the middle 96% spans."""
    sample = values[:: len(values) // 100_000 + 1]
    known = sample[~np.isnan(sample)]
    low, high = np.percentile(known, [2, 98]) if len(known) else (0, 0)
    return (high > low) & (np.abs(values - (low + high) / 2) > 100 * (high - low))
