"""Reads data frames, and packs tables by column. Exported policies include a copy of this file.

Data frames are recognised by their attributes, so neither pandas, Arrow nor polars is imported.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.policies.rows import ONE_OBSERVATION, is_sequence, read_rows
from bellmax.spaces.columns import Column, plain_name, row_values


def frame_columns(frame: Any) -> list[tuple[Any, Any]] | None:
    """Returns the name and the values of each column, or None if `frame` is not a data frame."""
    if hasattr(frame, "column_names") and hasattr(frame, "columns"):  # Arrow.
        return list(zip(frame.column_names, frame.columns, strict=True))
    if hasattr(frame, "get_columns"):  # Polars.
        return [(column.name, column) for column in frame.get_columns()]
    if hasattr(frame, "columns") and hasattr(frame, "items"):  # Pandas.
        return list(frame.items())
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        return [(name, frame[name]) for name in frame.dtype.names]
    return None


def pack_table(columns: Sequence[Column], table: Any) -> np.ndarray:
    """Packs a data frame, a dict of columns, an array or a list of rows as observations, [B, C]."""
    named = list(table.items()) if isinstance(table, Mapping) else frame_columns(table)
    cells = _by_row(columns, table) if named is None else _by_name(columns, named)
    packed = np.empty((len(cells[0]), len(columns)), np.float32)
    for index, (column, values) in enumerate(zip(columns, cells, strict=True)):
        try:
            packed[:, index] = column.encode_many(_plain_cells(column, values))
        except ValueError as error:
            raise UserError(f"{error}. Correct it, or use None for a missing value.") from None
    return packed


def _by_name(columns: Sequence[Column], named: list[tuple[Any, Any]]) -> list[Any]:
    found: dict[str, list[Any]] = {}
    for name, values in named:
        found.setdefault(plain_name(name), []).append(values)
    if absent := [column.name for column in columns if column.name not in found]:
        raise UserError(
            f"The table lacks {', '.join(absent[:8])}. Add those columns, with None for "
            "missing values."
        )
    if repeated := [column.name for column in columns if len(found[column.name]) > 1]:
        raise UserError(f"The table has several columns named {repeated[0]}. Keep one.")
    cells = [found[column.name][0] for column in columns]
    if not any(is_sequence(values) or isinstance(values, Mapping) for values in cells):
        raise UserError(ONE_OBSERVATION)
    for column, values in zip(columns, cells, strict=True):
        if not is_sequence(values) or getattr(values, "ndim", 1) != 1:
            raise UserError(f"The column {column.name} must be a list of one value for each row.")
        if len(values) != len(cells[0]):
            raise UserError(
                f"The column {column.name} has {len(values):,} rows, and {columns[0].name} has "
                f"{len(cells[0]):,}. Give columns of the same length."
            )
    return cells


def _by_row(columns: Sequence[Column], rows: Any) -> list[Any]:
    if not is_sequence(rows):
        raise UserError(ONE_OBSERVATION)
    if isinstance(rows, np.ndarray) and rows.shape[1:] == (len(columns),):
        return list(rows.T)
    rows = _to_list(rows)
    if rows and not any(is_sequence(row) or hasattr(row, "items") for row in rows):
        if len(rows) == len(columns):
            raise UserError(ONE_OBSERVATION)
        raise UserError(
            f"A flat list of {len(rows):,} values does not say where each row ends. Give a data "
            f"frame, columns by name, or an array of shape [B, {len(columns)}]."
        )
    names = tuple(column.name for column in columns)
    values = read_rows(functools.partial(row_values, names), rows)
    return [[row[index] for row in values] for index in range(len(columns))]


def _plain_cells(column: Column, values: Any) -> np.ndarray | list[Any]:
    """Converts a column to an array of numbers if that loses nothing, and otherwise to a list."""
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        return _to_list(values)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        return array.tolist() if array.dtype.kind in "OU" else _to_list(values)
    # Integers with missing values have become floats, which would not match their labels.
    if column.labels and array is not values and np.isnan(array).any():
        return _to_list(values)
    return array


def _to_list(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        return list(values)  # `tolist` would turn nanoseconds into integers.
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method):
            return getattr(values, method)()
    return list(values)
