"""The flags of one command.

Which flags exist depends on the parts that are chosen. So a command defines the flags that it
knows, parses the arguments, and defines more until no new ones appear.
"""

import dataclasses
import json
import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from absl import flags

from bellmax.errors import UserError
from bellmax.launch.flagfiles import expand_flagfiles
from bellmax.settings.tree import Entry, unknown_setting
from bellmax.settings.values import to_text

T = TypeVar("T")


class HelpShown(Exception):
    """The command has printed its help, and has nothing more to do."""


def as_settings(arguments: Iterable[str]) -> dict[str, str]:
    """Reads flags without definitions. Each is checked later, when a run is configured."""
    settings = {}
    for argument in arguments:
        name, equals, text = argument.lstrip("-").partition("=")
        if not argument.startswith("-"):
            raise UserError(f"Unexpected argument {argument!r}. Write flags as --name=value.")
        if equals:
            settings[name] = text
        else:
            settings[name.removeprefix("no")] = "false" if name.startswith("no") else "true"
    return settings


def take_group(settings: dict[str, str], group: str, example: str) -> dict[str, str]:
    """Removes the flags `--GROUP.NAME` from `settings`, and returns them by NAME."""
    for name in settings.keys() & {group, f"{group}s"}:
        raise UserError(f"There is no flag --{name}. Write --{group}.{example}.")
    names = [name for name in settings if name.startswith(f"{group}.")]
    return {name.removeprefix(f"{group}."): settings.pop(name) for name in names}


class CommandLine:
    """Parses the arguments of one command.

    Args:
      arguments: what follows the command's name.
      usage: the text at the top of the help.
      options: the command's own flags, which `read` returns. Flags that `define` adds later are
        settings of a run.

    Attributes:
      entries: the flags that are defined, by name.
      given: the text of each defined flag that was found. `read` removes the options from it.
      positional: the arguments that are not flags.
      unknown: the flags that were found but are not defined.
    """

    def __init__(
        self, arguments: Sequence[str], usage: str | None, *options: Iterable[Entry]
    ) -> None:
        expanded = expand_flagfiles(arguments)
        self._arguments = [a for a in expanded if a not in ("--help", "-h", "--helpfull")]
        self.wants_help = self._arguments != expanded
        self.wants_full_help = "--helpfull" in expanded
        self.is_seed_typed = any(a.split("=")[0] == "--seed" for a in arguments)  # Not in a file.
        self.usage = (usage or "See --help.").strip()  # `python -OO` drops docstrings.
        self.entries: dict[str, Entry] = {}
        self.given: dict[str, Any] = {}
        self.define(entry for group in options for entry in group)
        self._options = dict(self.entries)

    def define(self, entries: Iterable[Entry]) -> None:
        """Adds flags, and parses the arguments again."""
        self.entries |= {entry.name: entry for entry in entries}
        parser = flags.FlagValues()
        for name, entry in self.entries.items():  # Values stay text, which the settings convert.
            is_bool = entry.field.kind is bool
            parser[name] = flags.Flag(flags.ArgumentParser(), None, name, None, "", boolean=is_bool)
        try:
            rest = parser(["bellmax", *self._arguments], known_only=True)[1:]
        except (flags.Error, ValueError) as error:
            raise UserError(f"{str(error).rstrip('.')}. Write flags as --name=value.") from error
        self.given = {name: parser[name].value for name in self.entries if parser[name].present}
        self.positional = [argument for argument in rest if not argument.startswith("-")]
        self.unknown = [argument for argument in rest if argument.startswith("-")]

    def define_tree(self, entries_for: Callable[[Mapping[str, Any]], Iterable[Entry]]) -> None:
        """Defines a tree of settings. `entries_for` lists them for the parts chosen so far."""
        fixed, previous = dict(self.entries), None
        while True:
            chosen = {n: text for n, text in self.given.items() if self.entries[n].field.family}
            if chosen == previous:
                return
            self.entries, previous = dict(fixed), chosen
            self.define(entries_for(chosen))

    @property
    def first(self) -> str | None:
        """The first argument that is not a flag, if there is one."""
        return next(iter(self.positional), None)

    def take_unknown(self) -> dict[str, str]:
        """Removes the flags that are not defined, and returns them as settings for runs."""
        settings, self.unknown = as_settings(self.unknown), []
        for name in settings:
            if "-" in name and (own := name.replace("-", "_")) in self.entries:
                raise UserError(f"There is no flag --{name}. Write --{own}.")
        return settings

    def refuse_the_rest(self, positional: int | None, reasons: Mapping[str, str]) -> None:
        """Raises UserError for an unknown flag, or for more than `positional` other arguments."""
        for argument in self.unknown:
            raise unknown_setting(argument.lstrip("-").partition("=")[0], self.entries, reasons)
        if positional is not None and (extra := self.positional[positional:]):
            raise UserError(f"Unexpected argument {extra[0]!r}. Write flags as --name=value.")

    def read(self, subject: str | None = None, *, positional: int | None = 1) -> dict[str, Any]:
        """Checks the arguments once all flags are defined, and returns the options that were given.

        Args:
          subject: what the first positional argument names. Without it, that one is optional.
          positional: the most positional arguments that the command takes, or None for any number.

        Raises:
          HelpShown: if the user asked for help.
        """
        self.refuse_the_rest(positional, {})
        if self.wants_help:
            self.show_help(self.entries, {})
        if subject and not self.positional:
            raise UserError(f"Name {subject}. {self.usage.splitlines()[0]}")
        return self.take_options()

    def take_options(self) -> dict[str, Any]:
        """Removes the command's own options from `given`, and returns their converted values."""
        options = {}
        for name, entry in self._options.items():
            if name in self.given:
                options[name] = entry.field.convert(name, self.given.pop(name))
            elif entry.value is dataclasses.MISSING:
                raise UserError(f"Add --{name}=FOLDER. {_help(entry)}")
        self.wants_json = options.pop("json", False)
        return options

    def print_result(self, result: T, print_text: Callable[[T], None]) -> None:
        """Prints the result as JSON if `--json` was given, and otherwise with `print_text`."""
        if self.wants_json:
            print(json.dumps(result))
        else:
            print_text(result)

    def show_help(self, names: Iterable[str], values: Mapping[str, Any], end: str = "") -> NoReturn:
        """Prints the usage and these flags, each with its entry in `values` or else its default."""
        print(self.usage, end="\n\n")
        width = min(shutil.get_terminal_size().columns, 100)
        for name in names:
            value = values.get(name, self.entries[name].value)
            print(f"  --{name}={'' if value is dataclasses.MISSING else to_text(value)}")
            print(textwrap.indent(textwrap.fill(_help(self.entries[name]), width - 6), " " * 6))
        print(end, end="")
        raise HelpShown


def _help(entry: Entry) -> str:
    field = entry.field
    text = field.metadata.get("help", f"A setting of {field.owner.__name__}.")
    if field.family:
        choices = [*field.family.choices, "none"] if field.optional else field.family.choices
        return f"{text} One of {', '.join(choices)} or module:Name."
    return f"{text} One of {', '.join(field.words)}." if field.words else text
