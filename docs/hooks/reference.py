"""Builds the API reference from each package's `__all__`, and the settings' own declarations.

mkdocs.yml loads this file twice: as a MkDocs hook, and for its Griffe extensions.
"""

import dataclasses
import html
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

from bellmax.settings import Part, Settings
from bellmax.settings.base import FieldInfo, fields

# A comment, so that GitHub shows nothing in its place.
MARKER = re.compile(r"^<!-- api: ([\w.]+) -->$", re.M)
# A section that does not start with `name: `, as one that lists several values does.
PROSE_RETURNS = re.compile(r"^((?:Returns|Yields):\n +)(?!\w+: )(\S.*(?:\n +\S.*)*)", re.M)
PAGES = Path(__file__).resolve().parent.parent / "reference"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Links the overview's names to their entries, and puts the entries at the marker."""
    if not (marker := MARKER.search(markdown)):
        return markdown
    package = marker[1]
    names = importlib.import_module(package).__all__

    def link_names(cell: re.Match[str]) -> str:
        return re.sub(r"`(\w+)`", rf"[`\1`](#{package}.\1)", cell[0])

    markdown = re.sub(r"^\| `.*? \|", link_names, markdown, flags=re.M)
    return markdown.replace(marker[0], f"::: {package}\n    options:\n      members: {names}")


class ProseReturns(griffe.Extension):
    """Keeps a `Returns:` paragraph in one piece. Griffe would take each line for a value."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = PROSE_RETURNS.sub(
                lambda found: found[1] + " ".join(found[2].split()), obj.docstring.value
            )


class PublicClasses(griffe.Extension):
    """Gives each public class the members that a user needs, and a table of its settings."""

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        classes = dict(public_classes(pkg))
        public = {documented.path for documented in classes.values()}
        for cls, documented in classes.items():
            # A base class without an entry of its own is documented through its heirs.
            for name, member in documented.inherited_members.items():
                if member.final_target.parent.path not in public:
                    documented.set_member(name, griffe.Alias(name, member.final_target))
            if issubclass(cls, Settings):
                describe_settings(documented, cls)
        for documented in classes.values():
            for name, member in list(documented.members.items()):
                if member.has_docstring or name == "__init__":
                    continue
                bases = [base for base in documented.mro() if name in base.members]
                is_field = member.is_attribute and "property" not in member.labels
                if is_field or any(base.path in public for base in bases):
                    documented.del_member(name)  # The class's docstring, or its base's, has it.
                else:
                    inherited = (base.members[name].docstring for base in bases)
                    member.docstring = next(filter(None, inherited), None)


def public_classes(root: griffe.Module) -> Iterator[tuple[type, griffe.Class]]:
    """Each class in the reference, as Python and as Griffe know it."""
    for page in sorted(PAGES.glob("*.md")):
        for package in MARKER.findall(page.read_text(encoding="utf-8")):
            module = importlib.import_module(package)
            for name in module.__all__:
                found = root.modules_collection[f"{package}.{name}"]
                if found.is_class:
                    yield getattr(module, name), found.final_target if found.is_alias else found


def describe_settings(documented: griffe.Class, cls: type) -> None:
    """Adds the choice's name and the table of fields to the docstring."""
    paragraphs = [documented.docstring.value] if documented.docstring else []
    if issubclass(cls, Part) and cls is not Part:
        if Part in cls.__bases__:
            paragraphs.append(f"Built-in choices: {', '.join(f'`{c}`' for c in cls.choices)}.")
        elif cls.choice_name in cls.choices:
            paragraphs.append(f"A flag chooses it as `{cls.choice_name}`.")
    if dataclasses.is_dataclass(cls) and fields(cls):
        rows = [
            f"| `{name}` | `{as_python(field.default)}` | {meaning(field)} |"
            for name, field in fields(cls).items()
        ]
        paragraphs.append("\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows]))
    documented.docstring = griffe.Docstring("\n\n".join(paragraphs), parent=documented)


def as_python(value: Any) -> str:
    """A default as one would type it: a part shows only what differs from its own defaults."""
    if not isinstance(value, Settings):
        return repr(value)
    changed = [
        f"{name}={as_python(getattr(value, name))}"
        for name, field in fields(type(value)).items()
        if getattr(value, name) != field.default
    ]
    return f"{type(value).__name__}({', '.join(changed)})"


def meaning(field: FieldInfo) -> str:
    """The field's help, then the values that it accepts."""
    bounds = dict(field.metadata)
    text = bounds.pop("help", "")
    limits = " and ".join(f"{name.replace('_', ' ')} {limit}" for name, limit in bounds.items())
    if limits:
        text += f" {limits.capitalize()}."
    if field.words:
        text += f" One of {', '.join(f'`{word}`' for word in field.words)}."
    return html.escape(text, quote=False).replace("|", r"\|")
