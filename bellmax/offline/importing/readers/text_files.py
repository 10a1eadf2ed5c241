"""Opening a text file, which may be compressed and in any encoding."""

import codecs
import contextlib
import logging
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from bellmax.errors import UserError, describe
from bellmax.offline.importing.text import find_encoding

_log = logging.getLogger("bellmax")

# Of fsspec's others, zip would read only the first member, and zstd not notice a missing end.
_COMPRESSIONS = ("gzip", "bz2", "xz", "lzma")


def suffix(path: Path) -> str:
    """The ending that says what a file holds: `.csv` of `logs.CSV.gz`."""
    return Path(path.stem if compression(path) else path.name).suffix.lower()


def compression(path: Path) -> str | None:
    found = infer_compression(path.name)
    return found if found in _COMPRESSIONS else None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """The file's unpacked bytes. Failing to unpack or decode them inside the block is explained."""
    try:
        # `fsspec.open` would take brackets and stars in the name for a pattern.
        name = str(path.absolute())
        with OpenFile(LocalFileSystem(), name, compression=compression(path)) as file:
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path} is not in the encoding that it seemed to have ({describe(error)}). "
            "Save it in one encoding, or name the right one with --encoding."
        ) from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None) or not compression(path):  # The disk's, not the file's.
            raise
        raise UserError(f"{path} cannot be unpacked ({describe(error)}). Copy it again.") from error


def codec(path: Path, encoding: str | None) -> str:
    """The codec of the `encoding` that the user has named, or else of the one that fits."""
    encoding = encoding or _guess(path)
    try:
        name = codecs.lookup(encoding).name
        "".encode(name)  # Some codecs, such as hex, are not for text.
    except LookupError:
        raise UserError(f"There is no encoding {encoding!r}. Try utf-8 or cp1252.") from None
    # Under this name a byte-order mark is dropped, and Arrow has Python check every byte.
    return "utf-8-sig" if name == "utf-8" else name


def _guess(path: Path) -> str:
    with opened(path) as file:
        found = find_encoding(file)
    if found is None:
        raise UserError(
            f"{path} is not a text table in any usual encoding, or it holds stray NUL bytes. Name "
            "its encoding with --encoding, or save it as CSV in UTF-8, Parquet or NPZ."
        )
    if found.example:
        _log.warning(
            f"{path} is not UTF-8, and is read as {found.name}, which gives {found.example!r}. "
            "If that is wrong, name the encoding with --encoding."
        )
    return found.name
