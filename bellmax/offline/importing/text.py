"""Finding the encoding of a text file that nobody has named."""

import re
from typing import IO, NamedTuple

import charset_normalizer

_UNICODE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")
# Western, Cyrillic, Central European, Turkish, Greek, Hebrew, Arabic, Chinese (simplified),
# Japanese, Korean, Chinese (traditional) and Thai. Of those that fit equally well, the first wins.
_CODE_PAGES = (
    *("cp1252", "cp1251", "cp1250", "cp1254", "cp1253", "cp1255", "cp1256"),
    *("gb18030", "cp932", "cp949", "cp950", "cp874"),
)
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # In text that was decoded with surrogate escapes.
_BEYOND_ASCII = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
_BETWEEN_WORDS = r'[\s,;"]+'
_BLOCK_BYTES = 1 << 22
_SAMPLE_BYTES = 1 << 16  # On either side of the first byte that is not UTF-8.
_SAMPLE_WORDS = 200
_SHOWN_CHARACTERS = 40
_SHOWN_OTHERS = 3
# One short word is too little to judge, so the words are repeated, with plain letters between.
_PLAIN_TEXT, _REPEATS = b" to ", 8


class Encoding(NamedTuple):
    """How to decode a file.

    Attributes:
      name: the codec.
      example: if the codec is a guess, a few words as it reads them, for the user to check.
      stray_line: if the file mixes UTF-8 with other bytes, the first line that has those.
      others: for the next likeliest code pages, the same words as each reads them.
    """

    name: str
    example: str | None = None
    stray_line: int | None = None
    others: tuple[tuple[str, str], ...] = ()


def find_encoding(file: IO[bytes]) -> Encoding | None:
    """The encoding of a file, or None if none fits. Holds one block in memory at a time."""
    sample, first_line, has_utf8 = _first_other_bytes(file)
    if not sample:
        return Encoding("utf-8-sig")
    is_wide = b"\0" in sample
    words = _foreign_words(sample)
    matches = charset_normalizer.from_bytes(
        sample if is_wide else (words + _PLAIN_TEXT) * _REPEATS,
        cp_isolation=list(_UNICODE if is_wide else _CODE_PAGES),
        threshold=0.9,
        preemptive_behaviour=False,
    )
    fits = {name: match for match in matches for name in match.could_be_from_charset}
    if not fits:
        return None
    if is_wide:
        return Encoding(next(iter(fits)))

    def doubt(name: str) -> tuple[bool, float, float, int]:
        """A few accents fit many code pages, so Western wins wherever it fits at all."""
        return name != "cp1252", fits[name].chaos, -fits[name].coherence, _CODE_PAGES.index(name)

    ranked = sorted(fits, key=doubt)
    best = ranked[0]
    readings: dict[str, str] = {}
    for name in ranked:
        readings.setdefault(words.decode(name)[:_SHOWN_CHARACTERS], name)
    (_, example), *others = ((name, text) for text, name in readings.items())
    return Encoding(best, example, first_line if has_utf8 else None, tuple(others[:_SHOWN_OTHERS]))


def _foreign_words(sample: bytes) -> bytes:
    """The distinct words that are not ASCII. Among a table's numbers they would not count."""
    words = dict.fromkeys(
        word for word in re.split(_BETWEEN_WORDS.encode(), sample) if not word.isascii()
    )
    return b" ".join(list(words)[:_SAMPLE_WORDS])


def _has_utf8_word(text: str) -> bool:
    """A whole word, since a few of the bytes of Chinese or Thai text are UTF-8 by chance."""
    if text.isascii() or not _BEYOND_ASCII.search(text):
        return False
    words = set(re.split(_BETWEEN_WORDS, text, flags=re.ASCII))
    return any(not word.isascii() and not _NOT_UTF8.search(word) for word in words)


def _first_other_bytes(file: IO[bytes]) -> tuple[bytes, int, bool]:
    """The bytes around the first that are not UTF-8, their line, and whether other text is."""
    sample, line, has_utf8 = b"", 1, False
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        text = block.decode(errors="surrogateescape")
        has_utf8 = has_utf8 or _has_utf8_word(text)
        if sample:
            continue
        other = None if text.isascii() and "\0" not in text else _NOT_UTF8.search(text)
        start = other.start() if other else len(text)
        line += text.count("\n", 0, start)
        if other:
            offset = len(text[:start].encode())
            sample = block[max(0, offset - _SAMPLE_BYTES) :][: 2 * _SAMPLE_BYTES]
            if b"\0" not in sample and len(sample) == 2 * _SAMPLE_BYTES:
                sample = sample.rsplit(b"\n", 1)[0]  # The cut may lie inside a character.
    return sample, line, has_utf8
