"""Reads the arguments that sweeps, searches and reports have in common."""

import itertools
from collections.abc import Iterable
from typing import Any

from bellmax.errors import UserError
from bellmax.settings.base import FieldInfo
from bellmax.spaces.limits import MOST_RUNS


def listed(items: Any) -> list[Any]:
    """Makes a list. Text is split at commas, or at semicolons if it has any."""
    if isinstance(items, str):
        separator = ";" if ";" in items else ","
        return [item.strip() for item in items.split(separator) if item.strip()]
    found = list(itertools.islice(items, MOST_RUNS + 1)) if isinstance(items, Iterable) else [items]
    if len(found) > MOST_RUNS:
        raise UserError(f"A list of values, as in --grid, may hold {MOST_RUNS:,}. Give fewer.")
    return found


def checked(name: str, value: Any, kind: Any, **bounds: int) -> Any:
    """Converts and checks an argument as if it were a setting of this type, with these bounds."""
    return FieldInfo(kind, None, bounds, object).convert(name, value)
