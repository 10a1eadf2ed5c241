"""Turns the constructor arguments of a user's class into settings."""

import dataclasses
import inspect
import re
from typing import Any

from bellmax.settings.base import setting

_SCALARS = {"bool": bool, "int": int, "float": float, "str": str}


def as_setting(argument: inspect.Parameter, help: str) -> tuple[Any, Any] | None:
    """Returns the type and the field for an argument, or None if no flag can give it."""
    required = argument.default is argument.empty
    kind = _from_annotation(argument.annotation) or _from_default(argument.default)
    if kind is None and required and argument.annotation is argument.empty:
        kind = int | float
    has_plain_default = argument.default is None or _from_default(argument.default)
    if kind is None or not (required or has_plain_default):
        return None
    default = tuple(argument.default) if isinstance(argument.default, list) else argument.default
    if kind is int and isinstance(default, float):
        kind = float
    if default is None:
        kind = kind | None
    return kind, setting(dataclasses.MISSING if required else default, help)


def _from_annotation(annotation: Any) -> Any:
    """Reads the type from the annotation's text, since its names may not be resolvable."""
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    words = set(re.findall(r"(\w+)(?![\w.])", text))
    optional, listed = {"None", "NoneType", "Optional"}, {"tuple", "Tuple", "list", "Sequence"}
    rest = words - optional - listed - {"Union"}
    if len(rest) != 1 or not rest <= _SCALARS.keys() or text.count("[") > 1 + ("Optional" in words):
        return None
    kind: Any = _SCALARS[rest.pop()]
    kind = tuple[kind, ...] if words & listed else kind
    return kind | None if words & optional else kind


def _from_default(default: Any) -> Any:
    """Infers the type from a default value."""
    if isinstance(default, tuple | list):
        kinds = {_from_default(item) for item in default}
        if kinds <= {int | float, float}:
            return tuple[int | float, ...]
        return tuple[str, ...] if kinds == {str} else None
    if type(default) is int:  # `scale=2` should take 1.5 too.
        return int | float
    return type(default) if type(default) in _SCALARS.values() else None
