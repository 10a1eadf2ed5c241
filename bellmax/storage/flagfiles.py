"""Writes settings as the lines of a flagfile."""

import json
import re

# These would be read as padding, quotes, a comment, another flag or a continued line.
_NEEDS_QUOTES = re.compile(r"""^[ "'\u201c\u2018]|#|(^| )--|[ \\]$""")


def flag_line(name: str, text: str) -> str:
    """Returns a flagfile line that is read back as exactly `text`."""
    if not text.isprintable():
        return f"--{name}:={json.dumps(text)}"
    if _NEEDS_QUOTES.search(text):
        return f'--{name}="{text}"'  # Only the outermost quotes count, so none is escaped.
    return f"--{name}={text}"
