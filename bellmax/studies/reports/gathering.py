"""Finding the runs under some folders, and the method and task that each belongs to."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.settings.tree import with_former_values
from bellmax.settings.values import to_text
from bellmax.storage import studies
from bellmax.storage.folder import FOLDS, VALIDATION, RunFolder, last_line

# These settings make a task what it is. The size and the stacking of frames belong to the agent.
_RULES = ("protocol.", "env_args", "wrappers", "max_episode_steps", "eval_episode_steps")
_NOT_RULES = ("protocol.frame_size", "protocol.frame_stack")
# These change nothing that is learned.
_INCIDENTAL = (
    *("seed", "log_steps", "eval_steps", "checkpoint_", "processes", "metrics", "data"),
    *("frame_store", "deterministic", "track"),
)


class Entry(NamedTuple):
    """A run that exists or was planned. Unless it finished, `problem` says what became of it."""

    method: str
    task: str
    seed: int
    path: Path
    settings: Mapping[str, Any]
    summary: Mapping[str, Any]
    problem: str
    code: Mapping[str, str]


def gather(folders: Iterable[Path]) -> list[Entry]:
    found: dict[Path, Entry] = {}
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Name those that hold runs.")
        entries = [*_planned(folder), *_unplanned(folder)]
        if not entries:
            raise UserError(f"{folder} holds no run. Name the --out of a sweep or of training.")
        for entry in entries:
            found.setdefault(entry.path.resolve(), entry)
    entries = _name_methods(list(found.values()))
    _refuse_mixed_rules([entry for entry in entries if entry.settings])
    _refuse_repeats(entries)
    return entries


def _planned(folder: Path) -> Iterator[Entry]:
    """Those of any sweep inside the folder, and of a sweep that the folder is a part of."""
    inside = [path.parent for path in sorted(folder.rglob(studies.MANIFEST))]
    for study in (*inside, *folder.resolve().parents[:3]):
        for run in studies.read(study):
            if (study / run.folder).resolve().is_relative_to(folder.resolve()):
                entry = _read(study / run.folder, last_line(run.log(study)))
                yield entry._replace(method=run.method, task=run.env, seed=run.seed)


def _unplanned(folder: Path) -> Iterator[Entry]:
    for path in sorted(folder.rglob("config.json")):
        owner = path.parent.parent
        is_copy = owner.name == FOLDS and (owner.parent / path.name).exists()
        is_copy |= owner.name == VALIDATION and path.parent.match("trial-[0-9]*")
        if not is_copy and (entry := _read(path.parent, "")).settings:
            yield entry


def _read(path: Path, last_words: str) -> Entry:
    folder = RunFolder(path)
    record = folder.read_config() or {}
    settings: dict[str, Any] = with_former_values(Config, record["settings"]) if record else {}
    for name in (record.get("given") or {}).get("chosen", []):  # Each seed validates for itself.
        del settings[name]
    summary, problem = folder.read_summary() or {}, ""
    if summary.get("status") == "failed":
        problem = f"crashed: {summary['error']}"
    elif not settings:
        problem = f"crashed: {last_words}" if last_words else "is missing"
    elif summary.get("status") != "finished":
        problem = f"is unfinished, at step {folder.logged_steps():,}"
    task = settings.get("env") or Path(settings.get("data") or "").name
    return Entry(
        "", task, settings.get("seed", 0), path, settings, summary, problem, record.get("code", {})
    )


def _name_methods(entries: list[Entry]) -> list[Entry]:
    """Outside a sweep, a method is an agent and what sets it apart from others on its task."""
    peers = collections.defaultdict(list)
    for entry in entries:
        if not entry.method:
            peers[entry.settings["agent"], entry.task].append(entry)
    names = {}
    for (agent, _), group in peers.items():
        varied = _differences([entry.settings for entry in group])
        if len({entry.settings.get("data") for entry in group}) > 1:
            varied.append("data")
        for entry in group:
            own = [(name, entry.settings[name]) for name in varied if name in entry.settings]
            words = [f"{name.removeprefix('agent.')}={to_text(value)}" for name, value in own]
            names[entry.path] = " ".join([agent, *words])
    return [entry._replace(method=entry.method or names[entry.path]) for entry in entries]


def _differences(group: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings that differ, less those that follow from a part or a budget that does."""
    varied: list[str] = []
    for name in dict.fromkeys(name for settings in group for name in settings):
        values = {to_text(settings[name]) for settings in group if name in settings}
        incidental = name.startswith(_INCIDENTAL) and name != "data_share"
        follows = name == "schedule_steps" and ({"steps", "updates"} & set(varied))
        if len(values) > 1 and not incidental and not follows:
            varied.append(name)
    return varied


def _refuse_mixed_rules(entries: Sequence[Entry]) -> None:
    first: dict[str, Entry] = {}
    for entry in entries:
        # All Atari games are pooled under one name, so they need one protocol.
        other = first.setdefault("" if entry.settings.get("protocol") else entry.task, entry)
        for name in _differences([other.settings, entry.settings]):
            if name.startswith(_RULES) and name not in _NOT_RULES:
                a, b = (to_text(one.settings[name]) for one in (other, entry))
                raise UserError(
                    f"{other.path} and {entry.path} follow different protocols (--{name} is {a} "
                    f"and {b}), so their scores cannot be pooled. Report on them separately."
                )


def _refuse_repeats(entries: Sequence[Entry]) -> None:
    first: dict[tuple[str, str, int], Entry] = {}
    for entry in entries:
        if (other := first.setdefault(entry[:3], entry)) is not entry:
            raise UserError(
                f"{other.path} and {entry.path} are both {entry.method} on {entry.task} with seed "
                f"{entry.seed}, which must not count twice. Leave one of them out."
            )


def caveats(entries: Sequence[Entry]) -> Iterator[str]:
    """What makes the comparison of these finished runs less than fair."""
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
        for name in set(_differences(group)) & {"steps", "updates", "episodes", "eval_epsilon"}:
            values = dict.fromkeys(to_text(settings.get(name)) for settings in group)
            yield f"On {task}, --{name} is not the same for all: {', '.join(values)}."
    if early := [entry for entry in entries if entry.summary.get("stopped_by")]:
        flags = ", --".join(sorted({entry.summary["stopped_by"] for entry in early}))
        yield f"{len(early)} run(s) ended early, by --{flags}, so their budgets differ."
    if (fewest := min(map(len, cells.values()))) < 5:
        yield (
            f"Some results rest on {fewest} seed(s). With fewer than 5, bootstrap intervals are "
            "too narrow."
        )
