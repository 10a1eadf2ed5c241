"""One absl flag for each setting.

Which flags exist depends on the parts chosen, so a command defines those that it knows, parses,
and defines more until no new ones appear. Values stay text here: the settings classes convert
and check them, the same for flags as for Python.
"""

import dataclasses
import difflib
import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from absl import flags

from bellmax.errors import UserError
from bellmax.launch import flagfile
from bellmax.settings import synonyms
from bellmax.settings.base import FieldInfo
from bellmax.settings.tree import Entry, unknown_setting
from bellmax.settings.values import to_text

_HELP = {"--help", "-h", "--helpfull"}


def option(name: str, default: Any, help: str) -> Entry:
    """A flag of a command that is no setting of a run."""
    kind = bool if isinstance(default, bool) else str
    return Entry(name, FieldInfo(kind, default, {"help": help}, object), default)


def as_settings(arguments: Iterable[str]) -> dict[str, str]:
    """Flags for runs that are not known yet, by name. Each is checked when a run is configured."""
    settings = {}
    for argument in arguments:
        name, equals, text = argument.lstrip("-").partition("=")
        if not argument.startswith("-"):
            raise UserError(f"Unexpected argument {argument!r}. Write flags as --name=value.")
        if not equals:
            name, text = name.removeprefix("no"), "false" if name.startswith("no") else "true"
        settings[name] = text
    return settings


class CommandLine:
    """The arguments of one command.

    Attributes:
      given: the flags that were found, by name, with their text.
      wants_help: whether `--help` or `--helpfull` is among them.
      wants_full_help: whether the second is.
    """

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = list(flagfile.expand(arguments))
        self.wants_help = bool(_HELP & set(self._arguments))
        self.wants_full_help = "--helpfull" in self._arguments
        self.given: dict[str, Any] = {}
        self._entries: dict[str, Entry] = {}
        self._rest: list[str] = []

    def define(self, entries: Iterable[Entry]) -> None:
        """Adds flags, and parses the arguments again."""
        self._entries |= {entry.name: entry for entry in entries}
        values = flags.FlagValues()
        for entry in self._entries.values():
            parser: flags.ArgumentParser[str] = flags.ArgumentParser()
            serializer: flags.ArgumentSerializer[str] = flags.ArgumentSerializer()
            boolean = entry.field.kind is bool
            flag = flags.Flag(parser, serializer, entry.name, None, _help(entry), boolean=boolean)
            flags.DEFINE_flag(flag, values, module_name=__name__)
        try:
            self._rest = values(["bellmax", *self._arguments], known_only=True)[1:]
        except (flags.Error, ValueError) as error:
            raise UserError(f"{str(error).rstrip('.')}. Write flags as --name=value.") from error
        self.given = {name: values[name].value for name in self._entries if values[name].present}

    def define_tree(self, entries_for: Callable[[Mapping[str, Any]], Iterable[Entry]]) -> None:
        """Defines the flags of a tree of settings, following each selector that is given."""
        fixed, chosen = dict(self._entries), None
        while chosen != (chosen := self._selectors()):
            self._entries = dict(fixed)
            self.define(entries_for(chosen))

    def _selectors(self) -> dict[str, Any]:
        return {name: text for name, text in self.given.items() if self._entries[name].field.family}

    @property
    def positional(self) -> list[str]:
        return [argument for argument in self._rest if not argument.startswith("-")]

    def refuse_the_rest(
        self, *, positional: int = 0, reasons: Mapping[str, str] | None = None
    ) -> None:
        """Raises for any unknown flag, and for more than `positional` other arguments."""
        for argument in self._rest:
            if argument.startswith("-") and argument not in _HELP:
                name = argument.lstrip("-").partition("=")[0]
                raise unknown_setting(name, self._entries, reasons or {})
        if extra := self.positional[positional:]:
            raise UserError(f"Unexpected argument {extra[0]!r}. Write flags as --name=value.")

    def refuse_misspelt(self, names: Iterable[str]) -> None:
        """Raises for an unknown flag that is close to one of `names`."""
        for argument in self._rest:
            name = argument.lstrip("-").partition("=")[0]
            near = difflib.get_close_matches(name.lower(), list(names), cutoff=0.42)
            if meant := synonyms.ours(name):
                near = [own for own in meant if own in names]
            if near and argument.startswith("-") and "." not in name and name != "help":
                raise UserError(f"There is no setting --{name}. Did you mean --{near[0]}?")

    def take(self, name: str) -> Any:
        """Removes a command's own option from `given`, and gives its value."""
        entry = self._entries[name]
        return (
            entry.field.convert(name, self.given.pop(name)) if name in self.given else entry.value
        )

    def undefined(self) -> dict[str, str]:
        """The flags that are not defined, as `as_settings` gives them."""
        return as_settings(a for a in self._rest if a.startswith("-") and a not in _HELP)

    def take_the_rest(self) -> dict[str, str]:
        """Removes the flags that are not defined, and gives them."""
        rest, self._rest = self.undefined(), self.positional
        return rest

    def read(self, usage: str, *, subject: str | None, several: bool = False) -> bool:
        """Checks a command whose flags are all defined, or prints its help and gives False.

        `subject` asks for the one other argument, or `several`; None makes that optional.
        """
        self.refuse_the_rest(positional=len(self._rest) if several else 1)
        if self.wants_help:
            self.print_help(usage)
        elif subject and not self.positional:
            raise UserError(f"Name {subject}. {textwrap.dedent(usage).strip().splitlines()[0]}")
        return not self.wants_help

    def take_out(self) -> str:
        if (out := self.take("out")) is None:
            raise UserError("Name a new folder for the result, with --out=FOLDER.")
        return out

    def hide(self, names: Iterable[str]) -> None:
        """Leaves flags out of the help."""
        for name in names:
            self._entries.pop(name, None)

    def keep_only(self, names: Iterable[str]) -> int:
        """Leaves all other flags out of the help, and gives their number."""
        kept = {name: self._entries[name] for name in names if name in self._entries}
        others, self._entries = len(self._entries) - len(kept), kept
        return others

    def print_help(self, usage: str, shown: Mapping[str, Any] | None = None) -> None:
        """Lists the flags with their values: the `shown` ones, or else their defaults."""
        print(textwrap.dedent(usage).strip(), end="\n\n")
        width = min(shutil.get_terminal_size().columns, 100)
        for name, entry in self._entries.items():
            value = (shown or {}).get(name, entry.value)
            print(f"  --{name}={'' if value is dataclasses.MISSING else to_text(value)}")
            print(
                textwrap.fill(
                    _help(entry), width, initial_indent=" " * 6, subsequent_indent=" " * 6
                )
            )


def _help(entry: Entry) -> str:
    text = entry.field.metadata.get("help", f"A setting of {entry.field.owner.__name__}.")
    if family := entry.field.family:
        optional = ["none"] if entry.field.optional else []
        return f"{text} One of {', '.join([*family.choices, *optional])} or module:Name."
    return f"{text} One of {', '.join(entry.field.words)}." if entry.field.words else text
