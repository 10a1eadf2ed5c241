"""Opening a text file that may be compressed, and detecting its encoding."""

import bz2
import codecs
import contextlib
import gzip
import logging
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import charset_normalizer

from bellmax.errors import UserError, describe

_UNICODE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# The code pages in which Windows saves text.
_CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949, 950)), "gb18030"]
_BLOCK_BYTES = 1 << 22
_OPENERS: dict[str, Callable]
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".lzma": lzma.open}


class Encoding(NamedTuple):
    """A codec's name and, if it is a guess, a few decoded words for the user to check."""

    name: str
    example: str | None = None


def suffix(path: Path) -> str:
    """Returns the suffix that says what a file holds, such as `.csv` for `logs.CSV.gz`."""
    return Path(path.stem if path.suffix.lower() in _OPENERS else path.name).suffix.lower()


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Opens the file's decompressed bytes, and explains a failure to decompress or decode them."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rb") as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not in the encoding that it seemed to have ({describe(error)}). "
            "Save it in one encoding, or name the right one with --encoding."
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if opener is open or (isinstance(error, OSError) and error.errno):  # The disk has failed.
            raise
        raise UserError(f"{path} cannot be unpacked ({describe(error)}). Copy it again.") from error


def codec(path: Path, encoding: str | None) -> str:
    """Returns the codec of the `encoding` that the user named, or else detects the file's."""
    with opened(path) as file:
        found = Encoding(encoding) if encoding else find_encoding(file)
    if found is None:
        raise UserError(
            f"{path} is not a text table in any usual encoding, or it holds stray NUL bytes. Name "
            "its encoding with --encoding, or save it as CSV in UTF-8, Parquet or NPZ."
        )
    if found.example:
        logging.getLogger("bellmax").warning(
            f"{path} is not UTF-8, and is read as {found.name}, which gives {found.example!r}. "
            "If that is wrong, name the encoding with --encoding."
        )
    try:
        name = codecs.lookup(found.name).name
        "".encode(name)  # Some codecs, such as hex, are not for text.
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    # utf-8-sig drops a byte-order mark, and makes Arrow check every byte through Python.
    return "utf-8-sig" if name == "utf-8" else name


def find_encoding(file: IO[bytes]) -> Encoding | None:
    """Returns UTF-8 if the file is valid UTF-8, and otherwise charset-normalizer's guess."""
    was_ascii = True
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        if b"\0" in block or not _is_utf8(block):
            break
        was_ascii = was_ascii and block.isascii()
    else:
        return Encoding("utf-8-sig")
    is_wide = b"\0" in block
    # A few words would be lost among a table's numbers, so the library gets only the words.
    cells = dict.fromkeys(block.translate(bytes.maketrans(b',;"', b"   ")).split())
    words = [word for word in cells if not word.isascii()][:200]
    if not is_wide and (not was_ascii or any(map(_is_utf8, words))):
        return Encoding("utf-8-sig")  # The file mixes encodings, so reading it will fail.
    sample = block[: 1 << 16] if is_wide else b" ".join([*words, b"to "]) * 8
    candidates = _UNICODE if is_wide else _CODE_PAGES
    matches = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=0.9)
    names = [name for match in matches for name in match.could_be_from_charset]
    if not names:
        return None
    name = "cp1252" if "cp1252" in names else names[0]  # A few accents fit many code pages.
    return Encoding(name, None if is_wide else b" ".join(words).decode(name)[:40])


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
