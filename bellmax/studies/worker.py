"""Trains one run of a sweep or a search in a worker. JAX is imported only when training starts."""

import contextlib
import os
import platform
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.errors import Interrupted, RunError, UserError, describe
from bellmax.hardware.workers import Channel
from bellmax.storage import locks

STOPPED = "The run was asked to stop, and is saved."
SAVE_SECONDS = 60  # A worker whose parent has died has this long to save its run.


class Order(NamedTuple):
    """Everything that a worker needs to train one run."""

    settings: dict[str, Any]
    given: Mapping[str, Any]
    out: Path
    log: Path
    device: str | None = None
    runs_per_gpu: int = 1
    validates: bool = False  # Whether an offline run tunes its own penalty and budget.


def serve(order: Order, parent: Channel) -> None:
    """Trains in a local worker, and sends the parent the result of `_run`."""
    signals = (signal.SIGINT, signal.SIGTERM)

    def answer(error: str | None) -> None:
        for number in signals:
            signal.signal(number, lambda *_: None)
        parent.send(error)

    def stop_at_once(*_: object) -> None:
        # Training installs a handler that saves. Before and after it, there is nothing to save.
        answer(STOPPED)
        os._exit(1)

    def stop_on_request() -> None:
        with contextlib.suppress(EOFError):  # The parent's death counts as a request too.
            parent.receive()
        signal.raise_signal(signal.SIGTERM)

    for number in signals:
        signal.signal(number, stop_at_once)
    threading.Thread(target=stop_on_request, daemon=True).start()
    answer(_run(order))


def run_remotely(order: Order, modules: Mapping[str, bytes], marker: str) -> str | None:
    """Trains in a Ray worker, with the user's `modules` by path. Returns the result of `_run`."""
    if not Path(marker).exists():
        return f"{platform.node()} cannot see {marker}. Put --out on a disk that all nodes share."
    with tempfile.TemporaryDirectory() as folder:
        for name, source in modules.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source)
        sys.path.insert(0, folder)
        return _run(order)


def _run(order: Order) -> str | None:
    """Trains, with all output in the log. Returns why the run failed, or None if it finished."""
    order.log.parent.mkdir(parents=True, exist_ok=True)
    log = order.log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    with log, contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        try:
            _wait_for_lock(order.out)
            _train(order)
        except Interrupted:
            return STOPPED
        except (UserError, RunError, KeyboardInterrupt) as error:
            return " ".join(str(error).split()) or "The run was interrupted before it could save."
        except (Exception, SystemExit) as error:
            print(f"\n{traceback.format_exc()}", file=sys.stderr)
            return describe(error)
    return None


def _wait_for_lock(out: Path) -> None:
    """Waits for the worker of a killed sweep, which may still be saving this run."""
    if not out.is_dir():
        return
    with contextlib.suppress(locks.Held, OSError):  # Training will report what is wrong.
        try:
            lock = locks.acquire(out / ".lock")
        except locks.Held:
            print(f"Waiting for another process to leave {out}.", file=sys.stderr)
            lock = locks.acquire(out / ".lock", wait_seconds=SAVE_SECONDS + 10)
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
        device.shared_by(order.runs_per_gpu),
        device.using(order.device),
    ):
        config = presets.configure(order.settings, order.out)
        train = training.train if order.validates else driver.train
        train(config, {config.seed: RunFolder(order.out)}, Progress(shown=True), order.given)
