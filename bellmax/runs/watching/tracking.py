"""Implements `--track`: a background thread sends a run's records, so training never waits."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from bellmax.errors import UserError, describe
from bellmax.runs.watching.services import SERVICES, Service
from bellmax.storage import files
from bellmax.storage.folder import RunFolder
from bellmax.storage.history import Record

_FILE = "tracking.json"
_TIMEOUT_SECONDS = 30  # A call that takes longer than this counts as a failure of the service.
_RETRY_SECONDS = 10
_GATHER_SECONDS = 3  # Each request holds the GIL, so records are sent in batches.
_BATCH_RECORDS = 100

_log = logging.getLogger("bellmax")


def connect(name: str) -> Service:
    """Makes a client for the service, and creates its local store if it uses one."""
    try:
        return SERVICES[name]()
    except UserError:
        raise
    except Exception as error:  # Each service has errors of its own.
        raise UserError(
            f"--track={name} could not start ({describe(error)[:300]}). Correct that, or leave "
            "--track out."
        ) from error


class Tracker:
    """Sends each record of a run once, however often the run is resumed.

    The run folder keeps the tracked run's id. If the service fails, the records wait until it is
    back, or until the run's next launch.
    """

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any], name: str) -> None:
        self._name, self._settings = name, settings
        self._service, self._path = connect(name), folder.path.absolute() / _FILE
        self._saved: dict[str, Any] = {}
        if self._path.exists():
            cure = "Delete it, to begin another tracked run."
            with files.reading_json(self._path, files.FORMAT_VERSION, cure) as saved:
                self._saved = saved
        self._known: dict[str, Any] = self._saved.setdefault(name, {})
        self._records: Sequence[Record] = []
        self._status: str | None = None  # It is set once the run has ended.
        self._call_began: float | None = None  # The start time of the current call.
        self._is_open = self._has_warned = self._is_abandoned = False
        self._has_ended = threading.Event()
        self._thread = threading.Thread(target=self._work, name=f"bellmax-{name}", daemon=True)
        self._thread.start()

    def send(self, records: Sequence[Record]) -> None:
        """Hands over all of the run's records so far, without waiting. The list may only grow."""
        self._records = records
        self._is_stuck()

    def end(self, status: str) -> None:
        """Sets the status with which the run has ended, without waiting."""
        self._status = status
        self._has_ended.set()

    def wait(self) -> None:
        """After `end`, waits for the remaining records for as long as the service answers."""
        while self._thread.is_alive() and not self._is_stuck():
            self._thread.join(0.1)
        self._is_abandoned = True

    def _work(self) -> None:
        while not self._is_abandoned:
            status, pause = self._status, _GATHER_SECONDS
            try:
                self._catch_up(status)
            except Exception as error:
                self._warn(describe(error)[:300])
                pause = _RETRY_SECONDS
            self._call_began = None
            if status:
                return
            self._has_ended.wait(pause)

    def _catch_up(self, status: str | None) -> None:
        """Opens the tracked run, sends the missing records, and closes it if `status` is set."""
        known = self._known
        if not self._is_open:
            self._call_began = time.monotonic()
            try:
                self._service.open(self._path.parent, self._settings, known)
            finally:
                self._save()
            self._is_open = True
        while known["sent"] < len(self._records) and not self._is_abandoned:
            self._call_began = time.monotonic()
            batch = self._records[known["sent"] : known["sent"] + _BATCH_RECORDS]
            self._service.send(known["sent"], batch)
            known["sent"] += len(batch)
        if status and not self._is_abandoned:
            self._call_began = time.monotonic()
            self._service.close(status)
            self._save()

    def _save(self) -> None:
        if not self._is_abandoned:  # After that, the folder may belong to another launch.
            files.replace_json(self._path, self._saved | {"format_version": files.FORMAT_VERSION})

    def _is_stuck(self) -> bool:
        """Whether the current call has taken too long, in which case it also warns."""
        began = self._call_began
        if began is None or time.monotonic() - began < _TIMEOUT_SECONDS:
            return False
        self._warn(f"no answer in {_TIMEOUT_SECONDS} seconds")
        return True

    def _warn(self, cause: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        cure = "What is missing is sent once it is back, or by running the same command again."
        if not self._is_open and self._known.get("id"):
            cure += f" To begin another tracked run, delete {self._path}."
        _log.warning(
            "%s is not accepting records (%s). The run goes on. %s", self._name, cause, cure
        )


def finish(statuses: Mapping[Tracker, str]) -> None:
    """Ends tracked runs together, so that a service that is down is waited for only once."""
    for tracker, status in statuses.items():
        tracker.end(status)
    for tracker in statuses:
        tracker.wait()
