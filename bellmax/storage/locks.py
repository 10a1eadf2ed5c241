"""File locks that stop two processes from using one folder, on any file system."""

import contextlib
import errno
from pathlib import Path

import filelock

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)


class Held(Exception):
    """Another process has the lock. The message is empty, or says how to free a stale lock."""


def acquire(path: Path, *, wait_seconds: float = 0) -> contextlib.AbstractContextManager:
    """Takes the lock at `path`, and returns a context manager that releases it.

    It uses the operating system's lock, which ends with its process. On a network drive without
    locks, it uses a file that names its owner, so a process on that machine can see if it is stale.
    """
    try:
        try:
            return filelock.FileLock(path).acquire(timeout=wait_seconds)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        path = path.with_name(f"{path.name}.owner")
        return filelock.SoftFileLock(path).acquire(timeout=wait_seconds)
    except filelock.Timeout:
        names_owner = path.is_file() and path.stat().st_size > 0
        cure = f" If it ran on another machine and has died, delete {path}."
        raise Held(cure if names_owner else "") from None
