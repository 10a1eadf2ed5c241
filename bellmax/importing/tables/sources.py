"""Tables in any form, read one column at a time."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, describe
from bellmax.importing.tables import delimited
from bellmax.importing.tables.base import Table, require_room
from bellmax.importing.tables.options import TableOptions, find_roles


def open_table(source: Any, options: TableOptions, scratch: Path) -> Table:
    if isinstance(source, Path):
        if not source.is_dir() and not _is_parquet(source):
            return delimited.read(source, options, scratch)
        header, rows, read = _parquet(source)
    else:
        header, rows, read = _frame(source)
    if options.encoding:
        raise UserError("--encoding is for CSV files, and this is not one. Remove it.")
    roles = find_roles(header, options)
    require_room(rows, roles)
    return Table(header, roles, read, np.arange(1, rows + 1))


def _is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _parquet(path: Path) -> tuple[list[str], int, Callable[[int], pa.ChunkedArray]]:
    from pyarrow import dataset

    def reading(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{path} cannot be read as Parquet ({describe(error)[:160]}). Save it again."
            ) from error

    data = reading(lambda: dataset.dataset(path, format="parquet", partitioning="hive"))
    header = data.schema.names

    def read(place: int) -> pa.ChunkedArray:
        return reading(lambda: data.to_table([header[place]]).column(0))

    return header, reading(data.count_rows), read


def _frame(frame: Any) -> tuple[list[str], int, Callable[[int], pa.ChunkedArray]]:
    if isinstance(frame, Mapping) or hasattr(frame, "iloc"):
        names, columns = zip(*frame.items(), strict=True) if len(frame) else ((), ())
    elif hasattr(frame, "__arrow_c_stream__"):
        whole = pa.table(frame)
        names, columns = whole.column_names, whole.columns
    else:
        raise UserError(
            f"A {type(frame).__name__} cannot be imported. Give a path, a data frame, or a dict "
            "of columns or arrays."
        )
    lengths = {len(column) for column in columns}
    if len(lengths) != 1:
        raise UserError("The table must have rows, and the same number in every column.")

    def read(place: int) -> pa.ChunkedArray:
        cells = columns[place]
        if not isinstance(cells, pa.ChunkedArray):
            try:
                cells = pa.array(cells, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # Numbers and text in one column.
                empty = (None if cell is None or cell != cell else str(cell) for cell in cells)
                cells = pa.array(empty, pa.string())
        return cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])

    return [str(name) for name in names], lengths.pop(), read
