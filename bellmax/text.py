"""Finding the encoding of a text file that nobody has named."""

import codecs
import re
from typing import IO, NamedTuple

import charset_normalizer

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WESTERN = "cp1252"
# What Windows saves in elsewhere: Central Europe, Cyrillic, Greek, Hebrew, Arabic and East Asia.
_CODE_PAGES = [
    *("cp1250", "cp1251", "cp1253", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "cp950"),
]
_SEPARATORS_TO_SPACES = bytes.maketrans(b',;"', b"   ")
_BLOCK_BYTES = 1 << 22
_SAMPLE_BYTES = 1 << 16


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
    """The encoding of a file, or None if it is not text. Holds one block in memory at a time."""
    block = _read_block(file)
    for mark, name in _MARKS.items():
        if block.startswith(mark):
            return Encoding(name)
    if b"\0" in block[:4096]:
        return _unmarked_utf16(block[:4096])

    words: dict[bytes, None] = {}  # The first distinct ones that are not UTF-8.
    has_utf8, first_bad_line, line, room = False, None, 1, _SAMPLE_BYTES
    while block:
        try:
            has_utf8 |= not block.decode().isascii()
        except UnicodeDecodeError as error:
            first_bad_line = first_bad_line or line + block.count(b"\n", 0, error.start)
            for word in _non_ascii_words(block):
                if _decodes(word, "utf-8"):
                    has_utf8 = True
                elif room > 0 and word not in words:
                    words[word] = None
                    room -= len(word)
        line += block.count(b"\n")
        block = _read_block(file)
    if not words:
        return Encoding("utf-8")

    sample = b" ".join(words)
    name = _code_page(sample)
    example = sample[:200].decode(name, errors="replace")[:40]
    return Encoding(name, example, first_bad_line if has_utf8 else None)


def _unmarked_utf16(start: bytes) -> Encoding | None:
    """In UTF-16, every ASCII character has a zero byte, always on the same side."""
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 50:
        return Encoding("utf-16-be" if even > odd else "utf-16-le")
    return None


def _code_page(sample: bytes) -> str:
    if _looks_western(sample):
        return _WESTERN
    best = charset_normalizer.from_bytes(sample, cp_isolation=_CODE_PAGES).best()
    return best.encoding if best else _WESTERN


def _looks_western(sample: bytes) -> bool:
    """Whether most bytes beyond ASCII are single accents or signs, rather than whole words.

    These give charset_normalizer too little to go on: it reads "São Paulo" as Japanese.
    """
    runs = re.findall(rb"[\x80-\xff]+", sample)
    whole_words = [run for run in runs if len(run) >= 4 and len(set(run)) >= 3]
    return _decodes(sample, _WESTERN) and 2 * sum(map(len, whole_words)) <= sum(map(len, runs))


def _read_block(file: IO[bytes]) -> bytes:
    return file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES)


def _non_ascii_words(block: bytes) -> list[bytes]:
    words = block.translate(_SEPARATORS_TO_SPACES).split()
    return list(dict.fromkeys(word for word in words if not word.isascii()))


def _decodes(data: bytes, encoding: str) -> bool:
    try:
        data.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True
