"""Turning Ctrl-C, SIGTERM and a closed terminal into a request to stop."""

import signal
import threading
import time
from typing import Any, Self

from bellmax.errors import ending_signals


class StopRequest:
    """While entered, notes the first signal. A later one interrupts at once.

    Attributes:
      signal_number: that first signal, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._first_time: float | None = None
        self._previous: dict[int, Any] = {}

    def __call__(self) -> bool:
        return self.signal_number != 0

    def relay(self, number: int) -> None:
        """Takes on a signal that another process has had. 0 is none."""
        self.signal_number = self.signal_number or number

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *ending_signals()):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        # `timeout` and other wrappers deliver one signal twice, a moment apart.
        if self._first_time is None:
            self.signal_number, self._first_time = number, time.monotonic()
        elif time.monotonic() - self._first_time > 1 and signal.Signals(number).name != "SIGHUP":
            raise KeyboardInterrupt
