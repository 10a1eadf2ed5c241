"""Writing a report's files."""

import dataclasses
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bellmax.errors import UserError
from bellmax.settings import override
from bellmax.storage import files
from bellmax.storage.spreadsheets import to_csv
from bellmax.studies.reports import figures, gathering, page, tables
from bellmax.studies.reports.comparison import Comparison, ReportOptions

_PAGE = "index.html"
_MARK = b"Made by Bellmax"
_OPTIONAL = ("aggregates.pdf", "aggregates.tex", "profiles.pdf", "improvement.pdf")


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `report` wrote. Printing it gives the main tables.

    Attributes:
      page: the path of the HTML page, which needs no other file. The rest lie beside it.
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
      *runs: folders of sweeps or of runs, or any that hold those.
      out: a new folder, or that of an earlier report, which is replaced.
      score: a run's `final` evaluation, its last `training` returns, or its `best` evaluation.
      baseline: the method to compare the others with; by default all pairs are compared.
      ranges: for each task, the returns that count as 0 and 1. By default they are random and
        human play on Atari, and otherwise the lowest return and the best score in the runs.
      resamples: how many times the bootstrap draws the seeds again.

    Returns:
      The page's path, the figures, every estimate, and notes on the runs that were left out.

    Raises:
      UserError: if there are no runs, if they cannot be compared, or if `out` holds other files.
    """
    given = {"score": score, "baseline": baseline, "ranges": ranges or {}, "resamples": resamples}
    options, folder = override(ReportOptions(), given), Path(out).expanduser()
    if not runs:
        raise UserError("Name the folder of a sweep, or of some runs.")
    _refuse_foreign(folder)
    comparison = Comparison(gathering.gather(Path(run).expanduser() for run in runs), options)
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the whole name.
        drawn = figures.draw(comparison)
        contents = {f"{name}.pdf": _render(figure, "pdf") for name, figure in drawn.items()}
        drawings = {name: _render(figure, "svg") for name, figure in drawn.items()}
    shown = {"aggregates": tables.aggregates(comparison)} if comparison.shared else {}
    shown["returns"] = tables.returns(comparison)
    names, *rows = estimates = tables.estimates(comparison)
    title = "Report on " + ", ".join(Path(run).resolve().name for run in runs)
    texts = {
        _PAGE: page.write(comparison, title, drawings),
        "runs.csv": "\ufeff" + to_csv(tables.with_paths(tables.runs(comparison), comparison)),
        "estimates.csv": "\ufeff" + to_csv(estimates),
        **{f"{name}.tex": tables.to_latex(table, comparison) for name, table in shown.items()},
    }
    _write(folder, {n: text.encode(errors="replace") for n, text in texts.items()} | contents)
    summary = "\n\n".join(map(tables.to_text, shown.values()))
    found = [dict(zip(names, row, strict=True)) for row in rows]
    text = "\n".join([summary, "", *comparison.notes, f"The whole report is in {folder / _PAGE}"])
    return Report(folder / _PAGE, drawn, found, comparison.notes, text)


def _refuse_foreign(folder: Path) -> None:
    is_report = (folder / _PAGE).is_file() and _MARK in (folder / _PAGE).read_bytes()
    if folder.exists() and not is_report and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already holds something else. Use another --out.")


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format=kind, metadata={"CreationDate" if kind == "pdf" else "Date": None}
    )
    return buffer.getvalue()


def _write(folder: Path, contents: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Use another --out."
        ) from error
    for name, data in contents.items():
        files.replace(folder / name, data)
    for name in set(_OPTIONAL) - contents.keys():  # An earlier report's would now mislead.
        (folder / name).unlink(missing_ok=True)
