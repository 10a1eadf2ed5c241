"""The figures of a search. The winner and the starting point have one colour each in all."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from bellmax.figures.plotting import BLUE, RED, new_figure, tidy, to_svg
from bellmax.settings.values import to_text
from bellmax.storage.studies import Trial
from bellmax.studies.tuning.confirmation import Outcome
from bellmax.studies.tuning.space import Choice, Range, Space

_STYLE: dict[Any, Any] = {"text.usetex": False, "font.size": 9, "svg.hashsalt": "bellmax"}
_LOOKS: dict[str, dict[str, Any]] = {
    "pruned": {"color": "#999999", "marker": "x", "zorder": 2},
    "finished": {"color": BLUE, "marker": "o", "zorder": 3},
    "start": {"color": "black", "marker": "s", "zorder": 4},
    "winner": {"color": RED, "marker": "D", "zorder": 5},
}


def draw(
    trials: Sequence[Trial], winner: Trial, space: Space, fresh: Mapping[str, Sequence[Outcome]]
) -> dict[str, bytes]:
    """The figures as SVG, by name. `fresh` holds the outcomes of `start` and `winner`."""
    groups: dict[str, list[Trial]] = {role: [] for role in _LOOKS}
    for trial in trials:
        if trial.state in ("finished", "pruned"):
            role = "winner" if trial is winner else "start" if trial.number == 0 else trial.state
            groups[role].append(trial)
    groups = {role: group for role, group in groups.items() if group}
    with matplotlib.rc_context(_STYLE):
        figures = {
            "confirmation": _confirmation(fresh),
            "history": _history(trials, groups),
            "settings": _settings(space, groups),
            "curves": _curves(groups),
        }
        return {name: to_svg(figure) for name, figure in figures.items()}


def _confirmation(fresh: Mapping[str, Sequence[Outcome]]) -> Figure:
    figure = new_figure(7, 1.7)
    axes = figure.subplots()
    for row, (role, group) in enumerate(fresh.items()):
        scores = [one.score for one in group if one.score is not None]
        axes.scatter(scores, [row] * len(scores), alpha=0.6, **_LOOKS[role])
    axes.set_yticks(range(len(fresh)), list(fresh))
    axes.set(xlabel="mean return on each fresh seed", ylim=(len(fresh) - 0.5, -0.5))
    tidy(axes)
    return figure


def _history(trials: Sequence[Trial], groups: Mapping[str, Sequence[Trial]]) -> Figure:
    figure = new_figure(7, 3.2)
    axes = figure.subplots()
    for role, group in groups.items():
        numbers = [trial.number for trial in group]
        axes.scatter(numbers, [_latest(trial) for trial in group], label=role, **_LOOKS[role])
    finished = [trial for trial in trials if trial.state == "finished"]
    best = list(itertools.accumulate(map(_latest, finished), max))
    numbers = [trial.number for trial in finished]
    axes.step([*numbers, len(trials) - 1], [*best, best[-1]], where="post", color=RED, linewidth=1)
    axes.set(xlabel="trial", ylabel="mean return")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=len(groups), frameon=False)
    tidy(axes)
    return figure


def _settings(space: Space, groups: Mapping[str, Sequence[Trial]]) -> Figure:
    columns = min(len(space), 3)
    rows = math.ceil(len(space) / columns)
    figure = new_figure(max(4.5, 3.2 * columns), 2.4 * rows)
    for index, (name, dimension) in enumerate(space.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for role, group in groups.items():
            points = [(_place(dimension, trial, name), _latest(trial)) for trial in group]
            if points := [point for point in points if point[0] is not None]:
                places, scores = zip(*points, strict=True)
                axes.scatter(places, scores, s=20, **_LOOKS[role])
        if isinstance(dimension, Choice):
            labels = [to_text(value) for value in dimension.values]
            axes.set_xticks(range(len(labels)), labels, parse_math=False)
        elif dimension.log:
            axes.set(xscale="log", xlim=(dimension.low / 1.2, dimension.high * 1.2))
            ticks = (dimension.low, math.sqrt(dimension.low * dimension.high), dimension.high)
            axes.set_xticks(ticks, [to_text(dimension.value_at(tick)) for tick in ticks])
            axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel("mean return" if index % columns == 0 else "")
        tidy(axes)
    return figure


def _curves(groups: Mapping[str, Sequence[Trial]]) -> Figure:
    figure = new_figure(7, 3.2)
    axes = figure.subplots()
    for role, group in groups.items():
        width = 1.8 if role in ("start", "winner") else 0.7
        for curve in (curve for trial in group for curve in trial.curves if curve):
            axes.plot(*zip(*curve, strict=True), linewidth=width, markersize=3, **_LOOKS[role])
    axes.set(xlabel="steps", ylabel="evaluation return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    tidy(axes)
    return figure


def _place(dimension: Range | Choice, trial: Trial, name: str) -> float | None:
    return dimension.place_of(trial.values[name]) if name in trial.values else None


def _latest(trial: Trial) -> float:
    """A trial's score or, if it was pruned, the mean of its latest evaluations."""
    if trial.score is not None:
        return trial.score
    returns = [curve[-1][1] for curve in trial.curves if curve]
    return sum(returns) / len(returns)
