"""Reads flagfiles.

absl's own reader knows only the locale's encoding, and neither quotes nor trailing comments.
"""

import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bellmax.errors import UserError, some

_LINE = re.compile(
    r"""(--?|[\u2013\u2014])(?P<name>[\w.-]+)  # A word processor turns "--" into a dash.
    ( :=(?P<json>".*")
    | (\s*=\s*|\s+(?![\s\#]))
      ( ["'\u201c\u2018](?P<quoted>.*)["'\u201d\u2019]
      | (?P<plain>\{.*\}|.*?)  # A JSON object may contain a "#".
      )
    )?
    (\s+\#.*)?""",
    re.VERBOSE,
)


def expand_flagfiles(arguments: Iterable[str], including: tuple[Path, ...] = ()) -> list[str]:
    """Replaces each `--flagfile` by its flags. `including` lists the files that led to these."""
    expanded, remaining = [], iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            expanded.append(argument)
            continue
        path = Path(value if equals else next(remaining, "")).expanduser()
        if including and (beside := including[-1].parent / path).exists():
            path = beside
        if path.resolve() in map(Path.resolve, including):
            raise UserError(f"The flagfile {path} includes itself. Remove that line.")
        expanded += expand_flagfiles(_read(path), (*including, path))
    return expanded


def _read(path: Path) -> list[str]:
    # These are slow to import, and most commands have no flagfile.
    from bellmax.offline.importing.text import find_encoding
    from bellmax.storage.migrations import upgrade_flags

    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the flagfile {path}: {error.strerror}.") from error
    if (encoding := find_encoding(io.BytesIO(data))) is None:
        raise UserError(f"The flagfile {path} is not text in any usual encoding. Save it as UTF-8.")
    text = data.decode(encoding.name, errors="replace").rstrip("\x1a")  # DOS ends files with this.
    flags = list(_parse(text, path))
    if encoding.example and (doubtful := [flag for flag in flags if not flag.isascii()]):
        logging.getLogger("bellmax").warning(
            f"{path} is not UTF-8, and is read as {encoding.name}, which gives {some(doubtful)}. "
            "If that is wrong, save it as UTF-8."
        )
    return upgrade_flags(flags)


def _parse(text: str, path: Path) -> Iterator[str]:
    for number, line in enumerate(text.splitlines(), start=1):
        line = line.strip().removesuffix("\\").strip()  # It may be pasted from a shell script.
        if not line or line.startswith(("#", "//")):
            continue
        try:
            yield _unquote(line)
        except ValueError:
            raise UserError(
                f"Line {number} of {path} is not one flag: {line[:60]!r}. Write one --name=value "
                "per line."
            ) from None


def _unquote(line: str) -> str:
    """Removes the quotes and the comment from a line. Raises ValueError unless it is one flag."""
    match = _LINE.fullmatch(line)
    if not match or re.match(r"([^{].*\s)?--\w", match["plain"] or ""):
        raise ValueError(line)
    value = match["plain"] if match["quoted"] is None else match["quoted"]
    if match["json"]:
        value = json.loads(match["json"])
    return f"--{match['name']}" if value is None else f"--{match['name']}={value}"
