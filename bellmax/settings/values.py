"""Reading a setting's value from text, JSON or Python, and writing it back."""

import ast
import contextlib
import dataclasses
import decimal
import functools
import importlib
import itertools
import json
import math
import numbers
import os
import re
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from bellmax.errors import UserError, describe, describe_in_place, suggest
from bellmax.settings import dependencies, python_values

_MOST_NESTING = 64
_MOST_SEEDS = 512  # Each holds a lock, and systems commonly allow 1,024 open files.


class Share(str):
    """A share of the run, written as a percentage: "20%"."""

    def of(self, steps: int) -> int:
        """This share of `steps`, rounded to a whole number of at least 1."""
        return max(1, round(steps * float(self[:-1]) / 100))


Span: TypeAlias = int | str
"""The type of a setting that is a number of steps, or a share of the run such as `"20%"`.

`Agent.build` and `Config.in_steps` convert shares to steps, so a learner sees only integers.
"""


@dataclasses.dataclass(frozen=True)
class Ref:
    """A reference to a Python object by the name `module:name`, imported only when needed.

    It is the type of a setting that holds a user's function or class. A run saves only the name,
    and two references are equal if their names are.

    Attributes:
      name: `module:name`. For an environment, it may also be a Gymnasium id.
      target: the object itself, if the reference was made from one, and otherwise None.
    """

    name: str
    target: Any = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def to(cls, target: Any) -> "Ref":
        """Makes a reference to an object that is already at hand.

        Args:
          target: a function or a class. Any other object is named after its class.

        Returns:
          A reference that keeps the object, so that `get` works even if it cannot be imported.
        """
        named = target if hasattr(target, "__qualname__") else type(target)
        return cls(f"{named.__module__}:{named.__qualname__}", target)

    def get(self) -> Any:
        """The object that is referred to, imported if need be.

        Its module must be installed, or lie in the working folder.

        Returns:
          `target` if there is one, and otherwise the object that `name` leads to.

        Raises:
          UserError: if the name is malformed, is that of a lambda or a local function, or cannot be
            imported.
        """
        if self.target is not None:
            return self.target
        module, _, path = self.name.partition(":")
        if not path:
            raise UserError(f"{self.name!r} is not of the form module:name.")
        if "<" in path:
            raise UserError(
                f"{self.name} has no importable name. Pass the object again from Python, or "
                "define it at the top level of a module."
            )
        found = import_module(module)
        for name in path.split("."):
            if not hasattr(found, name) and module == "__main__":
                raise UserError(
                    f"{path} was defined in a script or a notebook, which this process cannot "
                    "import. Use the run from there or, for new runs, move it into a module."
                )
            if not hasattr(found, name):
                hint = suggest(name, (n for n in dir(found) if not n.startswith("_")))
                raise UserError(f"Module {module} has no {path}. {hint}".strip())
            found = getattr(found, name)
        return found


class Call(Ref):
    """A `Ref` to a function or a class, whose name may end in arguments: `module:name(size=3)`."""

    @classmethod
    def to(cls, target: Any) -> Ref:
        """As `Ref.to`, but a `functools.partial` is named after its function and keywords."""
        if not isinstance(target, functools.partial) or target.args:
            return super().to(target)
        written = [f"{key}={_literal(value)}" for key, value in target.keywords.items()]
        return cls(f"{Ref.to(target.func).name}({', '.join(written)})", target)

    def get(self) -> Any:
        """A function that passes on its own arguments, followed by those in the name."""
        if self.target is not None or "<" in self.name:
            return super().get()
        name, bracket, rest = self.name.partition("(")
        function = Ref(name.strip()).get()
        try:
            call: Any = ast.parse(f"f{bracket}{rest}" if bracket else "f()", mode="eval").body
            values = [ast.literal_eval(node) for node in call.args]
            named = {node.arg: ast.literal_eval(node.value) for node in call.keywords}
        except (SyntaxError, ValueError, AttributeError, RecursionError, MemoryError):
            raise UserError(
                f"The arguments in {self.name} must be plain values, as in name(size=3, mode='a')."
            ) from None
        return lambda *first: function(*first, *values, **named)


def _literal(value: Any) -> str:
    """Text that `ast.literal_eval` reads as `value`, or else a placeholder."""
    with contextlib.suppress(SyntaxError, ValueError):
        ast.literal_eval(repr(value))
        return repr(value)
    return f"<{type(value).__name__}>"


