"""The learning curve of one run."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(records: Sequence[Mapping[str, Any]], title: str) -> "Figure":
    """Training and evaluation returns against steps. Needs no display and no pyplot."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    class Curve(Figure):
        def _repr_png_(self) -> bytes:
            """Shows the figure in a notebook that has not loaded pyplot."""
            return to_png(self)

    figure = Curve(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, label, style in (
        ("return", "training, with exploration", {"color": "#7aa6c2"}),
        ("eval/return", "evaluation", {"color": "#c4452d", "marker": "o"}),
    ):
        if points := [(record["steps"], record[name]) for record in records if name in record]:
            style = {"marker": "." if len(points) == 1 else ""} | style
            axes.plot(*zip(*points, strict=True), label=label, **style)  # type: ignore[arg-type]
    if axes.lines:
        axes.legend(frameon=False)
    else:
        axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="steps", ylabel="mean return", xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure


def to_png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
