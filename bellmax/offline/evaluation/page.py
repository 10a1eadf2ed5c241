"""The results of `ope` as an HTML page, for a reader who does not know the method."""

import os
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bellmax.errors import UserError
from bellmax.figures import pages
from bellmax.figures.plotting import BLUE, RED, new_figure, tidy, to_svg
from bellmax.storage import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARK = '<meta name="generator" content="bellmax ope">'
_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "bellmax"}
_COLOURS = {"better": "#009e73", "worse": RED, "cannot tell": "#777777"}
_SHOWN_ACTIONS = 12


def checked_path(out: str | os.PathLike[str]) -> Path:
    """Refuses an output path that holds anything but an earlier page."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError("--out must be an HTML file, such as verdict.html.")
    if path.exists() and _MARK.encode() not in path.read_bytes():
        raise UserError(f"{out} already holds something else. Use another --out, or remove it.")
    return path


def write(path: Path, result: Mapping[str, Any], data: str, *, advice: str = "") -> None:
    import matplotlib

    estimated = [one for one in result["candidates"] if not one["refused"]]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {"actions": _actions(result)}
        if estimated:
            figures["logs"] = _gains(estimated, "gain", "Gain for each episode, over the logs")
        if estimated and result["likeliest_value"] is not None:
            title = "Gain for each episode, over the usual action"
            figures["likeliest"] = _gains(estimated, "gain_over_likeliest", title)
        drawings = {name: to_svg(figure) for name, figure in figures.items()}
    filters = {"number": "{:,.4g}".format, "signed": "{:+,.3g}".format}
    values = {"result": result, "data": data, "advice": advice}
    text = pages.render("bellmax.offline.evaluation", "verdict.html", drawings, filters, **values)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    files.replace(path, text.encode())


def _gains(candidates: Sequence[Mapping[str, Any]], name: str, title: str) -> "Figure":
    figure = new_figure(8, 0.9 + 0.4 * len(candidates))
    tidy(axes := figure.subplots())
    for row, one in enumerate(candidates):
        low, high = one[f"{name}_interval"]
        colour = _COLOURS["better" if low > 0 else "worse" if high < 0 else "cannot tell"]
        axes.plot([low, high], [row, row], color=colour, linewidth=3)
        axes.plot(one[name], row, "o", color=colour, markersize=9)
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(candidates)), [_wrap(one["name"]) for one in candidates])
    axes.set(xlabel=title, ylim=(len(candidates) - 0.5, -0.5))
    return figure


def _actions(result: Mapping[str, Any]) -> "Figure":
    logged, own = result["logged_action_shares"], result["action_shares"]
    labels = sorted(logged | own, key=lambda label: -logged.get(label, 0) - own.get(label, 0))
    labels = labels[:_SHOWN_ACTIONS]
    figure, rows = new_figure(8, 1.2 + 0.45 * len(labels)), np.arange(len(labels))
    tidy(axes := figure.subplots())
    widths = [[100 * shares.get(label, 0) for label in labels] for shares in (logged, own)]
    axes.barh(rows - 0.2, widths[0], 0.4, color="#bbbbbb", label="The logs")
    axes.barh(rows + 0.2, widths[1], 0.4, color=BLUE, label="The best candidate")
    axes.set_yticks(rows, list(map(_wrap, labels)))
    axes.set(xlabel="Share of the logged decisions, in percent", ylim=(len(labels) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def _wrap(name: str) -> str:
    return "\n".join(textwrap.wrap(name[-60:], 30))
