"""absl's flag parser, with flagfiles that may have quotes, comments and any usual encoding."""

import io
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from bellmax.errors import UserError, some

_LINE = re.compile(
    r"""(?P<flag>--?[\w.-]+)
    ( :=(?P<json>".*")
    | =["'\u201c\u2018](?P<quoted>.*)["'\u201d\u2019]
    | =(?P<plain>\{.*\}|.*?)  # A JSON object may contain a "#".
    )?
    (\s+\#.*)?""",
    re.VERBOSE,
)


class Parser(flags.FlagValues):
    """Parses flags. Every value stays text, since the settings classes convert and check it."""

    def add(self, name: str, *, is_boolean: bool) -> None:
        """Defines a flag. A boolean one may be written as `--name` or `--noname`."""
        self[name] = flags.Flag(flags.ArgumentParser(), None, name, None, "", boolean=is_boolean)

    def _get_flag_file_lines(self, filename: str, parsed_file_stack: object = None) -> list[str]:
        """Reads one flagfile for absl, whose own reader knows only the locale's encoding."""
        text, guess = _decode(filename)
        arguments = []
        for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
            if line and not line.startswith(("#", "//")):
                try:
                    arguments.append(_unquote(line))
                except ValueError:
                    raise UserError(
                        f"Line {number} of {filename} is not one flag: {line[:60]!r}. Write one "
                        "--name=value per line."
                    ) from None
        if guess and (doubtful := [argument for argument in arguments if not argument.isascii()]):
            logging.getLogger("bellmax").warning(
                f"{filename} is not UTF-8, and is read as {guess}, which gives {some(doubtful)}. "
                "If that is wrong, save it as UTF-8."
            )
        return self.read_flags_from_files(arguments)


def expand_flagfiles(arguments: Sequence[str]) -> list[str]:
    """Replaces each `--flagfile` by the flags in its file."""
    try:
        return Parser().read_flags_from_files(arguments)
    except RecursionError:
        raise UserError("A flagfile includes itself. Remove that line.") from None
    except flags.Error as error:
        raise UserError(f"{error}. Write --flagfile=FILE.") from error


def _unquote(line: str) -> str:
    """Removes the quotes and the comment from a line. Raises ValueError unless it is one flag."""
    match = _LINE.fullmatch(line)
    if not match or re.search(r"^[^{].*\s--\w", match["plain"] or ""):
        raise ValueError(line)
    if match["json"]:
        return f"{match['flag']}={json.loads(match['json'])}"
    value = match["plain"] if match["quoted"] is None else match["quoted"]
    return match["flag"] if value is None else f"{match['flag']}={value}"


def _decode(path: str) -> tuple[str, str | None]:
    """Returns a file's text, and the name of its encoding if that had to be guessed."""
    from bellmax.offline.importing.text import find_encoding  # Its package is slow to import.

    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the flagfile {path}: {error.strerror}.") from error
    if (encoding := find_encoding(io.BytesIO(data))) is None:
        raise UserError(f"The flagfile {path} is not text in any usual encoding. Save it as UTF-8.")
    return data.decode(encoding.name, errors="replace"), encoding.example and encoding.name
