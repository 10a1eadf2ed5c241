"""Errors whose messages are written for users, and helpers for wording them."""

import contextlib
import difflib
import linecache
import logging
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

_warned: set[str] = set()


class UserError(ValueError):
    """Invalid input, such as an unknown setting, a missing file or an unsupported environment.

    The message says what is wrong and how to fix it. It names settings as flags: `--agent.gamma` is
    `settings={"agent.gamma": ...}` in Python.
    """


class PluginError(UserError):
    """A user's own code raised an exception, which is this error's `__cause__`."""


class RunError(RuntimeError):
    """A failure while running, such as a non-finite loss, a crashed environment or a full disk.

    The message of a training run says what was saved, and from which step it can resume.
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
    """Returns the signals that silently kill a process: SIGTERM and, unless ignored, SIGHUP."""
    hang_up = getattr(signal, "SIGHUP", None)  # Windows has none.
    is_heard = hang_up and signal.getsignal(hang_up) is not signal.SIG_IGN
    return [signal.SIGTERM, hang_up] if hang_up and is_heard else [signal.SIGTERM]


@contextlib.contextmanager
def handling(signals: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Installs a signal handler for the block. Python allows that only in the main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextlib.contextmanager
def inessential(what: str) -> Iterator[None]:
    """Lets training go on if the block fails. `what` names its output, such as a plot."""
    try:
        yield
    except (Exception, SystemExit) as error:
        warn_of_skipped(what, describe(error.__cause__ or error)[:300])


def warn_of_skipped(what: str, cause: str) -> None:
    """Warns that an inessential output failed, unless this process has already said so."""
    if what not in _warned:
        _warned.add(what)
        logging.getLogger("bellmax").warning("Skipped %s (%s). The run goes on.", what, cause)


def suggest(name: str, options: Iterable[str], *, prefix: str = "") -> str:
    """Returns a sentence that suggests the closest option or lists a few, or else nothing."""
    by_lower = {option.lower(): option for option in options}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1):
        return f"Did you mean {prefix}{by_lower[nearest[0]]}?"
    if 0 < len(by_lower) <= 16:
        return f"Choose from {', '.join(prefix + option for option in by_lower.values())}."
    return ""


def some(items: Sequence[str], shown: int = 8) -> str:
    """Joins the first `shown` items for a message, and counts the rest."""
    text = ", ".join(items[:shown])
    return f"{text} and {len(items) - shown:,} more" if len(items) > shown else text


def describe(error: BaseException) -> str:
    """Puts an exception's type and message on one line, for quoting in another message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text}".rstrip(":. ")


def describe_in_place(error: BaseException, *, module: str = "") -> str:
    """Describes an exception in one line, and quotes the line of the user's code that raised it.

    The user's code is anything in the working folder, and `module` if that is given.
    """
    text = describe(error).split(" See http")[0][:300]
    if isinstance(error, UserError):
        text = str(error)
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
