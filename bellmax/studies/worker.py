"""One run of a study, in a fresh process. Importing this module does not import JAX."""

import contextlib
import json
import os
import platform
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.errors import Interrupted, RunError, UserError, describe
from bellmax.hardware.cores import limit_cores
from bellmax.storage import locks

ANSWER = b"\0answer: "  # Precedes what `run` gave, as a line of JSON, on standard output.
STOPPED = "It was asked to stop, and is saved."

_SAVE_SECONDS = 60  # What a worker whose parent has died gets to save in.
_LOCK_SECONDS = _SAVE_SECONDS + 10


class Order(NamedTuple):
    """What a worker needs, in the types of JSON."""

    settings: dict[str, Any]
    given: dict[str, Any]
    out: str
    log: str
    device: str | None
    cores: int
    sharers: int = 1  # The runs that use its accelerator at one time.
    validates: bool = False  # Whether an offline run chooses its own penalty and budget.


def run(order: Order) -> str | None:
    """Trains, with all output in the order's log. Gives why the run did not finish, or None."""
    limit_cores(order.cores)
    with _output_to(Path(order.log)):
        try:
            _wait_for_predecessor(Path(order.out))
            _train(order)
        except Interrupted:
            return STOPPED
        except (UserError, RunError, KeyboardInterrupt) as error:
            return " ".join(str(error).split()) or "It was interrupted before it could save."
        except (Exception, SystemExit) as error:
            print(f"\n{traceback.format_exc()}", file=sys.stderr)
            return describe(error)
    return None


def _wait_for_predecessor(out: Path) -> None:
    """The run's last worker may still be saving, or its lock may take a moment to go."""
    if not out.is_dir():
        return
    with contextlib.suppress(locks.Held, OSError):  # Training then says what is wrong.
        try:
            lock = locks.acquire(out / ".lock")
        except locks.Held:
            print(f"Waiting for another process to leave {out}.", file=sys.stderr)
            lock = locks.acquire(out / ".lock", wait_seconds=_LOCK_SECONDS)
        with lock:
            pass


def _train(order: Order) -> None:
    from bellmax import presets
    from bellmax.hardware import device
    from bellmax.offline import training
    from bellmax.runs import driver
    from bellmax.runs.progress import Progress
    from bellmax.storage.folder import RunFolder

    device.claim_process(order.device)
    with (
        device.without_preallocation(),
        device.shared_by(order.sharers),
        device.using(order.device),
    ):
        config = presets.configure(order.settings, order.out)
        train = training.train if order.validates else driver.train
        train(config, {config.seed: RunFolder(order.out)}, Progress(shown=True), order.given)


def run_remotely(order: Order, modules: Mapping[str, bytes], marker: str) -> str | None:
    """`run` on another machine, with the user's `modules` by path. Gives what `Pool.ended` does."""
    if not Path(marker).exists():
        return f"{platform.node()} cannot see {marker}. Put --out on a disk that all nodes share."
    with tempfile.TemporaryDirectory() as folder:
        for name, source in modules.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source)
        sys.path.insert(0, folder)
        return run(order)


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield


def _follow_parent(pipe: int) -> None:
    """Has the run save and stop, once the parent writes to the pipe or dies."""
    os.read(pipe, 1)
    signal.raise_signal(signal.SIGTERM)
    while os.read(pipe, 64):  # Nothing is left to read once the parent has died.
        pass
    time.sleep(_SAVE_SECONDS)  # Nobody else could end a run that is stuck.
    os._exit(1)


def main() -> None:
    """A worker of a `LocalPool`."""
    pipe, answer = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def report(reason: str | None) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.write(answer, ANSWER + json.dumps(reason).encode() + b"\n")

    def stop_at_once(*_: object) -> None:
        """Training has a handler of its own. Before and after it, there is nothing to save."""
        report(STOPPED)
        os._exit(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_at_once)
    threading.Thread(target=_follow_parent, args=(pipe,), daemon=True).start()
    report(reason := run(Order(*json.loads(sys.argv.pop()))))
    sys.exit(reason is not None)
