"""Many rows of a table, packed column by column. Exported policies carry a copy of this file.

Data frames are recognised by their attributes, so neither pandas, Arrow nor polars is imported.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.columns import Column, plain_name, row_values

ONE_OBSERVATION = (
    "`predict` takes many observations, and this looks like one. Put it in a list, as in "
    "predict([obs]), or use `act`."
)


def frame_columns(frame: Any) -> list[tuple[Any, Any]] | None:
    """The name and the values of each column, or None if this is no data frame."""
    if hasattr(frame, "column_names") and hasattr(frame, "columns"):  # Arrow.
        return list(zip(frame.column_names, frame.columns, strict=True))
    if hasattr(frame, "get_columns"):  # Polars.
        return [(column.name, column) for column in frame.get_columns()]
    if hasattr(frame, "columns") and hasattr(frame, "items"):  # Pandas.
        return list(frame.items())
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        return [(name, frame[name]) for name in frame.dtype.names]
    return None


def is_sequence(value: Any) -> bool:
    """Whether a value holds many others, in order."""
    if isinstance(value, str | bytes | Mapping | set) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(value, "__len__")


def pack_table(columns: Sequence[Column], table: Any) -> np.ndarray:
    """Many rows as a policy that was trained on a table reads them.

    Args:
      columns: the policy's.
      table: a data frame, a mapping from names to columns, an array [B, C], or a list of rows.

    Returns:
      Packed observations, [B, C].
    """
    named = list(table.items()) if isinstance(table, Mapping) else frame_columns(table)
    cells = _by_row(columns, table) if named is None else _by_name(columns, named)
    packed = np.empty((len(cells[0]), len(columns)), np.float32)
    for place, (column, values) in enumerate(zip(columns, cells, strict=True)):
        try:
            packed[:, place] = column.encode_many(_plain_cells(column, values))
        except ValueError as error:
            raise UserError(f"{error}. Correct it, or use None for a missing value.") from None
    return packed


def _by_name(columns: Sequence[Column], named: list[tuple[Any, Any]]) -> list[Any]:
    found: dict[str, list[Any]] = {}
    for name, values in named:
        found.setdefault(plain_name(name), []).append(values)
    if absent := [column.name for column in columns if column.name not in found]:
        raise UserError(
            f"The table lacks {', '.join(absent[:8])}. Add each such column, with None for "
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
                f"{len(cells[0]):,}. Give columns of one length."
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
    names, values = tuple(column.name for column in columns), []
    for number, row in enumerate(rows):
        try:
            values.append(row_values(names, row))
        except ValueError as error:
            raise UserError(f"Row {number} is no observation ({error}).") from None
    return [[row[place] for row in values] for place in range(len(columns))]


def _plain_cells(column: Column, values: Any) -> np.ndarray | list[Any]:
    """An array of numbers if that loses nothing, and otherwise a list of Python's values."""
    if isinstance(values, list | tuple | np.ma.MaskedArray):
        return _to_list(values)
    array = np.asarray(values)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        return array.tolist() if array.dtype.kind in "OU" else _to_list(values)
    # Whole numbers with gaps have become floats, which would spell a label differently.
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
