"""Opening a table, whether it is a file, a folder of files or a data frame."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError
from bellmax.offline.importing import text
from bellmax.offline.importing.options import FileOptions
from bellmax.offline.importing.readers import delimited, folders, json_lines, workbooks
from bellmax.offline.importing.readers.base import (
    Request,
    Source,
    Table,
    check_width,
    column_of,
    without_binary,
)
from bellmax.offline.importing.rows import explaining
from bellmax.spaces.columns import plain_name

_OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OTHER_SIGNATURES = (b"\x80\x04", b"\x80\x05", b"(\xb5/\xfd")  # Pickles and Zstandard.
_FLAG_IS_FOR = {
    "encoding": "CSV and JSON files",
    "separator": "CSV files",
    "headerless": "CSV files",
    "sheet": "workbooks",
    "files": "folders",
}


def open_source(source: Any, options: FileOptions, names: Iterable[str], scratch: Path) -> Source:
    """Opens a Path, a data frame or a dict of columns. Its header should have these `names`."""
    request = Request(options, set(map(plain_name, names)) - {""}, scratch)
    if not isinstance(source, Path):
        _allow_only(request)
        return _open_frame(source)
    if source.is_dir():
        return folders.read(source, request, _open_file)
    return _open_file(source, request)


def _open_file(path: Path, request: Request) -> Source:
    try:
        with text.opened(path) as file:
            start = file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = text.suffix(path)
    if start.startswith(b"PAR1") or suffix in (".parquet", ".pq"):
        _allow_only(request)
        return _open_parquet(path)
    # Many programs give a CSV file the suffix .xls.
    if suffix in workbooks.SUFFIXES and start.startswith(_OFFICE_SIGNATURES):
        _allow_only(request, "sheet")
        return workbooks.read(path, request)
    if suffix in (".jsonl", ".ndjson", ".json") or start.lstrip().startswith(b'{"'):
        _allow_only(request, "encoding")
        return json_lines.read(path, request)
    if start.startswith(_OFFICE_SIGNATURES + _OTHER_SIGNATURES):
        raise UserError(f"{path} is not a text table. Save it as CSV, XLSX, Parquet or NPZ.")
    _allow_only(request, "encoding", "separator", "headerless")
    return delimited.read(path, request)


def _allow_only(request: Request, *allowed: str) -> None:
    for flag, sources in _FLAG_IS_FOR.items():
        if flag not in allowed and getattr(request.options, flag):
            raise UserError(f"--{flag} is for {sources}, and this is not one. Remove it.")


def _open_parquet(path: Path) -> Source:
    from pyarrow import dataset

    problem = (f"{path} is not valid Parquet", "Save it again.", pa.ArrowException, OSError)
    with explaining(*problem):
        data = dataset.dataset(path, format="parquet")
        count, leaves = data.count_rows(), list(_leaves(data.schema))
    check_width(len(leaves))

    @explaining(*problem)
    def read(index: int) -> pa.ChunkedArray:
        return without_binary(data.to_table({"cells": dataset.field(*leaves[index])}).column(0))

    return Source.of(Table([".".join(names) for names in leaves], read, np.arange(count) + 1))


def _leaves(fields: Iterable[pa.Field]) -> Iterator[tuple[str, ...]]:
    """Yields the path of names to each column, through any structs."""
    for field in fields:
        inner = _leaves(field.type) if pa.types.is_struct(field.type) else [()]
        yield from ((field.name, *names) for names in inner)


def _open_frame(frame: Any) -> Source:
    if isinstance(frame, Mapping) or hasattr(frame, "iloc"):
        check_width(len(names := [str(name) for name in frame]))
        columns = [cells for _, cells in frame.items()]
    elif hasattr(frame, "__arrow_c_stream__"):
        whole = pa.table(frame)
        check_width(whole.num_columns)
        names, columns = whole.column_names, whole.columns
    else:
        raise UserError(
            f"A {type(frame).__name__} cannot be imported. Give a path, a data frame, or a dict "
            "of columns or arrays."
        )
    if len(set(map(len, columns))) != 1:
        raise UserError("The table must have rows, and the same number in every column.")

    def read(index: int) -> pa.ChunkedArray:
        cells = columns[index]
        if not isinstance(cells, pa.ChunkedArray):
            try:
                cells = pa.array(cells, from_pandas=True)
            except (pa.ArrowException, OverflowError):  # The column mixes numbers and text.
                cells = column_of(list(cells))
        return without_binary(pa.chunked_array([cells]) if isinstance(cells, pa.Array) else cells)

    return Source.of(Table(names, read, np.arange(len(columns[0])) + 1))
