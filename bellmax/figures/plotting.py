"""The style that all figures share. Matplotlib is imported only when one is drawn."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, RED = "#7aa6c2", "#c4452d"


def new_figure(width: float, height: float) -> "Figure":
    """Makes a figure that needs neither a display nor pyplot, and that a notebook can show."""
    from matplotlib.figure import Figure

    class Shown(Figure):
        def _repr_png_(self) -> bytes:
            return to_png(self)

    return Shown(figsize=(width, height), dpi=120, layout="constrained")


@contextlib.contextmanager
def portable_style() -> Iterator[None]:
    """Draws labels as plain text, embeds fonts as journals ask, and makes files reproducible."""
    import matplotlib

    style: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.size": 9}
    style |= {"pdf.fonttype": 42, "svg.hashsalt": "bellmax"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's tables show the name.
        yield


def tidy(axes: "Axes") -> None:
    """Removes the top and right borders, and adds a light grid."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(alpha=0.25)


def to_png(figure: "Figure") -> bytes:
    return _save(figure, format="png")


def to_svg(figure: "Figure") -> bytes:
    return _save(figure, format="svg", metadata={"Date": None})


def to_pdf(figure: "Figure") -> bytes:
    return _save(figure, format="pdf", metadata={"CreationDate": None})


def _save(figure: "Figure", **options: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, **options)
    return buffer.getvalue()
