"""Reading the table that `predict` scores, by the same rules as an import."""

import logging
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError, some
from bellmax.offline.importing import actions, readers
from bellmax.offline.importing.options import Columns, FileOptions
from bellmax.offline.importing.readers.base import is_list
from bellmax.offline.importing.tables import times
from bellmax.offline.importing.tables.roles import Header
from bellmax.policies.frames import pack_table
from bellmax.spaces.columns import FALSE_WORDS, TRUE_WORDS
from bellmax.spaces.spec import Spec


class NewRows:
    """A table of N rows for the policy that `spec` describes. `close` removes its scratch copy."""

    def __init__(self, source: Any, options: FileOptions, spec: Spec) -> None:
        self._spec, self._features = spec, {column.name: column for column in spec.columns}
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        source = Path(source).expanduser() if isinstance(source, str | os.PathLike) else source
        opened = readers.open_source(source, options, self._features, Path(self._scratch.name))
        self._header = Header(opened.header)
        named = [index for index, name in enumerate(self._header.names) if name]
        self._table = table = opened.load(named)
        kinds = {index: table.read(index).type for index in named}
        flat = [index for index in named if not pa.types.is_nested(kinds[index])]
        if not flat:
            raise UserError("The table has no column of numbers or text. Give it a header.")
        self._used = sorted(flat + [index for index in named if is_list(kinds[index])])
        numeric = {column.name for column in spec.columns if not column.labels}
        self._numeric = {index for index in flat if self._header.names[index] in numeric}
        table.drop_non_rows(flat, flat)
        table.choose_decimal_mark(options.decimal, self._numeric)

    def close(self) -> None:
        del self._table  # Windows cannot remove a file that is still mapped.
        self._scratch.cleanup()

    def observations(self) -> np.ndarray:
        """Returns the packed observations, [N, D], and logs any warnings about their cells."""
        used = [index for index in self._used if self._header.names[index] in self._features]
        columns = pa.table(list(map(self._feature, used)), [self._table.header[i] for i in used])
        with warnings.catch_warnings(record=True, action="always") as caught:
            obs = pack_table(self._spec.columns, columns)
        for warning in caught:
            logging.getLogger("bellmax").warning("%s", warning.message)
        return obs

    def _feature(self, index: int) -> pa.Array | pa.ChunkedArray:
        """Reads numbers in any spelling. Dates and words are left for the policy's `Column`."""
        if index not in self._numeric:
            return self._table.read(index)
        cells, values = self._table.cells(index), None
        if not (cells.is_text and cells.is_one_of(TRUE_WORDS + FALSE_WORDS).any()):
            values = cells.numbers_unless_text("Correct it, or empty the cell.")
        return cells.raw if values is None else pa.array(values, from_pandas=True)

    def other_columns(self) -> list[tuple[str, list[Any]]]:
        """Returns the name and the cells of each column that is not a feature, such as an id."""
        others = [index for index in self._used if self._header.names[index] not in self._features]
        return [(self._table.header[i], self._table.read(i).to_pylist()) for i in others]

    def allowed(self, given: Columns, origin: Mapping[str, Any]) -> np.ndarray:
        """Returns the allowed actions, [N, A], from the `given` mask columns or the logs' own."""
        spec, names = self._spec, given or origin.get("mask")
        if names == "all" or not (names or spec.masked):
            return np.ones((len(self._table), spec.num_actions), bool)
        advice = "Name the columns of allowed actions with --mask, or give --mask=all."
        if not names:
            raise UserError(f"The policy learned with masks. {advice}")
        if not given and (absent := [name for name in names if name not in self._header]):
            raise UserError(f"The table lacks {some(absent)}, the mask of the logs. {advice}")
        columns = [self._table.cells(i, lists=True) for i in self._header.match("mask", names)]
        return actions.read_allowed(columns, [spec.action(i) for i in range(spec.num_actions)])

    def episodes(
        self, episode: str | None, step: str | None, origin: Mapping[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the order that sorts the rows into episodes, and the episodes' lengths."""
        keys, header, cells = origin.get("keys", {}), self._header, self._table.cells
        if not (id_names := episode or keys.get("episode")):
            raise UserError("The agent is recurrent. Name the column of ids with --episode.")
        ids = [cells(index).codes()[0] for index in header.match("episode", id_names)]
        number = np.unique(np.column_stack(ids), axis=0, return_inverse=True)[1]
        step_names = [step] if step else [name for name in keys.get("step", []) if name in header]
        steps = [cells(header.find("step", name)) for name in step_names]
        for column in steps:
            column.refuse(column.missing, "leaves the row without its --step. Fill it in.")
        readings = [times.read_steps(column, None) for column in steps]
        return times.order_rows(number, steps, readings)[0], np.bincount(number)
