"""The `bellmax` command."""

import errno
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from bellmax import __version__
from bellmax.errors import RunError, UserError, suggest
from bellmax.launch.flags import HelpShown
from bellmax.settings import dependencies

_READER_GONE = (errno.EPIPE, errno.EIO, errno.EINVAL)  # On Windows, a closed pipe gives EINVAL.

# The module and the summary of each command.
_COMMANDS = {
    "train": ("train", "Train an agent, or continue the run in --out."),
    "eval": ("evaluate", "Play episodes with a trained policy."),
    "sweep": ("sweep", "Train many agents, environments, seeds and settings."),
    "tune": ("tune", "Search for better hyperparameters, and test them on fresh seeds."),
    "report": ("report", "Compare runs: statistics, figures and tables."),
    "check": ("check", "Test a network, loss, part, agent, preset or environment of your own."),
    "collect": ("collect", "Record a data set from a trained, scripted or random policy."),
    "data": ("data", "Import logs as a data set, or inspect one."),
    "ope": ("ope", "Off-policy evaluation: estimate and rank policies from logs alone."),
    "select": ("select", "Train a few agents on logs, and pick the best."),
    "predict": ("predict", "Choose an action for each row of a table."),
    "export": ("export", "Write a policy that runs without Bellmax."),
    "list": ("catalog", "Show the agents and presets."),
}


def main() -> None:
    gc.set_threshold(20_000)  # Imports and tracing make many objects, and almost no garbage.
    sys.stdout = _forgiving(sys.stdout, _READER_GONE)
    sys.stderr = _forgiving(sys.stderr, (*_READER_GONE, errno.ENOSPC))
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    notices, log = _Notices(), logging.getLogger("bellmax")
    log.addHandler(notices)
    log.propagate = False
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except (UserError, RunError) as error:
        if os.environ.get("BELLMAX_TRACEBACK"):
            raise
        print(f"Error: {error}", *_notes(error), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", *_notes(interrupt), file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)
    finally:
        log.removeHandler(notices)
        log.propagate = True
    return 0


def _notes(error: BaseException) -> list[str]:
    """Returns the notes on an error, without JAX's note on a traceback that is not shown."""
    return [note for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK" not in note]


def _dispatch(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["help"]
    if name in ("help", "--help", "-h"):
        if rest:
            return _dispatch([*rest, "--help"])
        print("Usage: bellmax COMMAND [--flag=value ...]\n")
        for command, (_, summary) in _COMMANDS.items():
            print(f"  {command:<9}{summary}")
        print("\nStart with: bellmax train --agent=iqn --env=CartPole-v1")
        print("Add --help to a command for its flags.")
    elif name == "--version":
        print(f"bellmax {__version__}")
    elif name.startswith("-"):
        raise UserError(f"Give a command before the flags, as in: bellmax train {name}")
    elif name in ("import", "inspect"):
        raise UserError(f"There is no command {name!r}. Did you mean data {name}?")
    elif name not in _COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
    else:
        try:
            importlib.import_module(f"bellmax.launch.{_COMMANDS[name][0]}").main(rest)
        except HelpShown:
            pass
        except Exception as error:
            if not isinstance(error, UserError | RunError):
                dependencies.raise_if_broken(error)
            raise


def _forgiving(stream: TextIO, numbers: Sequence[int]) -> TextIO:
    """Wraps a stream so that these errors, such as a closed pipe to `head`, do not stop a run."""

    class Pipe(io.FileIO):
        def write(self, data: Any) -> int:
            try:
                return super().write(data)
            except OSError as error:
                if error.errno not in numbers:
                    raise
                return len(data)

    if not isinstance(stream, io.TextIOWrapper):
        return stream
    pipe = io.BufferedWriter(Pipe(stream.fileno(), "w", closefd=False))
    # A user's labels may not fit the encoding.
    return io.TextIOWrapper(pipe, stream.encoding, "backslashreplace", line_buffering=True)


class _Notices(logging.Handler):
    """Prints the warnings of Bellmax to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"Note: {record.getMessage()}", file=sys.stderr)
