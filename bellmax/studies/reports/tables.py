"""A report's tables, as text for people and as CSV for programs."""

import math
from typing import Any, TypeAlias

from pylatexenc import latexencode

from bellmax.studies.reports.comparison import SCORES, Comparison
from bellmax.studies.reports.statistics import Estimate

Rows: TypeAlias = list[list[Any]]  # The first is the header.

_OWN_ESCAPES = {
    "[": "{[}",  # After a line break, these two would be read as its arguments.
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


def ranges(comparison: Comparison) -> Rows:
    rows = [[task, f"{a:.6g}", f"{b:.6g}", why] for task, (a, b, why) in comparison.ranges.items()]
    return [["Task", "Counts as 0", "Counts as 1", "From"], *rows]


def runs(comparison: Comparison) -> Rows:
    """Every run, with or without a score."""
    kind = comparison.options.score
    rows: Rows = [["method", "env", "seed", "steps", "kind", "score", "normalized", "problem"]]
    for entry in comparison.entries:
        score, steps = comparison.scores.get(entry.path), entry.summary.get("steps")
        normalized = None if score is None else float(comparison.normalize(entry.task, score))
        rows.append([*entry[:3], steps, kind, score, normalized, entry.problem])
    return rows


def with_paths(rows: Rows, comparison: Comparison) -> Rows:
    """`runs` with each one's folder, which the page that others will see leaves out."""
    paths = ["path", *(str(entry.path) for entry in comparison.entries)]
    return [[*row, path] for row, path in zip(rows, paths, strict=True)]


def estimates(comparison: Comparison) -> Rows:
    """Every estimate. One that pools the environments has no `env`."""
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
    """A `tabular` with the rules of booktabs."""
    head, *body = (" & ".join(map(_escape, row)) for row in rows)
    lines = [
        f"% {SCORES[comparison.options.score]} Brackets hold 95% intervals. Needs booktabs.",
        *(f"% {_escape(' '.join(note.split()))}" for note in comparison.notes),
        rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        *(r"\toprule", rf"{head} \\", r"\midrule"),
        *(rf"{row} \\" for row in body),
        *(r"\bottomrule", r"\end{tabular}"),
    ]
    return "\n".join(lines) + "\n"


def to_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
