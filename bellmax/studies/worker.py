"""One run of a sweep, in a fresh process. Importing this module does not import JAX."""

import contextlib
import json
import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from bellmax.errors import RunError, UserError, describe

_LOCK_SECONDS = 60


class Order(NamedTuple):
    """What a worker needs, in the types of JSON."""

    settings: dict[str, Any]
    given: dict[str, Any]
    out: str
    log: str
    device: str | None
    cores: int
    sharers: int = 1  # The runs that use its accelerator at one time.


def run(order: Order) -> bool:
    """Trains, with all output in the order's log. Gives whether the run finished."""
    for name in ("PJRT_NPROC", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(order.cores)
    with _output_to(Path(order.log)):
        try:
            _train(order)
        except (UserError, RunError, KeyboardInterrupt) as error:
            print(f"\n{' '.join(str(error).split()) or 'Stopped.'}", file=sys.stderr)
            return False
        except Exception as error:
            print(f"\n{traceback.format_exc()}\n{describe(error)}", file=sys.stderr)
            return False
    return True


def _train(order: Order) -> None:
    from bellmax import presets
    from bellmax.hardware import device
    from bellmax.runs import driver
    from bellmax.runs.progress import Progress
    from bellmax.storage.folder import RunFolder

    with (
        device.without_preallocation(),
        device.shared_by(order.sharers),
        device.using(order.device),
    ):
        config = presets.configure(order.settings)
        driver.train(config, {config.seed: RunFolder(order.out)}, Progress(shown=True), order.given)


def run_remotely(order: Order, modules: Mapping[str, bytes], marker: str) -> str | None:
    """`run` on another machine, with the user's `modules` by path. Gives what `Pool.ended` does."""
    if not Path(marker).exists():
        return f"{platform.node()} cannot see {marker}. Put --out on a disk that all nodes share."
    # After the loss of a worker, its lock on the run can take a moment to go.
    if (lock := Path(order.out, ".lock")).exists():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, timeout=_LOCK_SECONDS):
            pass
    with tempfile.TemporaryDirectory() as folder:
        for name, source in modules.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(source)
        sys.path.insert(0, folder)
        return None if run(order) else ""


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            yield


def main() -> None:
    sys.exit(not run(Order(*json.loads(sys.argv.pop()))))
