"""Reading a table as the importer does, for rows that are to be scored and not imported."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError
from bellmax.offline.importing.readers.base import FileOptions, Request, Table, is_list
from bellmax.offline.importing.readers.sources import open_source
from bellmax.offline.importing.tables import actions
from bellmax.offline.importing.tables.cells import Cells
from bellmax.offline.importing.tables.options import Header
from bellmax.offline.importing.tables.sheet import Sheet
from bellmax.settings import override
from bellmax.spaces.columns import FALSE_WORDS, TRUE_WORDS, plain_name


def read_table(
    source: Any,
    *,
    expected: Sequence[str] = (),
    numbers: Sequence[str] = (),
    decimal: str | None = None,
    **files: Any,
) -> pa.Table:
    """All the named columns of a table, without its title, blank rows and repeated headers.

    Args:
      source: any file, folder or data frame that `import_data` takes as a table.
      expected: names that the header has. They tell it from a title, and choose among sheets.
      numbers: the columns to read as numbers, in any spelling. Those that are absent are ignored.
      decimal: "point" or "comma"; by default the one that the columns of `numbers` show.
      **files: the fields of `FileOptions`, such as `encoding`, `separator` and `sheet`.

    Returns:
      The columns under their own headers. Those of `numbers` are float64, with null where missing.
      Any of them that hold dates or words are left for the policy's `Column` to read.
      The others are text in a CSV file, and keep their type elsewhere.

    Raises:
      UserError: if the source cannot be read, or a cell is no number or an ambiguous one.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
    numeric = set(map(plain_name, numbers))
    names = frozenset(map(plain_name, expected)) | numeric
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        header, load, _ = open_source(
            source, Request(override(FileOptions(), files), names, Path(scratch))
        )
        plain = {place: plain_name(name) for place, name in enumerate(header) if name.strip()}
        table = load(list(plain))
        found = Sheet(header, table)
        kinds = {place: table.read(place).type for place in plain}
        flat = [place for place, kind in kinds.items() if not pa.types.is_nested(kind)]
        lists = [place for place, kind in kinds.items() if is_list(kind)]
        if not flat:
            raise UserError("The table has no column of numbers or text. Give it a header.")
        found.drop_non_rows(flat, flat)
        found.settle_decimal(decimal, [place for place in flat if plain[place] in numeric])
        columns = {}
        for place in sorted(flat + lists):
            if plain[place] in numeric and (values := _numbers(found.cells(place))) is not None:
                columns[place] = pa.array(values, from_pandas=True)
            else:  # A copy, since the scratch folder is about to go.
                columns[place] = pa.concat_arrays(found.raw(place).chunks)
    return pa.table(list(columns.values()), [found.header[place] for place in columns])


def _numbers(cells: Cells) -> np.ndarray | None:
    if cells.is_text and cells.is_one_of(TRUE_WORDS + FALSE_WORDS).any():
        return None
    return cells.numbers_unless_text("Correct it, or empty the cell.")


def read_masks(table: pa.Table, columns: str | Sequence[str], labels: Sequence[Any]) -> np.ndarray:
    """The actions that each row of a table allows.

    Args:
      table: as `read_table` gives it.
      columns: as `--mask` takes them, or as a data set's `origin["mask"]` lists them.
      labels: each action's label, in the order of the result's columns.

    Returns:
      bool, [rows, actions]. A row that lists no action, or only unknown ones, is all false.

    Raises:
      UserError: if a column is absent, or a flag is neither true nor false.
    """
    found = Sheet(table.column_names, Table(table.column, np.arange(1, len(table) + 1)))
    indices = Header(found.header).match("mask", columns)
    cells = [found.cells(place, lists=True) for place in indices]
    return actions.read_allowed(cells, labels)
