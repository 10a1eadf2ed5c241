"""What every reader of tables gives, and the memory that importing it takes."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bellmax.errors import UserError
from bellmax.hardware import memory
from bellmax.importing.tables.options import Roles

_ROW_BYTES = 250  # The importer's own arrays, and one column as text.


@dataclasses.dataclass
class Table:
    """The rows below a header.

    Attributes:
      header: the columns' names.
      roles: what the columns are for.
      read: the cells of the column at a position.
      row_numbers: each row's number, as a spreadsheet shows it.
      skipped: lines that were no rows, counted by reason.
    """

    header: list[str]
    roles: Roles
    read: Callable[[int], pa.ChunkedArray]
    row_numbers: np.ndarray
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)


def require_room(rows: float, roles: Roles) -> None:
    need = rows * (_ROW_BYTES + 4 * (len(roles.obs) + len(roles.next_obs)))
    if need > (available := memory.available_bytes()):
        raise UserError(
            f"Importing about {rows:,.0f} rows of {len(roles.obs)} features needs "
            f"{need / 1e9:,.1f} GB of memory and {available / 1e9:,.1f} GB is available. Use fewer "
            "rows or --obs columns, or a larger machine."
        )
