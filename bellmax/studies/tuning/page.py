"""The HTML page of a search, with its figures."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from bellmax.figures import pages
from bellmax.figures.plotting import BLUE, RED, new_figure, portable_style, tidy, to_svg
from bellmax.runs import curve
from bellmax.settings import flatten
from bellmax.settings.values import to_text
from bellmax.storage import files
from bellmax.storage.studies import Trial
from bellmax.studies.tuning.confirmation import Verdict
from bellmax.studies.tuning.outcomes import Outcome
from bellmax.studies.tuning.problem import Problem
from bellmax.studies.tuning.space import Choice, Space

_STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"color": "#999999", "marker": "x", "zorder": 2},
    "finished": {"color": BLUE, "marker": "o", "zorder": 3},
    "start": {"color": "black", "marker": "s", "zorder": 4},
    "winner": {"color": RED, "marker": "D", "zorder": 5},
}


def write(
    path: Path,
    problem: Problem,
    trials: Sequence[Trial],
    winner: Trial,
    fresh: Mapping[str, Sequence[Outcome]],
    verdict: Verdict,
) -> None:
    """Writes the page. `fresh` holds the outcomes of `start` and `winner` on the fresh seeds."""
    roles = {0: "start", winner.number: "winner"}
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.state in ("finished", "pruned"):
            groups.setdefault(roles.get(trial.number, trial.state), []).append(trial)
    with portable_style():
        drawings = {
            "confirmation": to_svg(_confirmation(fresh)),
            "history": to_svg(_history(trials, groups)),
            "hyperparameters": to_svg(_hyperparameters(problem.space, groups)),
            "curves": to_svg(_curves(groups)),
        }
    values: dict[str, Any] = {"title": curve.title(flatten(problem.start)), "problem": problem}
    values |= {"trials": trials, "winner": winner, "fresh": fresh, "verdict": verdict}
    text = pages.render(__package__, "search.html", drawings, {"text": to_text}, **values)
    files.replace(path, text.encode(errors="backslashreplace"))


def _confirmation(fresh: Mapping[str, Sequence[Outcome]]) -> Figure:
    figure = new_figure(7, 1.7)
    axes = figure.subplots()
    for row, (role, group) in enumerate(fresh.items()):
        scores = [run.score for run in group if run.score is not None]
        axes.scatter(scores, [row] * len(scores), alpha=0.6, **_STYLES[role])
    axes.set_yticks(range(len(fresh)), list(fresh))
    axes.set(xlabel="mean return on each fresh seed", ylim=(len(fresh) - 0.5, -0.5))
    tidy(axes)
    return figure


def _history(trials: Sequence[Trial], groups: Mapping[str, Sequence[Trial]]) -> Figure:
    figure = new_figure(7, 3.2)
    axes = figure.subplots()
    for role, group in groups.items():
        numbers = [trial.number for trial in group]
        axes.scatter(numbers, [_latest(trial) for trial in group], label=role, **_STYLES[role])
    finished = [trial for trial in trials if trial.state == "finished"]
    best = list(itertools.accumulate(map(_latest, finished), max))
    numbers = [trial.number for trial in finished]
    axes.step([*numbers, len(trials) - 1], [*best, best[-1]], where="post", color=RED, linewidth=1)
    axes.set(xlabel="trial", ylabel="mean return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False)
    tidy(axes)
    return figure


def _hyperparameters(space: Space, groups: Mapping[str, Sequence[Trial]]) -> Figure:
    columns = min(len(space), 3)
    rows = math.ceil(len(space) / columns)
    figure = new_figure(max(4.5, 3.2 * columns), 2.4 * rows)
    for index, (name, dimension) in enumerate(space.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for role, group in groups.items():
            shown = [trial for trial in group if name in trial.values]
            # A value outside the space is encoded as None, which becomes NaN and is not drawn.
            x = np.array([dimension.encode(trial.values[name]) for trial in shown], float)
            axes.plot(x, [_latest(trial) for trial in shown], linestyle="", **_STYLES[role])
        if isinstance(dimension, Choice):
            labels = [to_text(value) for value in dimension.values]
            axes.set_xticks(range(len(labels)), labels)
        elif dimension.log:
            axes.set(xscale="log", xlim=(dimension.low / 1.2, dimension.high * 1.2))
            ticks = (dimension.low, math.sqrt(dimension.low * dimension.high), dimension.high)
            axes.set_xticks(ticks, [to_text(dimension.decode(tick)) for tick in ticks])
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(name)
        axes.set_ylabel("mean return" if index % columns == 0 else "")
        tidy(axes)
    return figure


def _curves(groups: Mapping[str, Sequence[Trial]]) -> Figure:
    figure = new_figure(7, 3.2)
    axes = figure.subplots()
    for role, group in groups.items():
        width = 1.8 if role in ("start", "winner") else 0.7
        for points in (points for trial in group for points in trial.curves if points):
            axes.plot(*zip(*points, strict=True), linewidth=width, markersize=3, **_STYLES[role])
    axes.set(xlabel="steps", ylabel="evaluation return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)
    return figure


def _latest(trial: Trial) -> float:
    """Returns a trial's score or, if it was pruned, the mean of its latest evaluations."""
    if trial.score is not None:
        return trial.score
    return statistics.fmean(points[-1][1] for points in trial.curves if points)
