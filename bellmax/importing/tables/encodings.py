"""Opening a text file whose encoding nobody has stated."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from pathlib import Path
from typing import IO, Any

from bellmax.errors import UserError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_UTF8_ACCENT = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def open_text(path: Path, encoding: str) -> IO[str]:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    return io.TextIOWrapper(_open(path), encoding, newline="")


def from_start(path: Path) -> str | None:
    """The encoding, if the first bytes settle it."""
    with _open(path) as file:
        start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = (start[offset::2].count(0) for offset in (0, 1))
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 50:
        return "utf-16-be" if even > odd else "utf-16-le"
    if (
        even
        or odd
        or start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x80\x04", b"\x80\x05"))
    ):
        raise UserError(f"{path} is not a text table. Save it as CSV, Parquet or NPZ.")
    return None


def from_content(path: Path) -> str:
    """UTF-8 if the whole file is that, and otherwise Windows-1252."""
    accents, bad_line, lines = False, None, 1
    with _open(path) as file:
        while block := file.read(1 << 22) + file.readline(1 << 22):
            if not block.isascii():
                text = block.decode("utf-8", "surrogateescape")
                accents = accents or bool(_UTF8_ACCENT.search(text))
                if not bad_line and (bad := _NOT_UTF8.search(text)):
                    bad_line = lines + text.count("\n", 0, bad.start())
            lines += block.count(b"\n")
    if accents and bad_line:
        raise UserError(
            f"Row {bad_line} of {path} is not UTF-8, though other text in the file is. Save it "
            "in one encoding, or name that with --encoding."
        )
    return "cp1252" if bad_line else "utf-8"


def _open(path: Path) -> IO[bytes]:
    return _OPENERS.get(path.suffix.lower(), open)(path, "rb")
