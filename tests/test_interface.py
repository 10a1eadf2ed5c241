"""What a release promised still holds, and the reference lists what is public."""

import importlib
import inspect
import json
import re
import subprocess
import sys

import pytest

from bellmax.agents import Agent
from bellmax.presets import PRESETS
from bellmax.settings import Part, Settings
from bellmax.settings.base import fields
from tests.helpers import ROOT

PACKAGES = ["", ".agents", ".envs", ".losses", ".networks", ".replay", ".settings", ".training"]
COMMANDS = ["train", "eval", "sweep", "report", "check", "collect", "ope", "export", "list", "tune"]
COMMANDS += ["data import", "data inspect", "select", "predict"]
# Users gain by these breaks. Each is a pattern of released names, and its name in the changelog.
REMOVED = {
    r"Recurrent(AC|PPO)\.memory_size": "memory_size",
    r"ValueLearner\.act\(member\)": "act(member=",
    r"Encoder\.__init__\(.*\)": "`Encoder`",
    r"(Imitation|BatchConstrained|InSample)\.target": "`Imitation.target`",
}


def public():
    for package in PACKAGES:
        module = importlib.import_module(f"bellmax{package}")
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def page_name(package):
    return package.lstrip(".") or "bellmax"


def members(cls):
    """A class's own members, and those that it inherits from Bellmax's classes."""
    found = {}
    for base in reversed(cls.__mro__):
        if base is cls or base.__module__.partition(".")[0] == "bellmax":
            found |= vars(base)
    return found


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
            for member, function in members(value).items():
                if member == "__init__" or not member.startswith("_"):
                    found.add(f"{name}.{member}")
                    if inspect.isfunction(function) and not issubclass(value, Settings):
                        found.update(arguments(f"{name}.{member}", function))
            if issubclass(value, Settings) and value is not Settings:
                found.update(f"{name}.{field}" for field in fields(value))
            if issubclass(value, Part) and value is not Part:
                found.update(f"{name}={choice}" for choice in value.choices)
    for command in COMMANDS:
        found.update(
            f"{command} {flag}" for flag in re.findall(r"^  (--\w+)=", help_of(command), re.M)
        )
    return found


def test_every_released_name_still_exists_or_has_an_upgrade_step(cli):
    current = interface(lambda command: cli(*command.split(), "--helpfull")[1])
    for release in (1, 2):
        released = json.loads((ROOT / f"tests/data/interface-{release}.json").read_text())
        gone = set(released) - current
        assert [name for name in gone if not re.search(f"({'|'.join(REMOVED)})$", name)] == []
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [words for words in REMOVED.values() if words not in changelog] == []


def test_the_overviews_list_only_public_names():
    listed = set()
    for package in PACKAGES:
        page = ROOT / "docs/reference" / f"{page_name(package)}.md"
        for cell in re.findall(r"^\| (`.*?) \|", page.read_text(encoding="utf-8"), re.M):
            listed |= {f"bellmax{package}.{name}" for name in re.findall(r"`(\w+)", cell)}
    assert listed and listed <= {name for name, _ in public()}


@pytest.mark.exhaustive
def test_the_reference_lists_every_public_name_and_no_other(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--quiet", f"--site-dir={tmp_path}"]
    subprocess.run(command, cwd=ROOT, check=True)
    pages = {page: page.read_text(encoding="utf-8") for page in tmp_path.rglob("*.html")}
    reference = "".join(pages[tmp_path / f"reference/{page_name(p)}.html"] for p in PACKAGES)
    listed = re.findall(r'<h2 id="(bellmax\.[\w.]+)"', reference)
    assert sorted(listed) == sorted(name for name, _ in public())

    # The site is slow to build, so the rest of it is checked here too.
    assert 'id="bellmax.training.HostLoop.drain"' in reference  # From a private base class.
    gamma = fields(Agent)["gamma"]
    assert f"<td><code>{gamma.default}</code></td>\n<td>{gamma.metadata['help']}" in reference
    elsewhere = r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="(?:https?:)?//'
    assert [page.name for page, text in pages.items() if re.search(elsewhere, text)] == []
