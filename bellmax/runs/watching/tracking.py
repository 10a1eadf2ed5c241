"""`--track`: a live copy of a run's records in Weights & Biases or MLflow."""

import abc
import importlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bellmax.errors import UserError, describe
from bellmax.settings.values import to_text
from bellmax.storage import files
from bellmax.storage.folder import RunFolder
from bellmax.storage.history import Record

_FILE = "tracking.json"
_PROJECT = "bellmax"

_log = logging.getLogger("bellmax")


class Tracker(abc.ABC):
    """One run in a service. It sends each record once, however often the run is resumed.

    The run folder keeps the tracked run's id. A service that fails later never stops the training.
    """

    service: str

    def __init__(self, folder: RunFolder, settings: Mapping[str, Any]) -> None:
        self._path, self._has_failed = folder.path.absolute() / _FILE, False
        self._library = require(self.service)
        try:
            self._known = json.loads(self._path.read_bytes()) if self._path.exists() else {}
            name = "/".join(folder.path.parts[-2 if folder.path.match("seed-*") else -1 :])
            self._id, self._sent = self._open(name, settings, self._known.get(self.service, {}))
        except Exception as error:  # Each service has errors of its own.
            raise UserError(
                f"--track={self.service} could not start ({describe(error)[:300]}). Correct that, "
                f"or leave --track out. To begin another tracked run, delete {self._path}."
            ) from error
        self._remember()

    def send(self, records: Sequence[Record]) -> None:
        """Sends those of all the run's `records` that the service lacks."""
        try:
            for number in range(self._sent, len(records)):
                self._send(number, records[number])
                self._sent = number + 1
        except Exception as error:
            self._note(error)

    def close(self, status: str) -> None:
        try:
            self._close(status)
            self._remember()
        except Exception as error:
            self._note(error)

    def _remember(self) -> None:
        self._known[self.service] = {"id": self._id, "sent": self._sent}
        files.replace_json(self._path, self._known | {"format_version": files.FORMAT_VERSION})

    def _note(self, error: Exception) -> None:
        if not self._has_failed:
            _log.warning(
                "%s did not take a record (%s). Training goes on. What is missing is sent later, "
                "or by running the same command again.",
                *(self.service, describe(error)[:300]),
            )
        self._has_failed = True

    @abc.abstractmethod
    def _open(
        self, name: str, settings: Mapping[str, Any], known: Mapping[str, Any]
    ) -> tuple[str, int]:
        """Begins a tracked run, or continues the `known` one. Gives its id and its records."""

    @abc.abstractmethod
    def _send(self, number: int, record: Record) -> None: ...

    @abc.abstractmethod
    def _close(self, status: str) -> None: ...


class _WeightsAndBiases(Tracker):
    service = "wandb"

    def _open(
        self, name: str, settings: Mapping[str, Any], known: Mapping[str, Any]
    ) -> tuple[str, int]:
        self._run = self._library.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            id=known.get("id"),
            resume="allow",
            reinit="create_new",  # Several seeds may train at once.
            dir=os.environ.get("WANDB_DIR", self._path.parent),
        )
        self._run.config.update(dict(settings), allow_val_change=True)
        self._run.define_metric("*", step_metric="steps")
        # Offline there is nobody to ask, so only what an orderly end has written counts as sent.
        return self._run.id, known.get("sent", 0) if self._run.offline else self._run.step

    def _send(self, number: int, record: Record) -> None:
        self._run.log(dict(record), step=number, commit=True)

    def _close(self, status: str) -> None:
        self._run.finish(exit_code=int(status not in ("finished", "stopped")))


class _MLflow(Tracker):
    service = "mlflow"

    def _open(
        self, name: str, settings: Mapping[str, Any], known: Mapping[str, Any]
    ) -> tuple[str, int]:
        client = self._client = self._library.MlflowClient()
        if not (run_id := known.get("id")):
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
            found = client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else client.create_experiment(title)
            run_id = client.create_run(experiment, run_name=name).info.run_id
        first = client.get_run(run_id).data.params
        for key, value in settings.items():
            if key not in first:
                client.log_param(run_id, key, to_text(value))
            elif first[key] != to_text(value):  # A parameter is fixed, and a budget may grow.
                client.set_tag(run_id, f"now.{key}", to_text(value))
        client.update_run(run_id, status="RUNNING")
        return run_id, len(client.get_metric_history(run_id, "updates"))

    def _send(self, number: int, record: Record) -> None:
        make, moment = self._library.entities.Metric, int(1000 * record["time"])
        metrics = [
            make(re.sub(r"[^\w./ -]", "_", name), value, moment, record["steps"])
            for name, value in record.items()
            if name not in ("time", "steps")
        ]
        self._client.log_batch(self._id, metrics=metrics)

    def _close(self, status: str) -> None:
        words = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
        self._client.set_terminated(self._id, words.get(status, "KILLED"))


def require(service: str) -> Any:
    """The service's library."""
    try:
        return importlib.import_module(service)
    except ImportError as error:
        raise UserError(
            f"--track={service} needs a package that is not installed: pip install {service}"
        ) from error


def open_tracker(folder: RunFolder, settings: Mapping[str, Any], service: str) -> Tracker:
    kind = _WeightsAndBiases if service == "wandb" else _MLflow
    return kind(folder, settings)
