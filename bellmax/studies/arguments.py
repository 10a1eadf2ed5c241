"""Reads the arguments that sweeps, searches and reports have in common."""

from collections.abc import Iterable
from typing import Any

from bellmax.settings.base import FieldInfo


def listed(items: Any) -> list[Any]:
    """Makes a list. Text is split at commas, or at semicolons if it has any."""
    if isinstance(items, str):
        separator = ";" if ";" in items else ","
        return [item.strip() for item in items.split(separator) if item.strip()]
    return list(items) if isinstance(items, Iterable) else [items]


def checked(name: str, value: Any, kind: Any, **bounds: int) -> Any:
    """Converts and checks an argument as if it were a setting of this type, with these bounds."""
    return FieldInfo(kind, None, bounds, object).convert(name, value)
