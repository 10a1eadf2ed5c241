"""Reading `--flagfile`s, however an editor saved them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bellmax.errors import UserError

_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_LINE = re.compile(r"(?:--?|[\u2013\u2014])(?P<name>[\w.-]+)(?:(?:\s*=\s*|\s+)(?P<value>.*))?")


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
        yield from expand(list(_flags(path)), within=(*within, path))


def _flags(path: Path) -> Iterator[str]:
    for number, raw in enumerate(_text(path).splitlines(), start=1):
        line = raw.strip().removesuffix("\\").strip()
        if not line or line.startswith(("#", "//")):
            continue
        match = _LINE.fullmatch(line)
        value = match and match["value"]
        if not match or (
            value and re.search(r"(^|\s)--\w", _bare(value)) and value[0] not in "{\"'"
        ):
            raise UserError(
                f"Line {number} of {path} is not one flag: {line[:60]!r}. "
                "Write one --name=value per line."
            )
        if value is None or ("=" not in line.partition("#")[0] and value.startswith("#")):
            yield f"--{match['name']}"
        else:
            yield f"--{match['name']}={_bare(value)}"


def _bare(value: str) -> str:
    """A value without its quotes or a trailing comment."""
    for opening, closing in _QUOTES.items():
        if quoted := re.fullmatch(rf"{opening}(.*){closing}(\s+#.*)?", value):
            return quoted[1]
    if value.startswith("{"):  # JSON, whose strings may hold a "#".
        return re.sub(r"}\s+#[^}]*$", "}", value)
    return re.sub(r"\s+#.*", "", value)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(
            f"Cannot read the flagfile {path}: {error.strerror}. Check its path."
        ) from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
