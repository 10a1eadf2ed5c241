"""Declares a command's own flags, mostly from the signature of the function that it calls."""

import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from bellmax.settings.base import FieldInfo
from bellmax.settings.tree import Entry
from bellmax.settings.values import members

_SIMPLE_TYPES = {bool, int, float, str, type(None)}


def option(name: str, default: Any, help: str, kind: Any = str) -> Entry:
    """Declares a flag that is not a setting of a run."""
    return Entry(name, FieldInfo(kind, default, {"help": help}, object), default)


JSON = option("json", False, "Print the result as JSON.", bool)


def parameters(function: Callable[..., Any], *names: str) -> Iterator[Entry]:
    """Declares a flag for each named parameter, with its default and the help from its docstring.

    Without `names`, it takes every keyword-only parameter that is not a mapping of settings.
    """
    signature, hints = inspect.signature(function).parameters, typing.get_type_hints(function)
    entries = re.findall(r"^  (\w+): (.*(?:\n {4}.*)*)", inspect.getdoc(function) or "", re.M)
    helps = {name: " ".join(text.replace("`", "").split()) for name, text in entries}
    keywords = [
        name
        for name, parameter in signature.items()
        if parameter.kind is parameter.KEYWORD_ONLY
        and not any(typing.get_origin(kind) is Mapping for kind in members(hints[name]))
    ]
    for name in names or keywords:
        default, text = signature[name].default, helps.get(name, "")
        if default is inspect.Parameter.empty:
            default = dataclasses.MISSING
        kind = hints[name] if set(members(hints[name])) <= _SIMPLE_TYPES else str
        yield option(name, "" if default == () else default, text[:1].upper() + text[1:], kind)