def _split_calls(text: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    calls: list[str] = []
    for piece in text.strip("[] ").split(","):
        if calls and calls[-1].count("(") > calls[-1].count(")"):
            calls[-1] += f",{piece}"
        elif _word(piece) not in ("", "none"):
            calls.append(piece)
    return calls


def import_module(name: str) -> Any:
    """Imports an installed module, or one in the working folder."""
    if name.endswith(".py") or "/" in name or os.sep in name:
        dotted = ".".join(Path(name).with_suffix("").parts[-2:])
        raise UserError(
            f"{name} is a file's name. Give its module's, such as {dotted.strip('./')}, from the "
            "working folder."
        )
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    if name not in sys.modules:
        importlib.invalidate_caches()  # A notebook may have written the file a moment ago.
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        dependencies.raise_if_broken(error)
        is_missing = isinstance(error, ModuleNotFoundError)
        if is_missing and f"{name}.".startswith(f"{getattr(error, 'name', None)}."):
            cure = "It must be installed, or lie in the working folder."
            raise UserError(f"Cannot import {name} ({describe(error)}). {cure}") from error
        raise UserError(
            f"Cannot import {name}: {describe_in_place(error, module=name)}. Correct that, or "
            "install what it needs."
        ) from error


def members(kind: Any) -> tuple[Any, ...]:
    """The alternatives of a union, or the type alone."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def parse(value: Any, kind: Any) -> Any:
    """`value` as the type `kind`. Raises ValueError with what was expected."""
    options = members(kind)
    if type(None) in options and (value is None or _word(value) in ("none", "null")):
        return None
    if int in options and str in options:
        options = (int, Share)
    options = tuple(option for option in options if option is not type(None))
    for option in options:
        with contextlib.suppress(ValueError, TypeError, ArithmeticError, RecursionError):
            return _parse_as(value, option)
    raise ValueError(" or ".join(_expected(option) for option in options))


def _word(value: Any) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _parse_as(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is bool:
        spellings = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
        if (word := _word(str(value))) in spellings:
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
        if _word(value) in arguments:
            return _word(value)
    elif origin is tuple:
        if isinstance(value, str) and arguments[0] is Call:
            value = _split_calls(value)
        elif isinstance(value, str):
            value = value.strip("[]() ").replace(",", " ").split()
        items = value if isinstance(value, Iterable) else [value]
        return tuple(parse(item, arguments[0]) for item in items)
    elif kind is dict:  # Plain JSON. A `dict[str, Any]` keeps Python's own values.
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
    """JSON from a flag. Raises ValueError if it is malformed, or nested beyond reason."""
    brackets = re.findall(r"[][{}]", re.sub(r'"(?:[^"\\]|\\.)*"', "", text))
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if max(depths, default=0) > _MOST_NESTING:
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
        Share: "a share of the run such as 20%",
        dict: f'a JSON object such as {{"key": 1}}, at most {_MOST_NESTING} levels deep',
    }.get(origin, f"a {origin.__name__}")


def parse_seeds(seeds: Any) -> list[int]:
    """Distinct seeds in rising order, from numbers or from text such as "0-3,7"."""
    text = (
        ",".join(map(str, seeds))
        if isinstance(seeds, Iterable) and not isinstance(seeds, str)
        else str(seeds)
    )
    found: set[int] = set()
    for item in text.split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", item)
        first, last = (int(span[1]), int(span[2] or span[1])) if span else (1, 0)
        if not 0 <= last - first < _MOST_SEEDS - len(found):
            raise UserError(
                f"--seeds must list up to {_MOST_SEEDS} whole numbers or rising ranges, "
                f"such as 0-15 or 0,3,7-9, not {item.strip()!r}."
            )
        found.update(range(first, last + 1))
    return sorted(found)


def to_json(value: Any) -> Any:
    """A parsed value in the types of JSON."""
    if isinstance(value, Ref):
        return value.name
    if isinstance(value, dict):
        return python_values.encode(value)
    return [to_json(item) for item in value] if isinstance(value, tuple) else value


def to_text(value: Any) -> str:
    """A JSON value as it is typed in a flag."""
    if isinstance(value, list):
        return ",".join(to_text(item) for item in value)
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
