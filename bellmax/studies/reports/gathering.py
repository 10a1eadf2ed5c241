"""Finds the runs under some folders, and the method and task that each belongs to."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.config import Config, names_with_role
from bellmax.errors import UserError
from bellmax.settings.tree import with_former_values
from bellmax.settings.values import to_text
from bellmax.storage import studies
from bellmax.storage.folder import FOLDS, VALIDATION, RunFolder, last_line

_BUDGETS = set(names_with_role("budget"))
# Scores can be pooled only if these settings agree. How observations are presented may differ.
_RULES = {*names_with_role("task"), "eval_episode_steps"} - {"env"}
_PRESENTATION = ("frame_size", "frame_stack", "pictures", "masks")
# Runs that differ only in these settings belong to the same method.
_INCIDENTAL = {"seed", "data", *names_with_role("reporting", "hardware")}
_INCIDENTAL -= {"eval_episodes", "matmul_precision"}  # These two change the scores.


@dataclasses.dataclass
class Entry:
    """A run that exists or was planned. If it has no `score`, its `problem` says why."""

    method: str
    task: str
    seed: int
    path: Path
    settings: Mapping[str, Any]
    summary: Mapping[str, Any]
    code: Mapping[str, str]
    problem: str = ""
    records: Sequence[Mapping[str, Any]] = ()
    score: float | None = None

    def series(self, name: str) -> np.ndarray:
        """Returns the steps and the values of a logged metric, [2, records]."""
        return np.array([(r["steps"], r[name]) for r in self.records if name in r]).reshape(-1, 2).T


def gather(folders: Iterable[Path]) -> list[Entry]:
    """Reads all runs in the folders. Raises UserError if they cannot be compared."""
    found: dict[Path, Entry] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name those that hold runs.")
        planned = dict(_planned(folder))
        if not (paths := dict.fromkeys([*planned, *_run_folders(folder)])):
            raise UserError(f"{folder} holds no run. Name the --out of a sweep or of training.")
        for path in paths:
            if path.resolve() not in found:
                found[path.resolve()] = _read(path, planned.get(path))
    entries = list(found.values())
    _name_methods([entry for entry in entries if not entry.method])
    _refuse_mixed_rules([entry for entry in entries if entry.settings])
    _refuse_repeats(entries)
    return entries


def _planned(folder: Path) -> Iterator[tuple[Path, studies.Planned]]:
    """Lists the runs in the folder that a sweep planned, whether it lies inside or around it."""
    inside = [path.parent for path in sorted(folder.rglob(studies.MANIFEST))]
    for study in (*inside, *folder.resolve().parents[:3]):
        for run in studies.read_sweep(study):
            if (study / run.folder).resolve().is_relative_to(folder.resolve()):
                yield study / run.folder, run


def _run_folders(folder: Path) -> Iterator[Path]:
    """Lists the runs in the folder, except the copies that offline validation and `ope` train."""
    for path in sorted(folder.rglob("config.json")):
        owner = path.parent.parent
        is_copy = owner.name == FOLDS and (owner.parent / path.name).exists()
        is_copy |= owner.name == VALIDATION and path.parent.match("trial-[0-9]*")
        if not is_copy and RunFolder(path.parent).read_config():
            yield path.parent


def _read(path: Path, planned: studies.Planned | None) -> Entry:
    folder = RunFolder(path)
    record, summary = folder.read_config() or {}, folder.read_summary() or {}
    settings: dict[str, Any] = with_former_values(Config, record["settings"]) if record else {}
    for name in (record.get("given") or {}).get("chosen", []):  # Validation chose it per seed.
        del settings[name]
    if planned:
        method, task, seed = planned.method, planned.env, planned.seed
    else:
        method, seed = "", settings["seed"]
        task = settings.get("env") or Path(settings["data"]).name
    entry = Entry(method, task, seed, path, settings, summary, record.get("code", {}))
    if summary.get("status") == "failed":
        entry.problem = f"crashed: {summary['error']}"
    elif not settings:
        error = last_line(path.with_suffix(".log"))
        entry.problem = f"crashed: {error}" if error else "is missing"
    elif summary.get("status") != "finished":
        entry.problem = f"is unfinished, at step {folder.logged_steps():,}"
    else:
        entry.records = folder.read_records()
        reached_end = entry.records and entry.records[-1]["steps"] == summary["steps"]
        has_evaluation = summary["steps"] in entry.series("eval/return")[0]
        if not reached_end or (not has_evaluation and summary["evaluation"]):
            entry.problem = "has lost part of its log, and its checkpoints"
    return entry


def _name_methods(entries: Iterable[Entry]) -> None:
    """Names each method by its agent and the settings that differ among that agent's runs."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[entry.settings["agent"], entry.task].append(entry)
    for (agent, _), group in groups.items():
        varied = _differences([entry.settings for entry in group])
        if len({entry.settings.get("data") for entry in group}) > 1:
            varied.append("data")
        for entry in group:
            own = [(name, entry.settings[name]) for name in varied if name in entry.settings]
            words = [f"{name.removeprefix('agent.')}={to_text(value)}" for name, value in own]
            entry.method = " ".join([agent, *words])


