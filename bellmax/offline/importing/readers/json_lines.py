"""Reading JSON Lines, or one JSON array of objects.

Arrow's reader is quicker, but it rounds long ids, reads labels as times, and refuses a field that
is a number in one row and text in another.
"""

import collections
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError
from bellmax.offline.importing import text
from bellmax.offline.importing.readers.base import (
    Request,
    Source,
    Table,
    check_width,
    column_of,
    concatenate,
)
from bellmax.offline.importing.rows import require_memory

_BLOCK_ROWS = 20_000
_GROWTH = 10  # Parsing JSON takes this many times its size in memory.
_ADVICE = 'Write one object on each line, such as {"x": 1, "action": "call"}.'


def read(path: Path, request: Request) -> Source:
    """Makes a column of each key of any object. A nested object gives `outer.inner`."""
    blocks: list[dict[str, pa.ChunkedArray]] = []
    numbers: list[np.ndarray] = []
    encoding = text.codec(path, request.options.encoding)
    with text.opened(path) as file:
        records = _records(path, io.TextIOWrapper(file, encoding))
        while block := list(itertools.islice(records, _BLOCK_ROWS)):
            lines, objects = zip(*block, strict=True)
            numbers.append(np.array(lines))
            blocks.append(_columns(path, objects))
            _require_memory(path, sum(column.nbytes for column in blocks[-1].values()))
    header = list(dict.fromkeys(name for columns in blocks for name in columns))
    check_width(len(header))
    if not header:
        raise UserError(f"{path} is empty. {_ADVICE}")

    def read_column(index: int) -> pa.ChunkedArray:
        nulls = (pa.chunked_array([pa.nulls(len(lines))]) for lines in numbers)
        pairs = zip(blocks, nulls, strict=True)
        return concatenate([columns.get(header[index], empty) for columns, empty in pairs])

    return Source.of(Table(header, read_column, np.concatenate(numbers)))


def _records(path: Path, lines: io.TextIOWrapper) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object, after its line number or its position in the array."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    is_first = True
    for number, raw in enumerate(lines, 1):
        # Files that were joined end to end have a byte-order mark at each join.
        if not (line := raw.strip("\ufeff\x1a\x1e \t\r\n")):
            continue
        is_array, is_first = is_first and line.startswith("["), False
        if is_array:
            _require_memory(path, path.stat().st_size)
        try:
            found = decoder.decode(raw + lines.read() if is_array else line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"Line {number + error.lineno - 1} of {path} is not JSON ({error.msg}, at "
                f"character {error.colno}). {_ADVICE}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise UserError(f"Line {number} of {path} cannot be read: {error}.") from None
        for row, record in enumerate(found, 1) if is_array else [(number, found)]:
            if not isinstance(record, dict):
                raise UserError(f"Row {row} of {path} is not an object. {_ADVICE}")
            check_width(len(record))
            yield row, record


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses an object that has a key twice, where JSON would silently keep the last value."""
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {key!r} twice. Remove one")
    return found


def _columns(path: Path, objects: Sequence[dict], prefix: str = "") -> dict[str, pa.ChunkedArray]:
    columns: dict[str, pa.ChunkedArray] = {}
    check_width(len(keys := dict.fromkeys(itertools.chain.from_iterable(objects))))
    for key in keys:
        values = [record.get(key) for record in objects]
        if dict in set(map(type, values)):
            inner = [value if isinstance(value, dict) else {} for value in values]
            columns |= _columns(path, inner, f"{prefix}{key}.")
            values = [None if isinstance(value, dict) else value for value in values]
        try:
            columns[prefix + key] = column_of(values)
        except UnicodeError:
            raise UserError(
                f"{path} has half of a \\u escape in the field {key!r}. Complete or remove it."
            ) from None
    # A null in place of an object is not a column of its own.
    parents = {name.rpartition(".")[0] for name in columns}
    return {k: x for k, x in columns.items() if x.type != pa.null() or k not in parents}


def _require_memory(path: Path, json_bytes: int) -> None:
    require_memory(_GROWTH * json_bytes, f"Parsing {path}", "Save it as Parquet or CSV")
