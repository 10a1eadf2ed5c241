"""The figures of a report. A method has the same colour in all of them."""

import itertools
import math
import textwrap
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from bellmax.figures.plotting import new_figure, tidy
from bellmax.studies.reports.comparison import Comparison
from bellmax.studies.reports.scoring import HUMAN
from bellmax.studies.reports.statistics import Estimate

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("-", "--", ":", "-.")


def draw(comparison: Comparison) -> dict[str, Figure]:
    """Returns the figures by file name. Draw and save them under `portable_style`."""
    cycle = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    styles = {
        method: {"linestyle": dashes, "color": colour}
        for method, (dashes, colour) in zip(comparison.methods, cycle, strict=False)
    }
    figures = {"curves": _curves(comparison, styles)}
    if comparison.shared:
        figures["aggregates"] = _aggregates(comparison, styles)
        figures["profiles"] = _profiles(comparison, styles)
    if comparison.improvements:
        figures["improvement"] = _improvement(comparison, styles)
    return figures


def _curves(comparison: Comparison, styles: Mapping[str, dict]) -> Figure:
    count = len(comparison.tasks)
    columns = min(count, 3 if count <= 9 else 5)
    rows = math.ceil(count / columns)
    figure = new_figure(max(5.5, 3.2 * columns), 2.6 * rows + _legend_height(styles))
    for index, task in enumerate(comparison.tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        for method, style in styles.items():
            if curve := comparison.curve(method, task):
                _band(axes, *curve, style)
        if not axes.lines:
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "No episode ended", ha="center", transform=axes.transAxes)
        axes.set(title=_wrap(task), xlabel="updates" if comparison.is_offline else "steps")
        if index % columns == 0:
            axes.set(ylabel=f"{'evaluation' if comparison.is_offline else 'training'} return")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        tidy(axes)
    _legend(figure, styles)
    return figure


def _aggregates(comparison: Comparison, styles: Mapping[str, dict]) -> Figure:
    figure = new_figure(9.6, 1.1 + 0.36 * len(styles))
    panels = figure.subplots(1, len(comparison.aggregates), sharey=True)
    for axes, (name, estimates) in zip(panels, comparison.aggregates.items(), strict=True):
        _intervals(axes, [(method, one, styles[method]) for method, one in estimates.items()])
        axes.set(title=name)
    figure.supxlabel(_score_label(comparison), fontsize=9)
    return figure


def _profiles(comparison: Comparison, styles: Mapping[str, dict]) -> Figure:
    figure = new_figure(5.5, 3.2 + _legend_height(styles))
    axes, (thresholds, fractions) = figure.subplots(), comparison.profiles()
    for method, style in styles.items():
        _band(axes, thresholds, fractions[method], style)
    axes.set(
        xlabel=_score_label(comparison),
        ylabel="fraction of runs above this score",
        ylim=(-0.02, 1.02),
    )
    tidy(axes)
    _legend(figure, styles)
    return figure


def _improvement(comparison: Comparison, styles: Mapping[str, dict]) -> Figure:
    pairs = comparison.improvements
    figure = new_figure(5.5, 1 + 0.36 * len(pairs))
    axes = figure.subplots()
    _intervals(axes, [(f"{x} over {y}", one, styles[x]) for (x, y), one in pairs.items()])
    axes.axvline(0.5, color="black", linewidth=0.6, linestyle=":")
    axes.set(xlabel="probability of improvement", xlim=(-0.02, 1.02), xticks=np.arange(5) / 4)
    return figure


def _band(axes: Axes, x: np.ndarray, estimate: Estimate, style: dict) -> None:
    axes.plot(x, estimate.value, linewidth=1.4, marker="." if len(x) == 1 else "", **style)
    axes.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.18, linewidth=0)


def _intervals(axes: Axes, rows: list[tuple[str, Estimate, dict]]) -> None:
    axes.use_sticky_edges = False
    for row, (_, (value, low, high), style) in enumerate(rows):
        axes.barh(row, high - low, 0.6, low, color=style["color"], alpha=0.7)
        axes.vlines(value, row - 0.3, row + 0.3, color="black")
    axes.set_yticks(range(len(rows)), [_wrap(label) for label, *_ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    tidy(axes)


def _legend(figure: Figure, styles: Mapping[str, dict]) -> None:
    lines = [Line2D([], [], **style) for style in styles.values()]
    labels, columns = ["x"] * len(lines), 2 if len(styles) > 3 else 3
    legend = figure.legend(lines, labels, frameon=False, loc="outside upper center", ncols=columns)
    # The labels are set afterwards, since Matplotlib drops one that starts with an underscore.
    for text, method in zip(legend.get_texts(), styles, strict=True):
        text.set_text(_wrap(method))


def _legend_height(styles: Mapping[str, dict]) -> float:
    return 0.25 * math.ceil(len(styles) / 2)


def _score_label(comparison: Comparison) -> str:
    is_human = all(comparison.ranges[task].source == HUMAN for task in comparison.shared)
    label = "human-normalised score" if is_human else "normalised score"
    return f"{label}, of each run's best evaluation" if comparison.score == "best" else label


def _wrap(name: str) -> str:
    return textwrap.fill(name, 36)
