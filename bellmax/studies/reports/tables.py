"""Builds the tables of a report, and formats them as text or LaTeX."""

import math
from typing import Any, TypeAlias

from pylatexenc import latexencode

from bellmax.studies.reports.comparison import Comparison
from bellmax.studies.reports.scoring import SCORES
from bellmax.studies.reports.statistics import Estimate

Rows: TypeAlias = list[list[Any]]  # The first row is the header.

_OWN_ESCAPES = {
    "[": "{[}",  # LaTeX would read these two as arguments of the line break before them.
    "*": "{*}",
    "<": r"\textless",
    ">": r"\textgreater",
    "|": r"\textbar",
    "\n": " ",
}
# Cyrillic stays as it is, since its macros need a package that XeLaTeX and LuaLaTeX do without.
_OWN_RULE = {code: chr(code) for code in range(0x400, 0x500)} | str.maketrans(_OWN_ESCAPES)
_escape = latexencode.UnicodeToLatexEncoder(
    conversion_rules=[
        latexencode.UnicodeToLatexConversionRule(latexencode.RULE_DICT, _OWN_RULE),
        "defaults",
    ],
    replacement_latex_protection="braces-after-macro",
    unknown_char_warning=False,
).unicode_to_latex


def aggregates(comparison: Comparison) -> Rows:
    found = comparison.aggregates
    rows = [[m, *(_interval(column[m]) for column in found.values())] for m in comparison.methods]
    return [["Method", *found], *rows]


def returns(comparison: Comparison) -> Rows:
    def cell(key: tuple[str, str]) -> str:
        if key not in comparison.means:
            return "no score"
        return f"{_interval(comparison.means[key])}, n={len(comparison.returns[key])}"

    rows = [[task, *(cell((m, task)) for m in comparison.methods)] for task in comparison.tasks]
    return [["Task", *comparison.methods], *rows]


def runs(comparison: Comparison) -> Rows:
    """Lists every run, with or without a score."""
    rows: Rows = [
        ["method", "env", "seed", "steps", "kind", "score", "normalized", "problem", "path"]
    ]
    for run in comparison.runs:
        normalized = None if run.score is None else float(comparison.normalize(run.task, run.score))
        result = [run.summary.get("steps"), comparison.score, run.score, normalized, run.problem]
        rows.append([run.method, run.task, run.seed, *result, str(run.path)])
    return rows


def estimates(comparison: Comparison) -> Rows:
    """Lists every estimate. Those that pool the environments have no `env`."""
    rows: Rows = [["statistic", "method", "versus", "env", "value", "low", "high"]]
    for name, column in comparison.aggregates.items():
        rows += [[name, method, "", "", *map(float, one)] for method, one in column.items()]
    for pair, one in comparison.improvements.items():
        rows.append(["Probability of improvement", *pair, "", *map(float, one)])
    for (method, task), one in comparison.means.items():
        rows.append(["Mean return", method, "", task, *map(float, one)])
    return rows


def _interval(estimate: Estimate) -> str:
    size = max(abs(float(number)) for number in estimate)
    digits = max(0, 2 - math.floor(math.log10(size))) if size > 1 else 2
    return "{} [{}, {}]".format(*(f"{number:z.{digits}f}" for number in estimate))


def to_latex(rows: Rows, comparison: Comparison) -> str:
    """Formats a table as a `tabular`, with the horizontal rules of booktabs."""
    head, *body = (" & ".join(map(_escape, row)) for row in rows)
    lines = [
        f"% {SCORES[comparison.score]} Brackets hold 95% intervals. Needs booktabs.",
        *(f"% {_escape(' '.join(note.split()))}" for note in comparison.notes),
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"\toprule",
        rf"{head} \\",
        r"\midrule",
        *(rf"{row} \\" for row in body),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def to_text(rows: Rows) -> str:
    """Formats a table as aligned columns of plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
