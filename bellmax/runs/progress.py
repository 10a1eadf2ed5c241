"""What a run tells the person who is waiting for it. All of it goes to standard error."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets a text bar.
    from tqdm.auto import tqdm


class Progress:
    """A bar with the speed, the time left and the recent episodes. Silent unless `shown`."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._bar: Any = None

    def say(self, message: str) -> None:
        if self._shown:
            tqdm.write(message, file=sys.stderr)

    def _start(self, counts: dict[str, int], unit: str, total: int) -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            initial=counts[unit],
            total=total,
            unit=f" {unit}",
            unit_scale=True,
            dynamic_ncols=True,
            smoothing=0.05 if live else 0.5,
            miniters=0,
            mininterval=0.2 if live else 10,  # Spares log files.
        )

    def show(
        self, counts: dict[str, int], unit: str, total: int, recent: Sequence[tuple[float, int]]
    ) -> None:
        if not self._shown:
            return
        if self._bar is None:
            self._start(counts, unit, total)
        if recent:
            score, length = (sum(column) / len(recent) for column in zip(*recent, strict=True))
            self._bar.set_postfix_str(f"return {score:.4g}, length {length:.0f}", refresh=False)
        self._bar.update(min(counts[unit], total) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
