"""Locks a run folder, and reads and writes its files other than the checkpoints."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bellmax import __version__
from bellmax.errors import RunError, UserError
from bellmax.storage import files, flagfiles, locks, migrations
from bellmax.storage.checkpoints import Checkpoint, Checkpoints
from bellmax.storage.history import History, Record

FOLDS = "folds"  # Holds the copies that `ope` trains.
VALIDATION = "validation"  # Holds the trials that choose the penalty and the number of updates.
SELECTION = "selection.json"  # `select` writes this beside its runs.
_OWN_NAMES = ("config.json", "flags.txt", "metrics.jsonl", "summary.json", "curve.png")
_LONGEST_LINE = 1 << 15
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "ale-py")


def versions() -> dict[str, str]:
    """Returns the versions of the packages that can change a run's results."""
    found = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"bellmax": __version__, "python": platform.python_version(), **found}


def summary_of(header: Mapping[str, Any]) -> dict[str, Any]:
    """Builds the content of `summary.json` from a checkpoint's header."""
    settings = header["config"]["settings"]
    summary = {name: settings[name] for name in ("agent", "env", "seed")}
    summary |= {"data": settings["data"]} if settings.get("data") else {}
    summary |= {name: value for name, value in header.items() if name != "config"}
    return {"format_version": files.FORMAT_VERSION, **summary}


def fingerprints(record: Mapping[str, Any]) -> dict[str, str]:
    """Returns the fingerprints of a run's `data` and `demos`, for those that it has."""
    found = {"data": record.get("fingerprint"), "demos": record.get("demos", {}).get("fingerprint")}
    return {name: fingerprint for name, fingerprint in found.items() if fingerprint}


def fresh_path(*words: str) -> Path:
    """Returns a path under `runs/` that is named after `words` and does not exist yet."""
    name = re.sub(r"[^\w.]+", "-", "-".join(words)).strip("-.")[:120]
    path, number = Path("runs", name), 1
    while path.exists():
        number += 1
        path = Path("runs", f"{name}-{number}")
    return path


