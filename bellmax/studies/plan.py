"""From agents, variants, grids, environments and seeds to a list of runs."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax import presets
from bellmax.config import Config
from bellmax.errors import UserError
from bellmax.presets.resolve import describe_given
from bellmax.runs import resume
from bellmax.runs.watching import stopping
from bellmax.settings import flatten
from bellmax.settings.tree import UnknownSettingError
from bellmax.settings.values import to_text
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned
from bellmax.training.tracing import trace

_MOST_RUNS = 100_000

_log = logging.getLogger("bellmax")


class Job(NamedTuple):
    """A run with its settings, and whether it is `new`, `unfinished` or `finished`."""

    run: Planned
    config: Config
    given: Mapping[str, Any]  # Which of them are the user's own.
    state: str
    edited: Sequence[str] = ()  # The plug-ins that have changed since it began.


def listed(items: Any) -> list[Any]:
    """Text is split at semicolons if it has any, so that its items may hold commas."""
    if isinstance(items, str):
        return [item.strip() for item in items.split(";" if ";" in items else ",") if item.strip()]
    return list(items) if isinstance(items, Iterable) else [items]


def jobs(
    study: Path,
    *,
    agents: Sequence[Any],
    envs: Sequence[Any],
    seeds: Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    variants: Mapping[str, Mapping[str, Any]],
    common: Mapping[str, Any],
) -> list[Job]:
    """Every run, checked against its folder. Seeds vary slowest, so early results cover all."""
    for one in ("agent", "env", "seed"):
        if one in {**common, **grid}:
            raise UserError(f"A sweep takes --{one}s in place of --{one}. Rename the flag.")
    for name, values in grid.items():
        if not values or len(set(map(repr, values))) < len(values):
            raise UserError(
                f"--grid.{name} has no values, or one twice. Separate them by commas, or by "
                "semicolons if they are lists."
            )
    if len(seeds) * math.prod(map(len, grid.values())) > _MOST_RUNS:
        raise UserError(f"This grid has over {_MOST_RUNS:,} runs for each method. Split it up.")
    cells, unused = {}, dict.fromkeys(grid, "")
    for (method, own), env, values in itertools.product(
        _methods(agents, variants).items(), envs or [None], itertools.product(*grid.values())
    ):
        point = {name: value for name, value in zip(grid, values, strict=True) if name not in own}
        given = {**common, **({"env": env} if env else {}), **own}
        try:
            config = _configure(given, point, unused)
        except UserError as error:
            raise UserError(f"{method}{f' on {env}' * bool(env)}: {error}") from error
        flat = flatten(config)
        words = [f"{n.removeprefix('agent.')}={to_text(flat.get(n, v))}" for n, v in point.items()]
        place = config.env.name if config.env else Path(str(config.data)).name
        cells[" ".join([method, *words]), place] = config, describe_given({**given, **point})
    for name, reason in unused.items():
        raise UserError(f"--grid.{name} applies to no method. {reason}".strip())
    found = [
        job_for(study, Planned.of(*cell, seed), dataclasses.replace(config, seed=seed), given)
        for seed in seeds
        for cell, (config, given) in cells.items()
    ]
    for name in {name for job in found for name in job.edited}:
        _log.warning(
            "%s has been edited since some of these runs began, and they are not trained again. "
            "To compare the new code, rename the variant or use another --out.",
            name,
        )
    return found


def trace_methods(jobs: Iterable[Job]) -> None:
    """Raises UserError if a method's first update would fail. Each is tried on one task."""
    for job in {job.run.method: job for job in jobs}.values():
        try:
            trace(job.config)
        except UserError as error:
            raise UserError(f"{job.run.method} on {job.run.env}: {error}") from error


def _configure(given: Mapping[str, Any], point: dict[str, Any], unused: dict[str, str]) -> Config:
    """Drops from a grid's `point` what this method lacks, and from `unused` what it has."""
    try:
        config = presets.configure({**given, **point})
    except UnknownSettingError as error:
        if error.name not in point:
            raise
        del point[error.name]
        if error.name in unused:
            unused[error.name] = str(error)
        return _configure(given, point, unused)
    for name in point:
        unused.pop(name, None)
    refuse_nameless(config)
    if config.env:
        config.task()
    return config


def _methods(
    agents: Sequence[Any], variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    plain = {getattr(agent, "choice_name", str(agent)): {"agent": agent} for agent in agents}
    methods = dict(plain)
    for name, changes in variants.items():
        if not name.strip() or name in plain or {"env", "seed"} & changes.keys():
            raise UserError(
                f"The variant {name!r} needs a name that no agent has, and takes the sweep's "
                "--envs and --seeds."
            )
        if {"agent", "preset"} & changes.keys():
            methods[name] = dict(changes)
        elif not plain:
            raise UserError(f"The variant {name!r} has no agent. Give it --agent, or add --agents.")
        else:
            methods |= {f"{base}+{name}": own | dict(changes) for base, own in plain.items()}
    if not methods:
        raise UserError("Choose what to train, such as --agents=dqn,iqn.")
    return methods


def refuse_nameless(config: Config) -> None:
    """Raises for code of the user's that another process could not import."""
    for name, value in flatten(config).items():
        if name != "data" and isinstance(value, str) and ("__main__:" in value or "<" in value):
            raise UserError(
                f"Each run has a process of its own, which cannot import {value}. Put it at the "
                "top level of a file, and give it as module:Name."
            )


def job_for(study: Path, run: Planned, config: Config, given: Mapping[str, Any]) -> Job:
    """One run, checked against its folder."""
    if config.start_from:  # In full, as any worker can find it, and as the run will record it.
        source = Path(config.start_from).expanduser().resolve()
        config = dataclasses.replace(config, start_from=str(source))
    folder = RunFolder(study / run.folder)
    if not (saved := folder.read_config()):
        return Job(run, config, given, "new")
    cure = "Rename the variant, or use another --out."
    config = resume.continue_with(config, saved, folder.path, given=given, cure=cure)
    done = stopping.is_finished(config, folder.read_summary() or {})
    edited = resume.edited(saved.get("code", {}), resume.own_code(config))
    return Job(run, config, given, "finished" if done else "unfinished", edited)
