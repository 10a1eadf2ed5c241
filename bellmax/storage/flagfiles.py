"""Writes settings as a flagfile."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bellmax.settings.values import to_text
from bellmax.storage import files

# These would be read as padding, quotes, a comment, another flag or a continued line.
_NEEDS_QUOTES = re.compile(r"""^[ "'\u201c\u2018]|#|(^| )--|[ \\]$""")


def write(path: Path, settings: Mapping[str, Any], comments: Iterable[str]) -> None:
    """Writes a flagfile with a line for each comment, and then a line for each setting."""
    lines = [f"# {' '.join(comment.split())}" for comment in comments]
    lines += [_flag_line(name, to_text(value)) for name, value in settings.items()]
    files.replace(path, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


def _flag_line(name: str, text: str) -> str:
    """Returns a flagfile line that is read back as exactly `text`."""
    if not text.isprintable():
        return f"--{name}:={json.dumps(text)}"
    if _NEEDS_QUOTES.search(text):
        return f'--{name}="{text}"'  # Only the outermost quotes count, so none is escaped.
    return f"--{name}={text}"
