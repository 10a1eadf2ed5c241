"""Reading `--flagfile`s, however an editor saved them."""

import io
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bellmax.errors import UserError
from bellmax.offline.importing.text import Encoding, find_encoding

_log = logging.getLogger("bellmax")

_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_LINE = re.compile(r"(?:--?|[\u2013\u2014])(?P<name>[\w.-]+)(?:(?:\s*=\s*|\s+)(?P<value>.*))?")
# A value as a JSON string, whose escapes can spell anything. Other quotes have no escapes.
_ESCAPED_LINE = re.compile(r'--(?P<name>[\w.-]+):=(?P<value>"(?:[^"\\]|\\.)*")(?:\s+#.*)?')


def expand(arguments: Sequence[str], *, within: tuple[Path, ...] = ()) -> Iterator[str]:
    """The arguments, with each flagfile's lines in its place."""
    remaining = iter(arguments)
    for argument in remaining:
        name, equals, value = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = Path(value if equals else next(remaining, "")).expanduser()
        if within and (within[-1].parent / path).exists():
            path = within[-1].parent / path
        if any(path.resolve() == outer.resolve() for outer in within):
            raise UserError(f"The flagfile {path} includes itself. Remove that line.")
        yield from expand(_flags(path), within=(*within, path))


def _flags(path: Path) -> list[str]:
    text, encoding = _read(path)
    flags = []
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.strip().removesuffix("\\").strip()
        if not line or line.startswith(("#", "//")):
            continue
        flag = _flag(line)
        if flag is None:
            raise UserError(
                f"Line {number} of {path} is not one flag: {line[:60]!r}. "
                "Write one --name=value per line."
            )
        if encoding.example and not flag.isascii():
            _log.warning(
                f"{path} is not UTF-8, and is read as {encoding.name}, which gives "
                f"{flag[:60]!r} in line {number}. If that is wrong, save it as UTF-8."
            )
        flags.append(flag)
    return flags


def _flag(line: str) -> str | None:
    """A line as one argument, or None if it is not exactly one flag."""
    if escaped := _ESCAPED_LINE.fullmatch(line):
        try:
            return f"--{escaped['name']}={json.loads(escaped['value'])}"
        except ValueError:
            return None
    match = _LINE.fullmatch(line)
    if not match:
        return None
    name, value = match["name"], match["value"]
    if value and value[0] not in "{\"'" and re.search(r"(^|\s)--\w", _bare(value)):
        return None
    if value is None or (value.startswith("#") and "=" not in line.partition("#")[0]):
        return f"--{name}"
    return f"--{name}={_bare(value)}"


def _bare(value: str) -> str:
    """A value without its quotes or a trailing comment."""
    for opening, closing in _QUOTES.items():
        if quoted := re.fullmatch(rf"{opening}(.*){closing}(\s+#.*)?", value):
            return quoted[1]
    if value.startswith("{"):  # JSON, whose strings may hold a "#".
        return re.sub(r"}\s+#[^}]*$", "}", value)
    return re.sub(r"\s+#.*", "", value)


def _read(path: Path) -> tuple[str, Encoding]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the flagfile {path}: {error.strerror}. Check its path."
        ) from error
    encoding = find_encoding(io.BytesIO(data))
    if encoding is None:
        raise UserError(f"The flagfile {path} is not text in any usual encoding. Save it as UTF-8.")
    return data.decode(encoding.name, errors="replace").rstrip("\x1a"), encoding
