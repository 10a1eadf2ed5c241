"""A folder whose files are the parts of one table. Arrow finds them and their partitions."""

import collections
import fnmatch
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, some
from bellmax.offline.importing.readers import text_files
from bellmax.offline.importing.readers.base import (
    PART_STRIDE,
    Request,
    Source,
    Table,
    natural_key,
    stacked,
)
from bellmax.settings import override
from bellmax.spaces.columns import plain_name

# Folders whose own log says which of their files count, and what shows them.
_TABLE_FORMATS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


def read(folder: Path, request: Request, read_file: Callable[[Path, Request], Source]) -> Source:
    """Gives the rows of all the parts, in natural order. Columns are matched by name."""
    names = _find_parts(folder, request.options.files)
    own = request._replace(options=override(request.options, {"files": None}))
    sources = [read_file(folder / name, own) for name in names]
    partitions = [_partitions(name) for name in names]
    header: dict[tuple[str, int], str] = {}
    positions = []  # For each part, where its columns are, followed by those of its subfolders.
    for source, partition in zip(sources, partitions, strict=True):
        extra = [
            name for name in partition if plain_name(name) not in map(plain_name, source.header)
        ]
        seen: collections.Counter[str] = collections.Counter()
        found: dict[tuple[str, int], int | str] = {}
        for index, name in enumerate([*source.header, *extra]):
            seen[plain := plain_name(name)] += 1
            header.setdefault((plain, seen[plain]), name)
            found[plain, seen[plain]] = index if index < len(source.header) else name
        positions.append(found)
    keys = list(header)

    def load(wanted: Sequence[int]) -> Table:
        tables = []
        for name, source, found in zip(names, sources, positions, strict=True):
            if absent := [header[keys[index]] for index in wanted if keys[index] not in found]:
                raise UserError(
                    f"{folder / name} has no column {absent[0]!r}, which other parts have. Add the "
                    "column, leave it out of the flags, or choose the parts with --files."
                )
            indices = [found[keys[index]] for index in wanted]
            try:
                tables.append(source.load([at for at in indices if isinstance(at, int)]))
            except UserError as error:
                raise UserError(f"{name}: {error}") from error

        def piece(part: int, at: int | str) -> pa.ChunkedArray:
            if isinstance(at, int):
                return tables[part].read(at)
            return pa.chunked_array(
                [pa.repeat(partitions[part][at], len(tables[part].row_numbers))]
            )

        def read_column(index: int) -> pa.ChunkedArray:
            return stacked([piece(part, at[keys[index]]) for part, at in enumerate(positions)])

        numbers = [table.row_numbers + part * PART_STRIDE for part, table in enumerate(tables)]
        skipped = sum(
            (collections.Counter(table.skipped) for table in tables), collections.Counter()
        )
        return Table(read_column, np.concatenate(numbers), dict(skipped), names)

    return Source(list(header.values()), load)


def _partitions(name: str) -> dict[str, str | None]:
    """Gives the columns that subfolders such as `month=3` stand for."""
    from pyarrow import dataset

    schema = pa.schema(dict.fromkeys(re.findall(r"([^/=]+)=[^/]*/", name), pa.string()))
    values = dataset.get_partition_keys(dataset.HivePartitioning(schema).parse(f"/{name}"))
    return {key: values.get(key) for key in schema.names}


def _find_parts(folder: Path, pattern: str | None) -> tuple[str, ...]:
    """Lists the files that are not empty or hidden, and refuses those of several kinds."""
    from pyarrow import dataset

    root = folder.resolve()
    # With a schema, Arrow opens no file. An open workbook's lock file starts with ~$.
    found = dataset.dataset(root, pa.schema([]), ignore_prefixes=[".", "_", "~$"]).files
    paths = [path for path in map(Path, found) if path.stat().st_size]
    for place in {parent for path in paths for parent in path.parents}:
        for name, sign in _TABLE_FORMATS.items():
            if any(place.glob(sign)):
                raise UserError(
                    f"{place} is a table in {name} format, whose log says which of its files are "
                    "out of date. Export it as plain Parquet, or import it as a data frame."
                )
    names = fnmatch.filter((path.relative_to(root).as_posix() for path in paths), pattern or "*")
    if not names:
        raise UserError(
            f"{folder} holds no files{f' like {pattern}' if pattern else ''}. Name a table."
        )
    kinds = collections.Counter(text_files.suffix(Path(name)) for name in names)
    if len(kinds) > 1 and not pattern:
        usual = kinds.most_common(1)[0][0]
        others = [name for name in names if text_files.suffix(Path(name)) != usual]
        raise UserError(
            f"{folder} holds files of several kinds, such as {some(sorted(others), 3)} beside "
            f"{usual or 'other'} files. Choose the parts, as with --files='*{usual}*'."
        )
    return tuple(sorted(names, key=lambda name: natural_key(name.casefold())))
