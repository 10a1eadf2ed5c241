"""Shows a run's progress and messages on standard error."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from bellmax.errors import inessential

with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets a text bar.
    from tqdm.auto import tqdm

_LINE_SECONDS = 30
_PLOT_SECONDS = 5


class Progress:
    """Shows the speed, the time left and the recent returns. It is silent unless `shown`.

    A terminal gets a bar, a notebook a bar and a curve, and a log file a periodic line.
    """

    def __init__(self, *, shown: bool, with_messages: bool = True) -> None:
        self._shown, self._in_notebook = shown, "ipykernel" in sys.modules
        self._says = shown and with_messages
        self._bar: Any = None
        self._image: Any = None
        self._last_line: tuple[float, int] | None = None  # The time and the count of the last line.
        self._plotted_time = time.monotonic()

    def bar_only(self) -> "Progress":
        """Returns a `Progress` for a trial run, which shows no messages and no curve."""
        return Progress(shown=self._shown, with_messages=False)

    def say(self, message: str) -> None:
        """Prints a message above the bar."""
        if self._says:
            with contextlib.suppress(OSError):  # Training goes on if the pipe is closed.
                tqdm.write(message, file=sys.stderr)

    def show(
        self, counts: dict[str, int], unit: str, total: int, recent: Sequence[tuple[float, int]]
    ) -> None:
        """Updates the display. `recent` holds the return and the length of recent episodes."""
        if not self._shown:
            return
        count, episodes = min(counts[unit], total), ""
        if recent:
            score, length = (sum(column) / len(recent) for column in zip(*recent, strict=True))
            episodes = f"return {score:.4g}, length {length:.0f}"
        if self._in_notebook or sys.stderr.isatty():
            self._move_bar(count, unit, total, episodes)
        else:
            self._write_line(count, unit, total, episodes)

    def plot(self, draw: Callable[[], bytes], *, is_last: bool) -> None:
        """In a notebook, keeps the PNG image that `draw` makes up to date."""
        is_due = time.monotonic() - self._plotted_time >= _PLOT_SECONDS
        if not (self._says and self._in_notebook) or not (is_due or is_last):
            return
        with inessential("the notebook's learning curve"):
            from IPython import display

            image = display.Image(draw(), width=600)
            if self._image:
                self._image.update(image)
            else:
                self._image = display.display(image, display_id=True)
        self._plotted_time = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = self._image = self._last_line = None

    def _move_bar(self, count: int, unit: str, total: int, episodes: str) -> None:
        if self._bar is None:
            self._bar = tqdm(
                initial=count,
                total=total,
                unit=f" {unit}",
                unit_scale=True,
                dynamic_ncols=True,
                smoothing=0.05,
                miniters=0,
                mininterval=0.2,
            )
        self._bar.set_postfix_str(episodes, refresh=False)
        self._bar.update(count - self._bar.n)

    def _write_line(self, count: int, unit: str, total: int, episodes: str) -> None:
        now = time.monotonic()
        then, before = self._last_line = self._last_line or (now, count)
        if now - then < _LINE_SECONDS:
            return
        rate = (count - before) / (now - then)
        words = [f"{count:,} of {total:,} {unit}", f"{rate:,.0f} {unit}/s"]
        if rate > 0:
            words.append(f"{tqdm.format_interval((total - count) / rate)} left")
        self.say(", ".join(filter(None, [*words, episodes])))
        self._last_line = now, count
