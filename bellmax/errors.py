"""The errors that a user is meant to read."""

import difflib
import signal
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Bad input. The message names the cause and the cure."""


class RunError(RuntimeError):
    """Training cannot go on: a non-finite value, a crashed environment, a full disk."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had been saved."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def _render_traceback_(self) -> list[str]:
        """Makes notebooks show the message in place of a traceback."""
        return [str(self)]


def suggest(name: str, options: Iterable[str], *, prefix: str = "") -> str:
    """A sentence that offers the nearest option, or all of them if they are few, or nothing."""
    by_lower = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {prefix}{by_lower[nearest[0]]}?"
    if 0 < len(by_lower) <= 16:
        return f"Choose from {', '.join(prefix + option for option in by_lower.values())}."
    return ""


def some(items: Sequence[str], shown: int = 8) -> str:
    """The first few of a list, for a message."""
    return ", ".join(items[:shown]) + f" and {len(items) - shown:,} more" * (len(items) > shown)


def describe(error: BaseException) -> str:
    """Someone else's exception in one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}".rstrip(":. ")
