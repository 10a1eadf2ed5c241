"""Draws the learning curve of one run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bellmax.figures import plotting
from bellmax.figures.plotting import BLUE, RED, new_figure, tidy

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RETURNS = (("return", "training, with exploration"), ("eval/return", "evaluation"))
_VALUES = (("q", "logged actions"),)
_LOSSES = (("loss", "training episodes"), ("holdout/loss", "held-out episodes"))
_STYLES: tuple[dict[str, Any], ...] = (
    {"color": BLUE},
    {"color": RED, "marker": "o", "markersize": 4},
)


def title(settings: Mapping[str, Any]) -> str:
    """Names a run by its agent and its task."""
    return f"{settings['agent']} on {settings.get('data') or settings['env']}"


def to_png(records: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> bytes:
    """Draws the curve as an image. It needs no LaTeX, whatever the user's style says."""
    import matplotlib

    with matplotlib.rc_context({"text.usetex": False}):
        return plotting.to_png(draw(records, settings))


def draw(records: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> "Figure":
    """Plots returns against steps. An offline run also shows its values and losses."""
    from matplotlib.ticker import EngFormatter

    panels: dict[str, Sequence[tuple[str, str]]] = {}
    if settings.get("data"):
        panels = {"loss": _LOSSES}
        if any("q" in record for record in records):
            panels = {"mean value, scaled": _VALUES, "loss, which grows with it": _LOSSES}
    if not panels or any("eval/return" in record for record in records):
        panels["mean return"] = _RETURNS
    figure = new_figure(7, 2 + 2 * len(panels))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (quantity, lines) in zip(column, panels.items(), strict=True):
        for (name, label), style in zip(lines, _STYLES, strict=False):
            if points := [(record["steps"], record[name]) for record in records if name in record]:
                marker = "." if len(points) == 1 else ""
                axes.plot(*zip(*points, strict=True), label=label, **{"marker": marker, **style})
        if axes.lines:
            axes.legend(frameon=False)
        else:
            axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
        axes.set(ylabel=quantity)
        tidy(axes)
    column[0].set_title(title(settings), parse_math=False)
    column[-1].set(xlabel="updates" if settings.get("data") else "steps", xlim=(0, None))
    column[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure
