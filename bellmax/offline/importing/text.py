"""Finding the encoding of a text file that nobody has named."""

from typing import IO, NamedTuple

import charset_normalizer

_UNICODE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
# The code pages in which Windows saves text.
_CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1257), 874, 932, 949, 950)), "gb18030"]
_BLOCK_BYTES = 1 << 22


class Encoding(NamedTuple):
    """A codec's name and, if it is a guess, a few words as it reads them, for the user to check."""

    name: str
    example: str | None = None


def find_encoding(file: IO[bytes]) -> Encoding | None:
    """Gives UTF-8 if the file is that, and otherwise charset-normalizer's guess, if it has one."""
    was_ascii = True
    while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
        if b"\0" in block or not _is_utf8(block):
            break
        was_ascii = was_ascii and block.isascii()
    else:
        return Encoding("utf-8-sig")
    is_wide = b"\0" in block
    # Among a table's numbers a few words would not count, so the library gets the words alone.
    cells = dict.fromkeys(block.translate(bytes.maketrans(b',;"', b"   ")).split())
    words = [word for word in cells if not word.isascii()][:200]
    if not is_wide and (not was_ascii or any(map(_is_utf8, words))):
        return Encoding("utf-8-sig")  # The file mixes encodings, so reading it will stop.
    sample = block[: 1 << 16] if is_wide else b" ".join([*words, b"to "]) * 8
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_UNICODE if is_wide else _CODE_PAGES, threshold=0.9
    )
    names = [name for match in matches for name in match.could_be_from_charset]
    if not names:
        return None
    name = "cp1252" if "cp1252" in names else names[0]  # A few accents fit many code pages.
    return Encoding(name, None if is_wide else b" ".join(words).decode(name)[:40])


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
