"""A report as one HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2

from bellmax._version import __version__
from bellmax.analysis import tables
from bellmax.analysis.comparison import SCORES, Comparison


def write(comparison: Comparison, title: str, drawings: Mapping[str, bytes]) -> str:
    """`drawings` are the figures as SVG, by name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bellmax.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["cell"] = _cell
    return environment.get_template("report.html").render(
        title=title,
        comparison=comparison,
        score=SCORES[comparison.options.score],
        images={name: base64.b64encode(svg).decode() for name, svg in drawings.items()},
        tables=tables,
        version=__version__,
    )


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
