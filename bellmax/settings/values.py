"""Parses a setting's value from text, JSON or Python, and writes it back."""

import contextlib
import decimal
import itertools
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from bellmax.errors import UserError
from bellmax.settings import python_values
from bellmax.settings.references import Call, Ref
from bellmax.spaces.limits import MOST_NESTING, MOST_SEEDS


class Share(str):
    """A percentage of the run's length, such as "20%"."""

    def of(self, steps: int) -> int:
        """Returns this percentage of `steps`, rounded to a whole number of at least 1."""
        return max(1, round(steps * float(self[:-1]) / 100))


Span: TypeAlias = int | str
"""The type of a setting that is a number of steps, or a percentage of the run such as `"20%"`.

`Agent.build` and `Config.in_steps` convert percentages to steps, so a learner sees only integers.
"""


def _split_calls(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    calls: list[str] = []
    for piece in text.strip("[] ").split(","):
        if calls and calls[-1].count("(") > calls[-1].count(")"):
            calls[-1] += f",{piece}"
        elif _lowercase(piece) not in ("", "none"):
            calls.append(piece)
    return calls


def members(kind: Any) -> tuple[Any, ...]:
    """Returns the members of a union type, or else the type itself."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def parse(value: Any, kind: Any) -> Any:
    """Converts `value` to the type `kind`. A ValueError says what was expected instead."""
    options = members(kind)
    if type(None) in options and (value is None or _lowercase(value) in ("none", "null")):
        return None
    if int in options and str in options:
        options = (int, Share)
    options = tuple(option for option in options if option is not type(None))
    for option in options:
        with contextlib.suppress(ValueError, TypeError, ArithmeticError, RecursionError):
            return _parse_as(value, option)
    raise ValueError(" or ".join(_expected(option) for option in options))


def _lowercase(value: Any) -> str | None:
    """Strips and lowercases text for comparison. Returns None for anything else."""
    return value.strip().lower() if isinstance(value, str) else None


def _parse_as(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is bool:
        spellings = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        if (word := _lowercase(str(value))) in spellings:
            return spellings[word]
    elif kind in (int, float):
        if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
            number = decimal.Decimal(str(value).strip())
            if math.isfinite(number) and (kind is float or number == int(number)):
                return kind(number)
    elif kind is Share:
        if re.fullmatch(r"\d+(\.\d+)?%", value) and float(value[:-1]) > 0:
            return Share(value)
    elif origin is Literal:
        if _lowercase(value) in arguments:
            return _lowercase(value)
    elif origin is tuple:
        if isinstance(value, str) and arguments[0] is Call:
            value = _split_calls(value)
        elif isinstance(value, str):
            value = value.strip("[]() ").replace(",", " ").split()
        items = value if isinstance(value, Iterable) else [value]
        return tuple(parse(item, arguments[0]) for item in items)
    elif kind is dict:  # This holds only JSON, while `dict[str, Any]` keeps Python values.
        value = read_json(value if isinstance(value, str) else json.dumps(value, default=_plain))
        if isinstance(value, dict):
            return value
    elif origin is dict:
        value = read_json(value) if isinstance(value, str) else value
        if isinstance(value, Mapping):
            return python_values.decode(dict(value))
    elif kind in (Ref, Call):
        if isinstance(value, str):
            return kind(value.strip())
        return value if isinstance(value, Ref) else kind.to(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif kind is Any or isinstance(value, origin):
        return value
    raise ValueError(value)


def read_json(text: str) -> Any:
    """Parses JSON from a flag. Raises ValueError if it is malformed or nested too deeply."""
    brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]|\\.)*"', "", text))
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MOST_NESTING:
        raise ValueError(text)
    return json.loads(text)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(value)


def _expected(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is Literal:
        return " or ".join(arguments)
    if origin is tuple:
        return f"a list with commas, each item {_expected(arguments[0])}"
    return {
        bool: "true or false",
        int: "a whole number",
        float: "a number",
        str: "text",
        Share: "a percentage of the run such as 20%",
        dict: f'a JSON object such as {{"key": 1}}, at most {MOST_NESTING} levels deep',
    }.get(origin, f"a {origin.__name__}")


def parse_seeds(seeds: Any) -> list[int]:
    """Returns sorted, distinct seeds from numbers, or from text such as "0-3,7"."""
    is_list = isinstance(seeds, Iterable) and not isinstance(seeds, str)
    found: set[int] = set()
    for item in map(str, seeds) if is_list else str(seeds).split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (1, 0)
        if not 0 <= last - first < MOST_SEEDS - len(found):
            raise UserError(
                f"--seeds must list up to {MOST_SEEDS} whole numbers or rising ranges, "
                f"such as 0-15 or 0,3,7-9, not {item.strip()!r}."
            )
        found.update(range(first, last + 1))
    if not found:
        raise UserError("--seeds is empty. Give whole numbers or rising ranges, such as 0-15.")
    return sorted(found)


def to_json(value: Any) -> Any:
    """Converts a parsed value to JSON types."""
    if isinstance(value, Ref):
        return value.name
    if isinstance(value, dict):
        return python_values.encode(value)
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def to_text(value: Any) -> str:
    """Writes a JSON value as it is typed in a flag."""
    if isinstance(value, list):
        return ",".join(to_text(item) for item in value)
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
