"""Clients for Weights & Biases and MLflow. Any of their calls may block or fail."""

import abc
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax.settings import dependencies
from bellmax.settings.values import to_text
from bellmax.storage import files, locks
from bellmax.storage.history import Record

_PROJECT = "bellmax"
_UPLOAD_SECONDS = 20  # How long W&B may go on uploading once a run has ended.
_STORE_SECONDS = 300  # How long to wait for another process that is creating MLflow's store.


class Service(abc.ABC):
    """One tracked run. The constructor checks the user's set-up, and uses no network."""

    @abc.abstractmethod
    def open(self, folder: Path, settings: Mapping[str, Any], known: dict[str, Any]) -> None:
        """Starts a tracked run, or resumes the one with the `id` in `known`.

        It updates `known` with the `id`, and with the number of records already `sent`.
        """

    @abc.abstractmethod
    def send(self, first: int, records: Sequence[Record]) -> None:
        """Uploads records, the first of which has the index `first`."""

    @abc.abstractmethod
    def close(self, status: str) -> None:
        """Marks the tracked run as ended, with the status of the real one."""


class _WeightsAndBiases(Service):
    def __init__(self) -> None:
        self._wandb, self._run = require("wandb"), None
        if self._wandb.setup().settings.mode == "online":
            self._wandb.login(verify=False)  # It may ask for a key, so it cannot wait for `open`.

    def open(self, folder: Path, settings: Mapping[str, Any], known: dict[str, Any]) -> None:
        run = self._run = self._run or self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", _run_name(folder)),
            id=known.get("id"),
            resume="allow",
            reinit="create_new",  # Several seeds may train at once.
            dir=os.environ.get("WANDB_DIR", folder),
            settings={"finish_timeout": float(os.getenv("WANDB_FINISH_TIMEOUT", _UPLOAD_SECONDS))},
        )
        run.config.update(dict(settings), allow_val_change=True)
        run.define_metric("*", step_metric="steps")
        # Offline mode has no server to ask, so the count from the last clean exit is used.
        known.update(id=run.id, sent=known.get("sent", 0) if run.offline else run.step)

    def send(self, first: int, records: Sequence[Record]) -> None:
        assert self._run
        for number, record in enumerate(records, first):
            self._run.log(dict(record), step=number, commit=True)

    def close(self, status: str) -> None:
        assert self._run
        self._run.finish(exit_code=int(status not in ("finished", "stopped")))


class _MLflow(Service):
    def __init__(self) -> None:
        self._mlflow = require("mlflow")
        # The first client creates a local store, and others fail if they find it incomplete.
        store = files.checksum(f"{Path.home()} {self._mlflow.get_tracking_uri()}".encode())
        lock = Path(tempfile.gettempdir(), f"bellmax-mlflow-{store[:16]}.lock")
        with locks.acquire(lock, wait_seconds=_STORE_SECONDS):
            self._client = self._mlflow.MlflowClient()

    def open(self, folder: Path, settings: Mapping[str, Any], known: dict[str, Any]) -> None:
        client, entities = self._client, self._mlflow.entities
        if not known.get("id"):
            run = client.create_run(self._experiment_id(), run_name=_run_name(folder))
            known["id"] = run.info.run_id
        self._id = known["id"]
        first = client.get_run(self._id).data.params
        texts = {key: to_text(value) for key, value in settings.items()}
        # A parameter cannot be changed, so a budget that has grown becomes a tag.
        changed = {key: text for key, text in texts.items() if first.get(key, text) != text}
        client.log_batch(
            self._id,
            params=[entities.Param(key, text) for key, text in texts.items() if key not in first],
            tags=[entities.RunTag(f"now.{key}", text) for key, text in changed.items()],
        )
        client.update_run(self._id, status="RUNNING")
        known["sent"] = len(client.get_metric_history(self._id, "updates"))

    def _experiment_id(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except self._mlflow.MlflowException:
            if found := self._client.get_experiment_by_name(name):  # Another run was quicker.
                return found.experiment_id
            raise

    def send(self, first: int, records: Sequence[Record]) -> None:
        make = self._mlflow.entities.Metric
        metrics = []
        for record in records:
            when = int(1000 * record["time"]), record["steps"]
            for name in record.keys() - {"time", "steps"}:
                metrics.append(make(re.sub(r"[^\w./ -]", "_", name), record[name], *when))
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, status: str) -> None:
        words = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
        self._client.set_terminated(self._id, words.get(status, "KILLED"))


SERVICES: dict[str, type[Service]] = {"wandb": _WeightsAndBiases, "mlflow": _MLflow}


def require(name: str) -> Any:
    """Imports a service's library."""
    return dependencies.require(name, extra=name, needed_by=f"--track={name}")


def _run_name(folder: Path) -> str:
    return "/".join(folder.parts[-2 if folder.match("seed-*") else -1 :])
