"""Helpers for the rows of a user's batch. Exported policies include a copy of this file."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.fields import MALFORMED

ONE_OBSERVATION = (
    "`predict` takes a batch of observations, and this looks like a single one. Put it in a list, "
    "as in predict([obs]), or use `act`."
)


def is_sequence(value: Any) -> bool:
    """Checks whether a value holds other values in order, as a list or an array does."""
    if isinstance(value, str | bytes | Mapping | set) or getattr(value, "ndim", 1) == 0:
        return False
    return hasattr(value, "__len__")


def as_array(values: Any) -> np.ndarray:
    """Works as `np.asarray` does, but also stacks an array whose elements are arrays."""
    array = np.asarray(values)
    return np.array(array.tolist()) if array.dtype == object else array


def read_rows(
    read: Callable[[Any], Any],
    rows: Iterable[Any],
    problem: str = "is not a valid observation",
    first: int = 0,
) -> list[Any]:
    """Calls `read` on each row. If that fails, a UserError names the row, counted from `first`."""
    results = []
    for number, row in enumerate(rows, first):
        try:
            results.append(read(row))
        except MALFORMED as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise UserError(f"Row {number} {problem} ({reason}).") from None
    return results
