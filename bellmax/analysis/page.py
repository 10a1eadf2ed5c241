"""A report as one HTML page that needs no other file and runs no script."""

import base64
from collections.abc import Mapping
from html import escape
from typing import Any

from bellmax._version import __version__
from bellmax.analysis import tables
from bellmax.analysis.comparison import SCORES, Comparison

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
         max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
  h2 { margin-top: 2.5rem }
  img { max-width: 100% }
  aside { background: #fdf4e3; border-left: 4px solid #e69f00; padding: .1rem 1rem }
  div { overflow-x: auto }
  table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 1rem 0 }
  th, td { padding: .3rem .8rem; border-bottom: 1px solid #ddd; text-align: left }
  summary { cursor: pointer }
</style>"""
_SECTIONS = {
    "aggregates": (
        "Over all tasks",
        "The interquartile mean leaves out the best and the worst quarter of the runs. The median "
        "is over the tasks. The optimality gap is the mean shortfall from 1, so lower is better.",
    ),
    "curves": ("Learning curves", "The mean over seeds. The table has the runs' mean score."),
    "improvement": (
        "Probability of improvement",
        "The chance that a run of the first method beats one of the second, on a random task. An "
        "interval that holds 0.5 shows no difference.",
    ),
    "profiles": (
        "Performance profiles",
        "A line above another means more runs beyond that score. Mind the bands.",
    ),
}


def write(comparison: Comparison, title: str, drawings: Mapping[str, bytes]) -> str:
    """`drawings` are the figures as SVG, by name."""
    parts = [
        _HEAD,
        _tag("title", title),
        _tag("h1", title),
        _tag(
            "p",
            f"{len(comparison.methods)} method(s) on {len(comparison.tasks)} task(s), from "
            f"{len(comparison.scores)} of {len(comparison.entries)} runs. "
            f"{SCORES[comparison.options.score]} Bars, bands and brackets are 95% intervals from a "
            "bootstrap over each task's seeds (Agarwal et al., 2021).",
        ),
    ]
    if comparison.notes:
        items = "".join(_tag("li", note) for note in comparison.notes)
        parts.append(f"<aside><ul>{items}</ul></aside>")
    beneath = {"aggregates": tables.aggregates, "curves": tables.returns}
    for name, (heading, text) in _SECTIONS.items():
        if name in drawings:
            source = f"data:image/svg+xml;base64,{base64.b64encode(drawings[name]).decode()}"
            parts += [_tag("h2", heading), _tag("p", text), f'<img alt="{heading}" src="{source}">']
            parts += [_table(beneath[name](comparison))] if name in beneath else []
    parts += [
        _tag("h2", "Normalisation"),
        _table(tables.ranges(comparison)),
        f"<details><summary>Every run</summary>{_table(tables.runs(comparison))}</details>",
        _tag("p", f"Made by Bellmax {__version__}."),
    ]
    return "\n".join([*parts, "</html>\n"])


def _tag(name: str, content: Any) -> str:
    text = f"{content:.6g}" if isinstance(content, float) else "" if content is None else content
    return f"<{name}>{escape(str(text))}</{name}>"


def _table(rows: tables.Rows) -> str:
    lines = (
        f"<tr>{''.join(_tag('td' if number else 'th', cell) for cell in row)}</tr>"
        for number, row in enumerate(rows)
    )
    return f"<div><table>{''.join(lines)}</table></div>"
