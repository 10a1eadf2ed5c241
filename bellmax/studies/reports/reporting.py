"""Writes the files of a report."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from matplotlib.figure import Figure

from bellmax import __version__
from bellmax.errors import UserError
from bellmax.figures import pages, plotting
from bellmax.spaces import limits
from bellmax.storage import files
from bellmax.storage.spreadsheets import to_csv
from bellmax.studies.arguments import checked
from bellmax.studies.reports import figures, gathering, scoring, tables
from bellmax.studies.reports.comparison import Comparison

_PAGE = "index.html"
_MARK = b"Made by Bellmax"
_OPTIONAL = ("aggregates.pdf", "aggregates.tex", "profiles.pdf", "improvement.pdf")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `report`. Printing it shows the main tables.

    Attributes:
      page: the path of the HTML page, which needs no other file. The other files are beside it.
      figures: Matplotlib figures by name: `curves` and, where there is enough to compare,
        `aggregates`, `profiles` and `improvement`.
      estimates: the rows of `estimates.csv`, as dicts of `statistic`, `method`, `versus`, `env`,
        `value`, and the `low` and `high` ends of its 95% interval.
      notes: the runs that were left out, and whatever else limits the comparison.
    """

    page: Path
    figures: dict[str, Figure]
    estimates: list[dict[str, Any]]
    notes: list[str]
    _text: str

    def __repr__(self) -> str:
        return self._text


def report(
    *runs: str | os.PathLike[str],
    out: str | os.PathLike[str],
    score: str = "final",
    baseline: str | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    resamples: int = 10_000,
) -> Report:
    """Compares runs, and writes a page, PDF figures, and CSV and LaTeX tables.

    Scores are normalised for each task, and pooled into the interquartile mean, the median, the
    mean, the optimality gap, performance profiles and probabilities of improvement. Intervals are
    95%, from a bootstrap over each task's seeds (Agarwal et al., 2021,
    https://arxiv.org/abs/2108.13264).

    Args:
      *runs: the folders of sweeps or runs, or any folders that contain them.
      out: the folder of the report. An earlier report in it is replaced.
      score: whether a run is scored by its `final` evaluation, its last `training` returns, or its
        `best` evaluation.
      baseline: the method to compare the others with. By default all pairs are compared.
      ranges: the returns that count as 0 and 1 on each task, as `{"CartPole-v1": [0, 500]}`. By
        default they are random and human play on Atari, and elsewhere the runs' own range.
      resamples: the number of bootstrap resamples.

    Returns:
      The page's path, the figures, every estimate, and notes on the runs that were left out.

    Raises:
      UserError: if there are no runs, if they cannot be compared, or if `out` holds other files.
    """
    score = checked("score", score, Literal["final", "training", "best"])
    resamples = checked("resamples", resamples, int, at_least=100, at_most=limits.MOST_RESAMPLES)
    given_ranges, folder = scoring.parse_ranges(ranges or {}), Path(out).expanduser()
    if not runs:
        raise UserError("Name the folder of a sweep, or of some runs.")
    is_report = (folder / _PAGE).is_file() and _MARK in (folder / _PAGE).read_bytes()
    if folder.exists() and not is_report and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something else. Use another --out.")
    entries = gathering.gather(Path(run).expanduser() for run in runs)
    comparison = Comparison(entries, score, baseline, given_ranges, resamples)
    with plotting.portable_style():
        drawn = figures.draw(comparison)
        pdfs = {f"{name}.pdf": plotting.to_pdf(figure) for name, figure in drawn.items()}
        svgs = {name: plotting.to_svg(figure) for name, figure in drawn.items()}
    shown = {"aggregates": tables.aggregates(comparison)} if comparison.shared else {}
    shown["returns"] = tables.returns(comparison)
    header, *rows = estimates = tables.estimates(comparison)
    title = "Report on " + ", ".join(Path(run).resolve().name for run in runs)
    values = {"title": title, "comparison": comparison, "tables": tables}
    values |= {"score": scoring.SCORES[score], "version": __version__}
    texts = {
        _PAGE: pages.render(__package__, "report.html", svgs, {"cell": _cell}, **values),
        "runs.csv": "\ufeff" + to_csv(tables.runs(comparison)),
        "estimates.csv": "\ufeff" + to_csv(estimates),
        **{f"{name}.tex": tables.to_latex(table, comparison) for name, table in shown.items()},
    }
    _write(folder, {name: text.encode(errors="replace") for name, text in texts.items()} | pdfs)
    summary = "\n\n".join(map(tables.to_text, shown.values()))
    text = "\n".join([summary, "", *comparison.notes, f"The whole report is in {folder / _PAGE}"])
    records = [dict(zip(header, row, strict=True)) for row in rows]
    return Report(folder / _PAGE, drawn, records, comparison.notes, text)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Use another --out."
        ) from error
    for name, data in contents.items():
        files.replace(folder / name, data)
    for name in set(_OPTIONAL) - contents.keys():  # An earlier report may have left them.
        (folder / name).unlink(missing_ok=True)
