"""Starts worker processes, for environments and for the runs of a sweep.

The processes come from joblib's loky. Unlike `multiprocessing`, loky neither forks a running JAX
nor imports the user's script again, so workers also start from a notebook, or from a script without
a `__main__` guard. Messages are pickled, and travel only on a pipe between parent and worker.
"""

import atexit
import contextlib
import copyreg
import io
import multiprocessing
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import psutil


def _reduce_array(array: np.ndarray) -> Any:
    """Pickles a plain array as its bytes, which for a small one is faster than NumPy's way."""
    if array.dtype.isbuiltin == 1 and array.dtype.kind in "biuf" and array.flags.c_contiguous:
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(5)


class _Pickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}


class Channel:
    """One end of the pipe between a parent and its worker."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Any) -> None:
        """Sends a message. If the other process has ended, the next `receive` reports that."""
        data = io.BytesIO()
        _Pickler(data, protocol=5).dump(message)
        with contextlib.suppress(OSError):
            self.connection.send_bytes(data.getvalue())

    def receive(self) -> Any:
        """Waits for a message. Raises EOFError if the other end of the pipe is closed."""
        try:
            data = self.connection.recv_bytes()
        except OSError:
            raise EOFError from None
        return pickle.loads(data)


class Worker(Channel):
    """Calls `target(channel)` in a new process, which never outlives this one for long.

    Args:
      target: the worker's main function. The channel that it gets leads to this object.
      variables: environment variables to set in the worker.
      grace_seconds: how long the worker may go on after this process has died.
    """

    def __init__(
        self,
        target: Callable[[Channel], None],
        *,
        variables: Mapping[str, str],
        grace_seconds: float = 0,
    ) -> None:
        from joblib.externals.loky.backend.process import LokyProcess  # It is slow to import.

        ours, theirs = multiprocessing.Pipe()
        super().__init__(ours)
        arguments = (target, theirs, os.getpid(), grace_seconds)
        self.process = LokyProcess(target=_main, args=arguments, env=variables)
        with theirs, _safe_import_path():
            self.process.start()
        atexit.register(self.stop)  # Otherwise Python would wait at exit for an unclosed worker.

    def stop(self, wait_seconds: float = 3) -> None:
        """Closes the pipe, and kills the worker unless it ends within `wait_seconds`."""
        atexit.unregister(self.stop)
        self.connection.close()
        self.process.join(wait_seconds)
        if self.process.is_alive():
            psutil.Process(self.process.pid).kill()
            self.process.join()

    def describe_exit(self) -> str:
        """Says how the stopped worker ended, as in "was killed by signal 9"."""
        code = self.process.exitcode
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


@contextlib.contextmanager
def _safe_import_path() -> Iterator[None]:
    """Keeps a user's `random.py`, say, from hiding a module that loky's processes start with."""
    previous = os.environ.get("PYTHONSAFEPATH", "")  # To Python, empty means unset.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        os.environ["PYTHONSAFEPATH"] = previous


def _main(
    target: Callable[[Channel], None], connection: Connection, parent_pid: int, grace_seconds: float
) -> None:
    """Prepares the worker process, and calls its main function."""
    os.environ.pop("PYTHONSAFEPATH")
    multiprocessing.set_start_method(None, force=True)  # The user's code gets Python's default.
    os.dup2(2, 1)  # What a worker prints must not mix with the parent's result on standard output.
    if os.name == "posix":  # If the worker's children held the pipe, they would hide its death.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    threading.Thread(target=_exit_after, args=(parent_pid, grace_seconds), daemon=True).start()
    target(Channel(connection))


def _exit_after(parent_pid: int, grace_seconds: float) -> None:
    """Ends this worker after its parent has died, even if the main thread is stuck."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)  # On Windows, `os.getppid` does not notice its death.
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(grace_seconds)
    os._exit(1)
