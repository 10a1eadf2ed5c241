"""Turns Ctrl-C, SIGTERM and a closed terminal into a request to stop."""

import contextlib
import signal
import time
from typing import Self

from bellmax.errors import ending_signals, handling


class StopRequest(contextlib.ExitStack):
    """Records the first signal while it is entered. A second signal interrupts at once.

    Attributes:
      signal_number: the first signal, or 0.
    """

    signal_number = 0
    _first_time: float | None = None

    def __call__(self) -> bool:
        return self.signal_number != 0

    def __enter__(self) -> Self:
        self.enter_context(handling([signal.SIGINT, *ending_signals()], self._note))
        return self

    def relay(self, number: int) -> None:
        """Records a signal that another process has received. 0 means none."""
        self.signal_number = self.signal_number or number

    def _note(self, number: int, _: object) -> None:
        # `timeout` and other wrappers deliver one signal twice, a moment apart.
        if self._first_time is None:
            self.signal_number, self._first_time = number, time.monotonic()
        elif time.monotonic() - self._first_time > 1 and signal.Signals(number).name != "SIGHUP":
            raise KeyboardInterrupt
