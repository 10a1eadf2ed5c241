"""Errors whose messages are written for users, and helpers for wording them."""

import difflib
import linecache
import signal
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path


class UserError(ValueError):
    """Invalid input, such as an unknown setting, a missing file or an unsupported environment.

    The message says what is wrong and how to fix it. It names settings as flags: `--agent.gamma` is
    `settings={"agent.gamma": ...}` in Python.
    """


class PluginError(UserError):
    """A user's own code has raised. The exception is this one's cause."""


class RunError(RuntimeError):
    """A failure while running, such as a non-finite loss, a crashed environment or a full disk.

    The run's last checkpoint is intact, so training can resume once the cause is fixed.
    """


class Interrupted(KeyboardInterrupt):
    """A signal, such as Ctrl-C or a scheduler's SIGTERM, stopped the run after it was saved.

    Repeat the same call with the same `out` to resume. As a `KeyboardInterrupt`, it is not caught
    by `except Exception`.

    Args:
      message: what was stopped, and how to continue.
      signal_number: the signal that was received.

    Attributes:
      signal_number: the signal that was received.
    """

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def _render_traceback_(self) -> list[str]:
        """Makes notebooks show the message in place of a traceback."""
        return [str(self)]


def ending_signals() -> list[int]:
    """Those that would end a process without a word: SIGTERM and, except under nohup, SIGHUP."""
    hang_up = getattr(signal, "SIGHUP", None)  # Windows has none.
    is_heard = hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN
    return [signal.SIGTERM, hang_up] if hang_up and is_heard else [signal.SIGTERM]


def suggest(name: str, options: Iterable[str], *, prefix: str = "") -> str:
    """A sentence that offers the nearest option, or all of them if they are few, or nothing."""
    by_lower = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {prefix}{by_lower[nearest[0]]}?"
    if 0 < len(by_lower) <= 16:
        return f"Choose from {', '.join(prefix + option for option in by_lower.values())}."
    return ""


def some(items: Sequence[str], shown: int = 8) -> str:
    """The first `shown` items and a count of the rest, as text for a message."""
    return ", ".join(items[:shown]) + f" and {len(items) - shown:,} more" * (len(items) > shown)


def describe(error: BaseException) -> str:
    """An exception's type and message on one line, for quoting in another message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}".rstrip(":. ")


def describe_in_place(error: BaseException, *, module: str = "") -> str:
    """An exception in one short line, with the line of the user's own code that it came from.

    Their code is what lies in the working folder, and any `module` that is named.
    """
    text = (
        str(error) if isinstance(error, UserError) else describe(error).split(" See http")[0][:300]
    )
    if isinstance(error, SyntaxError) and error.filename and error.text:
        place = f"{Path(error.filename).name}, line {error.lineno}: {error.text.strip()}"
        return f"{type(error).__name__}: {error.msg} ({place})"
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = Path(frame.f_code.co_filename)
        is_ours = path.is_relative_to(Path(__file__).parent)
        is_near = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
        if (is_near and not is_ours) or frame.f_globals.get("__name__") == module:
            line = linecache.getline(str(path), number).strip()
            return f"{text} ({path.name}, line {number}: {line})"
    return text
