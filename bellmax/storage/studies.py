"""A sweep's list of the runs that should exist."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bellmax.errors import UserError, describe
from bellmax.storage import files

FORMAT_VERSION = 1
MANIFEST = "sweep.json"


class Planned(NamedTuple):
    """One run. Its `folder` is relative to the sweep's."""

    method: str
    env: str
    seed: int
    folder: str

    @classmethod
    def of(cls, method: str, env: str, seed: int) -> "Planned":
        return cls(method, env, seed, f"{_file_name(method)}/{_file_name(env)}/seed-{seed}")

    @property
    def title(self) -> str:
        return f"{self.method} on {self.env}, seed {self.seed}"

    def log(self, study: Path) -> Path:
        """What the run has printed. Its last line says why it failed."""
        return study / f"{self.folder}.log"


def _file_name(text: str) -> str:
    """Harmless on any system. A hash keeps apart the names that lose characters."""
    plain = re.sub(r"[/: ]", "-", text)
    safe = re.sub(r"[^A-Za-z0-9_+=,.-]", "_", plain).strip(".-=+")[:80]
    if safe == plain != MANIFEST:
        return safe
    return f"{safe or '_'}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}"


def read(study: Path) -> list[Planned]:
    if not (path := study / MANIFEST).is_file():
        return []
    try:
        record = json.loads(path.read_bytes())
        files.check_version(record, study, FORMAT_VERSION)
        return [Planned(**run) for run in record["runs"]]
    except UserError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({describe(error)}). Remove it and run the sweep again, which "
            "keeps the runs."
        ) from error


def merged(study: Path, runs: Iterable[Planned]) -> list[Planned]:
    """The runs that earlier sweeps into `study` planned, and then the new ones."""
    by_folder: dict[str, Planned] = {}
    for run in (*read(study), *runs):
        if (other := by_folder.setdefault(run.folder.casefold(), run)) != run:
            raise UserError(f"{run.title} and {other.title} would share a folder. Rename one.")
    return list(by_folder.values())


def write(study: Path, runs: Iterable[Planned]) -> None:
    record = {"format_version": FORMAT_VERSION, "runs": [run._asdict() for run in runs]}
    files.replace_json(study / MANIFEST, record)