def last_line(path: Path) -> str:
    """Returns the last line of a text file, which may be long or absent."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _LONGEST_LINE))
            return "".join(file.read().decode(errors="replace").strip().splitlines()[-1:])
    except OSError:
        return ""


def _choose(found: list[Checkpoint | None], part: str) -> Checkpoint | None:
    """Returns the checkpoint with the latest `weights`, or with the highest trained `best`."""

    def rank(checkpoint: Checkpoint) -> tuple[float, ...]:
        header = checkpoint.header
        if part == "best" and (best := header["best"]):
            return 1, best["updates"] > 0, best["mean_return"], header["steps"]
        return 0, header["steps"]

    return max(filter(None, found), key=rank, default=None)


class RunFolder:
    """One run on disk. It still finds its files if the working folder changes.

    Attributes:
      checkpoints: the whole checkpoints, from which the run resumes.
      rescued: the weights of a run that ended when no whole checkpoint could be saved.
      history: the logged records.
    """

    def __init__(self, path: str | Path) -> None:
        self._given = Path(path).expanduser()
        self._absolute = self._given.absolute()
        self.checkpoints = Checkpoints(self._absolute / "checkpoints")
        self.rescued = Checkpoints(self.checkpoints.folder / "rescued")
        self.history = History(self._absolute)

    @property
    def path(self) -> Path:
        """The path as it was given, or the absolute path if the working folder has changed."""
        with contextlib.suppress(FileNotFoundError):
            if self._given.absolute() == self._absolute:
                return self._given
        return self._absolute

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates the folder and keeps other processes out. An unused new folder is removed."""
        leftovers = (".lock",) if os.path.lexists(self.path) else (".lock", *_OWN_NAMES)
        with files.removing_new_folders(self._absolute), self._lock():
            try:
                yield
            finally:
                if not self.checkpoints.folder.exists():
                    for name in leftovers:
                        with contextlib.suppress(OSError):
                            (self.path / name).unlink()

    def _lock(self) -> contextlib.AbstractContextManager:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return locks.acquire(self._absolute / ".lock")
        except locks.Held as held:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or use another --out.{held}"
            ) from None
        except OSError as error:
            is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
            reason = "a file is in the way" if is_blocked else error.strerror
            raise UserError(f"Cannot write to {self.path}: {reason}. Use another --out.") from error

    def read_config(self) -> dict[str, Any] | None:
        """Reads `config.json`. Returns None unless Bellmax wrote it and it is readable."""
        try:
            record = json.loads((self.path / "config.json").read_bytes())
            is_ours = "bellmax" in record["versions"] and isinstance(record["settings"], dict)
            if not (is_ours and isinstance(record["format_version"], int)):
                return None
        except (OSError, ValueError, LookupError, TypeError):
            return None
        files.check_version(record, self.path)
        return migrations.upgrade_record(record)

    def require_run(self) -> None:
        """Raises UserError unless the folder holds one run."""
        if self.read_config() or self.checkpoints.folder.is_dir():
            return
        if inner := next(iter(sorted(self.path.glob("seed-*/config.json"))), None):
            raise UserError(f"{self.path} holds several seeds. Name one, such as {inner.parent}.")
        if (self.path / "model.onnx").exists():
            raise UserError(f"{self.path} is for ONNX Runtime. Name its run, or a jax export.")
        if (self.path / SELECTION).is_file():
            picked = json.loads((self.path / SELECTION).read_bytes()).get("picked", "cql")
            raise UserError(f"{self.path} holds several runs. Name one: {self.path / picked}.")
        if any(self.path.glob(f"{VALIDATION}/trial-*")):
            raise UserError(
                f"{self.path} was stopped during validation. Run its train command again."
            )
        what = "is not a Bellmax run" if self.path.exists() else "does not exist"
        raise UserError(f"{self.path} {what}. Give the folder that training wrote to (--out).")

    def newest_with(self, part: str) -> Checkpoint | None:
        """Returns the checkpoint with the newest `weights` or the `best`, by the manifests."""
        return _choose([self.checkpoints.newest(), self.rescued.newest()], part)

    def require_with(self, part: str) -> Checkpoint:
        """Works like `newest_with`, but verifies the part, and raises UserError if none loads."""
        rescued = None
        with contextlib.suppress(UserError):
            rescued = self.rescued.scan(required=False, part=part)
        try:
            whole = self.checkpoints.require(part)
        except UserError:
            if not rescued:
                raise
            return rescued
        return _choose([whole, rescued], part) or whole

    def rescue(self, header: dict[str, Any], parts: Mapping[str, Any]) -> None:
        """Saves weights alone, unless a checkpoint already has newer ones."""
        saved = self.newest_with("weights")
        if not saved or saved.header["steps"] < header["steps"]:
            with contextlib.suppress(UserError):
                self.rescued.scan(required=False)
            self.rescued.save(header, parts, {})

    def remove_outdated_rescue(self, header: Mapping[str, Any]) -> None:
        """Removes the rescued weights if the whole checkpoint of `header` has caught up."""
        rescued, is_final = self.rescued.newest(), header["status"] == "finished"
        if rescued and (is_final or rescued.header["steps"] <= header["steps"]):
            shutil.rmtree(self.rescued.folder, ignore_errors=True)

    def read_summary(self) -> dict[str, Any] | None:
        """Reads `summary.json`, or the checkpoint's summary if that is newer or the only one.

        A run counts as finished only if nothing was logged after the step that it names.
        """
        summary: dict[str, Any] | None = None
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            written = json.loads((self.path / "summary.json").read_bytes())
            written = migrations.upgrade_summary(written)
            summary = written | {"steps": int(written["steps"]), "status": written["status"]}
        saved = self.checkpoints.newest() if summary else self.newest_with("weights")
        if saved and (not summary or saved.header["steps"] > summary["steps"]):
            summary = summary_of(saved.header)
        if summary and summary["status"] == "finished" and self.logged_steps() > summary["steps"]:
            summary["status"] = "running"
        return summary

    def read_records(self) -> list[Record]:
        """Reads `metrics.jsonl`, or the checkpoint's copy if the file is lost or damaged."""
        records: list[Record] = []
        saved = self.checkpoints.newest()  # Read this first: a live run's file is ahead of it.
        with contextlib.suppress(OSError, ValueError):
            *lines, _unfinished = self.history.path.read_bytes().split(b"\n")
            records = [json.loads(line) for line in lines]
        if saved and len(records) < saved.count_rows("log"):
            self.checkpoints.require("log").load_table("log", history := History(self.path))
            return history.records
        return records

    def logged_steps(self) -> int:
        """Returns the step count of the newest record, or 0 if none can be read."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return json.loads(last_line(self.history.path))["steps"]
        return 0

    def refuse_foreign_files(self) -> None:
        """Raises UserError if a new run would overwrite files that are not its own."""
        if any((self.path / name).exists() for name in ("dataset.json", "policy.json")):
            raise UserError(f"{self.path} holds a data set or a policy. Use another --out.")
        for name in _OWN_NAMES:
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} is not a Bellmax run, and its {name} would be overwritten. "
                    "Use another --out."
                )

    def take_over(self, finished: "RunFolder") -> None:
        """Moves another run's checkpoints here. All the other files can be rebuilt from them."""
        with files.writing(self.path):
            finished.checkpoints.folder.rename(self.checkpoints.folder)

    def write_summary(self, header: Mapping[str, Any]) -> None:
        """Writes `summary.json` from a checkpoint's header. If that fails, removes the old one."""
        path = self.path / "summary.json"
        try:
            files.replace_json(path, summary_of(header))
        except RunError:
            with contextlib.suppress(OSError):
                path.unlink()  # Readers then take the status from the checkpoint.
            raise

    def write_config(self, record: Mapping[str, Any]) -> None:
        """Writes `config.json` and `flags.txt`."""
        files.replace_json(self.path / "config.json", record)
        comments = ["To repeat this run: bellmax train --flagfile=flags.txt"]
        if (step := record.get("start", {}).get("steps")) is not None:
            comments.append(f"That needs the run of --start_from as it was at step {step:,}.")
        flagfiles.write(self.path / "flags.txt", record["settings"], comments)
