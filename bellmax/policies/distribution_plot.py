"""Draws the return distributions that a video shows beside the environment."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bellmax.figures.plotting import BLUE, RED

LEVELS = (np.arange(128, dtype=np.float32) + 0.5) / 128
_LABELS, _PLOT, _MARGIN, _HEAD, _LOWEST_ROW = 104, 232, 24, 24, 20  # In pixels.
_MOST_ROWS = 18


class DistributionPlot:
    """Draws a row for each action, on an axis that is fixed for the episode. The chosen one is red.

    Args:
      names: the names of the actions.
      episode: the quantiles at `LEVELS` for each step, [L, A].
      height: the minimum height of the image, in pixels.
    """

    width = _LABELS + _PLOT + _MARGIN

    def __init__(self, names: Sequence[str], episode: Sequence[np.ndarray], height: int) -> None:
        from matplotlib.ticker import MaxNLocator

        self._names, self._rows = names, min(len(names), _MOST_ROWS)
        self._low = min(float(np.quantile(z, 0.02)) for z in episode)
        self._span = max(max(float(np.quantile(z, 0.98)) for z in episode) - self._low, 1e-6)
        self.height = max(height, 2 * _HEAD + self._rows * _LOWEST_ROW)
        self._font = ImageFont.load_default(12)
        self._blank = Image.new("RGB", (self.width, self.height), "white")
        pen = ImageDraw.Draw(self._blank)
        pen.text((_LABELS + _PLOT / 2, _HEAD / 2), "Return", "black", self._font, "mm")
        for value in MaxNLocator(4).tick_values(self._low, self._low + self._span):
            x, text = _LABELS + (value - self._low) / self._span * _PLOT, f"{value:z.4g}"
            if not _LABELS <= x <= _LABELS + _PLOT:
                continue
            pen.line([(x, _HEAD), (x, self.height - _HEAD)], "#dddddd")
            pen.text((x, self.height - _HEAD / 2), text, "black", self._font, "mm")

    def draw(self, quantiles: np.ndarray, taken: int) -> Image.Image:
        """Draws one step. If there are many actions, it shows the one taken and the best others."""
        image = self._blank.copy()
        pen, step = ImageDraw.Draw(image), (self.height - 2 * _HEAD) / self._rows
        pixels = (quantiles - self._low) / self._span * _PLOT
        ranks = np.where(np.arange(len(self._names)) == taken, np.inf, pixels.mean(axis=0))
        shown = np.sort(np.argsort(-ranks)[: self._rows])
        xs = np.arange(0, _PLOT + 1, 2)
        density = np.exp(-(((xs[:, None, None] - pixels[:, shown]) / 5) ** 2)).sum(axis=1)
        density *= 0.85 * step / max(density.max(), 1e-9)
        for row, action in enumerate(shown):
            floor, colour = _HEAD + (row + 1) * step, RED if action == taken else BLUE
            outline = zip((_LABELS + xs).tolist(), (floor - density[:, row]).tolist(), strict=True)
            pen.polygon([(_LABELS, floor), *outline, (_LABELS + _PLOT, floor)], colour)
            mean = _LABELS + float(pixels[:, action].mean().clip(0, _PLOT))
            pen.line([(mean, floor), (mean, floor - step / 3)], "black")
            pen.text((_LABELS - 6, floor), self._names[action][:14], "black", self._font, "rd")
        return image