def _differences(group: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lists the settings that differ, except those that only follow from another difference."""
    varied: list[str] = []
    for name in dict.fromkeys(name for settings in group for name in settings):
        values = {to_text(settings[name]) for settings in group if name in settings}
        incidental = name.split(".")[0] in _INCIDENTAL
        follows = name == "schedule_steps" and _BUDGETS.intersection(varied)
        if len(values) > 1 and not incidental and not follows:
            varied.append(name)
    return varied


def _refuse_mixed_rules(entries: Sequence[Entry]) -> None:
    first: dict[str, Entry] = {}
    for entry in entries:
        # All Atari games are pooled under one name, so they need one protocol.
        other = first.setdefault("" if entry.settings.get("protocol") else entry.task, entry)
        for name in _differences([other.settings, entry.settings]):
            if name.split(".")[0] in _RULES and name.split(".")[-1] not in _PRESENTATION:
                a, b = (to_text(one.settings[name]) for one in (other, entry))
                raise UserError(
                    f"{other.path} and {entry.path} follow different protocols (--{name} is {a} "
                    f"and {b}), so their scores cannot be pooled. Report on them separately."
                )


def _refuse_repeats(entries: Sequence[Entry]) -> None:
    first: dict[tuple[str, str, int], Entry] = {}
    for entry in entries:
        if (other := first.setdefault((entry.method, entry.task, entry.seed), entry)) is not entry:
            raise UserError(
                f"{other.path} and {entry.path} are both {entry.method} on {entry.task} with seed "
                f"{entry.seed}, which must not count twice. Leave one of them out."
            )


def caveats(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields a note on each thing that makes the comparison of these finished runs unfair."""
    cells, tasks = collections.defaultdict(list), collections.defaultdict(list)
    for entry in entries:
        cells[entry.method, entry.task].append(entry.settings)
        tasks[entry.task].append(entry.settings)
    for (method, task), group in cells.items():
        if varied := _differences(group):
            yield f"The seeds of {method} on {task} differ in --{', --'.join(varied[:4])}."
    for name in sorted({name for entry in entries for name in entry.code}):
        if len({entry.code[name] for entry in entries if name in entry.code}) > 1:
            yield f"{name} was edited between runs, so they did not all use the same code."
    for task, group in tasks.items():
        for name in sorted({*_BUDGETS, "eval_epsilon"}.intersection(_differences(group))):
            values = dict.fromkeys(to_text(settings.get(name)) for settings in group)
            yield f"On {task}, --{name} is not the same for all: {', '.join(values)}."
    if early := [entry for entry in entries if entry.summary.get("stopped_by")]:
        flags = ", --".join(sorted({entry.summary["stopped_by"] for entry in early}))
        yield f"{len(early)} run(s) ended early, by --{flags}, so their budgets differ."
    if (fewest := min(map(len, cells.values()))) < 5:
        yield (
            f"Some results have only {fewest} seed(s). With fewer than 5, bootstrap intervals are "
            "too narrow."
        )
