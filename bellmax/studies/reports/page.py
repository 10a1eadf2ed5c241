"""A report as one HTML page that needs no other file and runs no script."""

from collections.abc import Mapping
from typing import Any

from bellmax import __version__
from bellmax.figures import pages
from bellmax.studies.reports import tables
from bellmax.studies.reports.comparison import SCORES, Comparison


def write(comparison: Comparison, title: str, drawings: Mapping[str, bytes]) -> str:
    """`drawings` are the figures as SVG, by name."""
    return pages.render(
        *("bellmax.studies.reports", "report.html", drawings, {"cell": _cell}),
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
