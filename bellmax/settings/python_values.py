"""Stores Python values in a run's JSON record, so that they are read back unchanged.

A type that JSON lacks is written as `{"$python": kind, "value": ...}`. Reading runs no code.
"""

import dataclasses
import enum
import pathlib
from typing import Any

import numpy as np

_TAG = "$python"
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A placeholder for an object that could be saved only as a description."""

    name: str


def encode(value: Any) -> Any:
    """Converts `value` to JSON types."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [encode(item) for item in value]
    if isinstance(value, dict):
        if _TAG not in value and all(isinstance(key, str) for key in value):
            return {key: encode(item) for key, item in value.items()}
        return _tagged("dict", [[encode(key), encode(item)] for key, item in value.items()])
    if kind in _COLLECTIONS.values():
        items = [encode(item) for item in value]
        return _tagged(kind.__name__, items if kind is tuple else sorted(items, key=repr))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        form = "array" if isinstance(value, np.ndarray) else "scalar"
        return _tagged(form, value.tolist()) | {"dtype": str(value.dtype)}
    if isinstance(value, pathlib.Path):
        return _tagged("path", str(value))
    if isinstance(value, Unsaved):
        return _tagged("object", value.name)
    is_record = dataclasses.is_dataclass(kind) or isinstance(value, enum.Enum | tuple | range)
    if is_record and " at 0x" not in repr(value):  # A resume can then tell if it has changed.
        return _tagged("object", repr(value))
    named = value if hasattr(value, "__qualname__") else kind
    return _tagged("object", f"{getattr(named, '__module__', '')}:{named.__qualname__}")


def decode(value: Any) -> Any:
    """Undoes `encode`. A value with nothing encoded in it is returned itself, not a copy."""
    if type(value) is list:
        items = [decode(item) for item in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if type(value) is not dict:
        return value
    if _TAG not in value:
        entries = {key: decode(item) for key, item in value.items()}
        return value if all(entries[key] is value[key] for key in value) else entries
    kind, content = value[_TAG], decode(value.get("value"))
    if kind in ("array", "scalar"):
        array = np.array(content, value.get("dtype"))
        return array if kind == "array" else array[()]
    readers = {**_COLLECTIONS, "dict": dict, "path": pathlib.Path, "object": Unsaved}
    if kind not in readers:
        raise ValueError(kind)
    return readers[kind](content)


def find_unsaved(value: Any) -> Unsaved | None:
    """Returns the first placeholder within a decoded value, if there is one."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if type(value) in (list, tuple, set, frozenset):
        return next(filter(None, map(find_unsaved, value)), None)
    return value if isinstance(value, Unsaved) else None


def _tagged(kind: str, content: Any) -> dict[str, Any]:
    return {_TAG: kind, "value": content}
