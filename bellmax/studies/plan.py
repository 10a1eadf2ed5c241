"""From agents, variants, grids, environments and seeds to a list of runs."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bellmax import presets
from bellmax.errors import UserError
from bellmax.settings import flatten
from bellmax.settings.values import to_text
from bellmax.storage.folder import RunFolder
from bellmax.storage.studies import Planned
from bellmax.training import Config, resume

_MOST_RUNS = 100_000


class Job(NamedTuple):
    """A run with its settings, and whether it is `new`, `unfinished` or `finished`."""

    run: Planned
    config: Config
    state: str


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
    cells = {}
    for (method, own), env in itertools.product(_methods(agents, variants, grid), envs or [None]):
        try:
            config = presets.configure({**common, **({"env": env} if env else {}), **own})
            _refuse_nameless(config)
            if config.env:
                config.task()
        except UserError as error:
            raise UserError(f"{method}{f' on {env}' * bool(env)}: {error}") from error
        cells[method, config.env.name if config.env else Path(str(config.data)).name] = config
        if len(cells) * len(seeds) > _MOST_RUNS:
            raise UserError(f"This sweep has over {_MOST_RUNS:,} runs. Split it up.")
    return [
        _job(study, Planned.of(*cell, seed), dataclasses.replace(config, seed=seed))
        for seed in seeds
        for cell, config in cells.items()
    ]


def _methods(
    agents: Sequence[Any],
    variants: Mapping[str, Mapping[str, Any]],
    grid: Mapping[str, Sequence[Any]],
) -> Iterator[tuple[str, dict[str, Any]]]:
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
    if empty := [name for name, values in grid.items() if not values]:
        raise UserError(f"--grid.{empty[0]} has no values. List some, with commas.")
    for (method, own), values in itertools.product(
        methods.items(), itertools.product(*grid.values())
    ):
        point = dict(zip(grid, values, strict=True))
        words = [f"{name.removeprefix('agent.')}={_text(value)}" for name, value in point.items()]
        yield " ".join([method, *words]), own | point


def _text(value: Any) -> str:
    return to_text(json.loads(json.dumps(value, default=str)))


def _refuse_nameless(config: Config) -> None:
    for name, value in flatten(config).items():
        if name != "data" and isinstance(value, str) and ("__main__:" in value or "<" in value):
            raise UserError(
                f"Each run has a process of its own, which cannot import {value}. Put it at the "
                "top level of a file, and give it as module:Name."
            )


def _job(study: Path, run: Planned, config: Config) -> Job:
    folder = RunFolder(study / run.folder)
    if not (saved := folder.read_config()):
        return Job(run, config, "new")
    resume.continue_with(config, saved, folder.path)
    done = resume.is_finished(config, folder.read_summary() or {})
    return Job(run, config, "finished" if done else "unfinished")
