"""Checksums of what defines a task beyond its name, so that a changed task can be recognised."""

import dataclasses
import enum
import functools
import inspect
import os
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from bellmax.envs.backend import Recipe

# These entries can also change with the version of Python or of a library.
CODE, STEPS = "its code", "its first steps"

_DEEPEST = 8
_PLAIN = str | bytes | int | float | complex | enum.Enum | range | os.PathLike | None
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def of_recipe(recipe: Recipe) -> dict[str, int]:
    """Returns a checksum, by name, of each value that the factory and the wrappers are given.

    These are a partial's arguments, a registration's, and what a function reads from its closure
    and its module. A class counts only by its name, so that a mistake in it can be corrected.
    """
    roots = [("its factory", recipe.source), *recipe.args.items()]
    roots += [("its wrappers", wrapper.target) for wrapper in recipe.wrappers]
    found: dict[str, int] = {}
    for root in roots:
        for name, content in _leaves(*root, seen={}, depth=0):
            found[name] = zlib.crc32(content, found.get(name, 0))
    return found


def _leaves(name: str, value: Any, seen: dict[int, Any], depth: int) -> Iterator[tuple[str, bytes]]:
    """Yields the plain values inside `value`, each under the name of its variable or argument."""
    if isinstance(value, _PLAIN):
        yield name, repr(value).encode()
    elif isinstance(value, type | types.ModuleType):
        yield name, value.__name__.encode()
    elif hasattr(type(value), "__array__") and not inspect.isroutine(value):
        yield name, _array_bytes(value)
    elif id(value) not in seen and depth < _DEEPEST:
        seen[id(value)] = value  # This keeps it alive, so that its id is not used again.
        for own_name, part in _parts(name, value):
            yield from _leaves(own_name, part, seen, depth + 1)


def _array_bytes(value: Any) -> bytes:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # Such as a random key, or a tensor on a GPU.
        return b""
    if array.dtype.hasobject:
        return repr([item for item in array.flat if isinstance(item, _PLAIN)]).encode()
    return array.tobytes()


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """Lists what a value is made of. A library's object, such as a logger, has only its class."""
    if isinstance(value, Mapping):
        items = sorted(value.items(), key=lambda item: _order(item[0]))
        return [(name, part) for item in items for part in item]
    if isinstance(value, set | frozenset):
        return [(name, item) for item in sorted(value, key=_order)]
    if isinstance(value, list | tuple):
        return [(name, item) for item in value]
    if isinstance(value, EnvSpec):
        limit = ("its registered time limit", value.max_episode_steps)
        return [(name, value.entry_point), limit, *value.kwargs.items()]
    if isinstance(value, functools.partial):
        return [(name, value.func), ("its arguments", value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(name, value.__func__), (name, value.__self__)]
    if isinstance(value, types.FunctionType):
        return _function_parts(name, value)
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace")
    is_read = is_record or _is_users(kind.__module__)
    return [(name, kind), (name, getattr(value, "__dict__", None) if is_read else None)]


def _function_parts(name: str, function: types.FunctionType) -> list[tuple[str, Any]]:
    """Lists a function's closure and, if it is the user's, its code and the globals it reads."""
    code = function.__code__
    variables = {}
    for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[variable] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    if not _is_users(function.__module__):
        return [(name, function.__name__), *variables.items()]
    words = list(_words(code, function.__doc__))
    names = {word for word in words if isinstance(word, str)}
    variables |= {n: function.__globals__[n] for n in sorted(names) if n in function.__globals__}
    used = [(variable, _used_entries(value, names)) for variable, value in variables.items()]
    return [
        (CODE, words),
        ("its defaults", (function.__defaults__, function.__kwdefaults__)),
        *used,
    ]


def _words(code: types.CodeType, docstring: str | None) -> Iterator[Any]:
    """Yields the names and the constants in a function and in those that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words(constant, docstring)
        elif constant is not None and constant != docstring:
            yield constant


def _used_entries(value: Any, names: set[str]) -> Any:
    """Narrows a script's options to the entries that a function names, as in `options.size`."""
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    if callable(value) or isinstance(value, types.ModuleType):
        return value
    return {name: entries[name] for name in names if name in entries} or value


def _is_users(module: str | None) -> bool:
    """Checks whether a module is a script, a notebook or a file of the user's, not a library."""
    if module == "__main__":
        return True
    if not module or module.partition(".")[0] == "bellmax":
        return False
    path = getattr(sys.modules.get(module), "__file__", None)
    return path is not None and not path.startswith(_LIBRARIES)


def _order(key: Any) -> str:
    """Sorts keys in a way that does not depend on their addresses."""
    return repr(key) if isinstance(key, _PLAIN | tuple) else type(key).__name__
