"""Choosing the reader for a source, and reading Parquet files and data frames."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, describe
from bellmax.offline.importing.readers import delimited, json_lines, parts, text_files, workbooks
from bellmax.offline.importing.readers.base import Request, Source, Table, column_of, plain_cells

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OFFICE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def open_source(source: Any, request: Request) -> Source:
    """The table in a file or a folder, given as a Path, or in a data frame or a dict of columns."""
    if not isinstance(source, Path):
        _refuse_unused(request)
        return _frame(source)
    return parts.read(source, request, _file) if source.is_dir() else _file(source, request)


def _file(path: Path, request: Request) -> Source:
    try:
        with text_files.opened(path) as file:
            start = file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = text_files.suffix(path)
    if start.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        _refuse_unused(request)
        return _parquet(path)
    # Many programs give a CSV file the ending .xls.
    if suffix in workbooks.SUFFIXES and start.startswith(_OFFICE_STARTS):
        _refuse_unused(request, "sheet")
        return workbooks.read(path, request)
    if suffix in _JSON_SUFFIXES or start.lstrip().startswith(b'{"'):
        _refuse_unused(request, "encoding")
        return json_lines.read(path, request)
    _refuse_unused(request, "encoding", "separator", "headerless")
    return delimited.read(path, request)


def _refuse_unused(request: Request, *used: str) -> None:
    owners = {"encoding": "CSV and JSON files", "separator": "CSV files", "sheet": "workbooks"}
    owners |= {"headerless": "CSV files", "files": "folders"}
    for flag, owner in owners.items():
        if flag not in used and getattr(request.options, flag):
            raise UserError(f"--{flag} is for {owner}, and this is not one. Remove it.")


@contextlib.contextmanager
def _reading_parquet(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"{path} cannot be read as Parquet ({describe(error)[:160]}). Save it again."
        ) from error


def _parquet(path: Path) -> Source:
    from pyarrow import dataset

    with _reading_parquet(path):
        data = dataset.dataset(path, format="parquet")
        rows, fields = data.count_rows(), list(_leaves(data.schema))

    def read(place: int) -> pa.ChunkedArray:
        with _reading_parquet(path):
            return plain_cells(data.to_table({"cells": dataset.field(*fields[place])}).column(0))

    header = [".".join(names) for names in fields]
    return Source(header, lambda _: Table(read, np.arange(1, rows + 1)))


def _leaves(fields: Any) -> Iterator[tuple[str, ...]]:
    """The names that lead to each column, through any structs."""
    for field in fields:
        inner = _leaves(field.type) if pa.types.is_struct(field.type) else [()]
        yield from ((field.name, *names) for names in inner)


def _frame(frame: Any) -> Source:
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
    (rows,) = lengths

    def read(place: int) -> pa.ChunkedArray:
        cells = columns[place]
        if not isinstance(cells, pa.ChunkedArray):
            try:
                cells = pa.array(cells, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # Numbers and text in one column.
                cells = column_of(list(cells))
        is_chunked = isinstance(cells, pa.ChunkedArray)
        return plain_cells(cells if is_chunked else pa.chunked_array([cells]))

    return Source([str(name) for name in names], lambda _: Table(read, np.arange(1, rows + 1)))
