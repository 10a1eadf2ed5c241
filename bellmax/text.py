"""Finding the encoding of a text file that nobody has named."""

import re
from typing import IO, NamedTuple

import charset_normalizer

# Of those that fit, the lowest rank wins: a few accents fit many code pages equally well.
_RANKS = {"cp1252": 0, "cp1251": 1, "utf_16": 2, "utf_16_le": 2, "utf_16_be": 2, "utf_32": 2}
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # In text that was decoded with surrogate escapes.
_BEYOND_ASCII = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
_BLOCK_BYTES = 1 << 22
_SAMPLE_BYTES = 2048  # On either side of the first byte that is not UTF-8.


class Encoding(NamedTuple):
    """How to decode a file.

    Attributes:
      name: the codec.
      example: if the codec is a guess, a few words as it reads them, for the user to check.
      stray_line: if the file mixes UTF-8 with other bytes, the first line that has those.
    """

    name: str
    example: str | None = None
    stray_line: int | None = None


def find_encoding(file: IO[bytes]) -> Encoding | None:
    """The encoding of a file, or None if none fits. Holds one block in memory at a time."""
    sample, first_line, has_utf8 = _first_other_bytes(file)
    if not sample:
        return Encoding("utf-8-sig")
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=list(_RANKS), threshold=0.9, preemptive_behaviour=False
    )
    names = [name for match in matches for name in match.could_be_from_charset]
    name = min(names, key=_RANKS.__getitem__, default=None)
    if name is None or name.startswith("utf"):
        return Encoding(name) if name else None
    words = re.split(r'[\s,;"]+', sample.decode(name))
    example = " ".join(dict.fromkeys(word for word in words if not word.isascii()))[:40]
    return Encoding(name, example, first_line if has_utf8 else None)


def _first_other_bytes(file: IO[bytes]) -> tuple[bytes, int, bool]:
    """The bytes around the first that are not UTF-8, their line, and whether other text is."""
    sample, line, has_utf8 = b"", 1, False
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        text = block.decode(errors="surrogateescape")
        has_utf8 = has_utf8 or (not text.isascii() and bool(_BEYOND_ASCII.search(text)))
        if sample:
            continue
        other = None if text.isascii() and "\0" not in text else _NOT_UTF8.search(text)
        start = other.start() if other else len(text)
        line += text.count("\n", 0, start)
        if other:
            offset = len(text[:start].encode())
            sample = block[max(0, offset - _SAMPLE_BYTES) :][: 2 * _SAMPLE_BYTES]
    return sample, line, has_utf8
