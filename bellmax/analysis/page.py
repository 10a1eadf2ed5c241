"""A report as one HTML page that needs no other file and runs no script."""

from collections.abc import Mapping
from typing import Any

from bellmax import pages
from bellmax._version import __version__
from bellmax.analysis import tables
from bellmax.analysis.comparison import SCORES, Comparison


def write(comparison: Comparison, title: str, drawings: Mapping[str, bytes]) -> str:
    """`drawings` are the figures as SVG, by name."""
    return pages.render(
        *("bellmax.analysis", "report.html", drawings, {"cell": _cell}),
        title=title,
        comparison=comparison,
        score=SCORES[comparison.options.score],
        tables=tables,
        version=__version__,
    )


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
