"""What a release promised still holds, and the reference lists what is public."""

import importlib
import inspect
import json
import re

from bellmax.presets import PRESETS
from bellmax.settings import Part, Settings
from bellmax.settings.base import fields
from tests.helpers import ROOT

PACKAGES = ["", ".agents", ".envs", ".losses", ".networks", ".replay", ".settings", ".training"]
COMMANDS = ["train", "eval", "sweep", "report", "check", "collect", "ope", "export", "list"]
COMMANDS += ["data import", "data inspect"]


def public():
    for package in PACKAGES:
        module = importlib.import_module(f"bellmax{package}")
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def arguments(name, function):
    """Those that can be given by position carry their place."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"{name}({f'{place}:' * positional}{parameter.name})"


def interface(help_of):
    found = {f"--preset={name}" for name in PRESETS}
    for name, value in public():
        found.add(name)
        if inspect.isfunction(value):
            found.update(arguments(name, value))
        elif inspect.isclass(value):
            for member, function in vars(value).items():
                if member == "__init__" or not member.startswith("_"):
                    found.add(f"{name}.{member}")
                    if inspect.isfunction(function) and not issubclass(value, Settings):
                        found.update(arguments(f"{name}.{member}", function))
            if issubclass(value, Settings) and value is not Settings:
                found.update(f"{name}.{field}" for field in fields(value))
            if Part in value.__bases__:
                found.update(f"{name}={choice}" for choice in value.choices)
    for command in COMMANDS:
        found.update(
            f"{command} {flag}" for flag in re.findall(r"^  (--\w+)=", help_of(command), re.M)
        )
    return found


def test_nothing_that_was_released_is_gone(cli):
    released = json.loads((ROOT / "tests/data/interface-1.json").read_text())
    assert set(released) - interface(lambda command: cli(*command.split(), "--help")[1]) == set()


def test_the_reference_lists_every_public_name_and_no_other():
    listed = set()
    for section in (ROOT / "docs/reference.md").read_text().split("\n## ")[1:]:
        package = section.split("`")[1]
        for cell in re.findall(r"^\| (`.*?) \|", section, re.M):
            listed |= {f"{package}.{name}" for name in re.findall(r"`(\w+)", cell)}
    assert listed == {name for name, _ in public()}
