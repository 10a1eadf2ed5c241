"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any


def to_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Formats rows as CSV, with an apostrophe before any cell that would run as a formula."""

    def escape(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky and not re.fullmatch(r"-\d+([.,]\d+)?", cell) else cell

    buffer = io.StringIO()
    csv.writer(buffer).writerows([escape(cell) for cell in row] for row in rows)
    return buffer.getvalue()
