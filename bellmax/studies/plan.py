"""Turns a sweep's agents, variants, grid, environments and seeds into a list of jobs."""

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import UserError
from bellmax.presets.resolve import describe_given
from bellmax.settings import Part, flatten
from bellmax.settings.values import to_text
from bellmax.spaces import limits
from bellmax.storage.studies import Planned, read_sweep
from bellmax.studies.jobs import Job, configure, make_job

_log = logging.getLogger("bellmax")


def list_methods(
    agents: Sequence[Any], variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Returns the settings of each method, by its name."""
    plain = {}
    for agent in agents:
        is_part = issubclass(agent if isinstance(agent, type) else type(agent), Part)
        plain[agent.choice_name if is_part else str(agent)] = {"agent": agent}
    methods = dict(plain)
    for name, changes in variants.items():
        if not name.strip() or name in plain or {"env", "seed"} & changes.keys():
            raise UserError(
                f"The variant {name!r} needs a name that no agent has, and cannot set --env or "
                "--seed."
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


def list_jobs(
    study: Path,
    methods: Mapping[str, Mapping[str, Any]],
    envs: Sequence[Any],
    seeds: Sequence[int],
    grid: Mapping[str, Sequence[Any]],
    common: Mapping[str, Any],
) -> list[Job]:
    """Lists every run. All runs of one seed come first, so early results cover every method."""
    count = len(methods) * (len(envs) or 1) * len(seeds) * math.prod(map(len, grid.values()))
    advice = "Give fewer --grid values, --seeds, --envs or --agents, or split it up."
    limits.require_within(count, limits.MOST_RUNS, "This sweep has {} runs", advice)
    _check_grid(grid, common)
    cells, used, skipped = {}, set[str](), dict[str, str]()
    for method, env, values in itertools.product(
        methods, envs or [None], itertools.product(*grid.values())
    ):
        given = {**common, **({"env": env} if env else {}), **methods[method]}
        point = {n: v for n, v in zip(grid, values, strict=True) if n not in methods[method]}
        try:
            config, absent = configure(given, point)
            if config.env:
                config.task()  # Checks that the environment exists.
        except UserError as error:
            where = f"{method} on {env}" if env else method
            raise UserError(f"{where}: {error}") from error
        point = {name: value for name, value in point.items() if name not in absent}
        used |= point.keys()
        skipped |= absent
        flat = flatten(config)
        words = [f"{n.removeprefix('agent.')}={to_text(flat.get(n, v))}" for n, v in point.items()]
        task = config.env.name if config.env else Path(str(config.data)).name
        cells[" ".join([method, *words]), task] = config, describe_given(given | point)
    for name in sorted(grid.keys() - used):
        raise UserError(f"--grid.{name} applies to no method. {skipped.get(name, '')}".strip())
    # A run keeps its folder, even if a setting in its method's name has been renamed since.
    earlier = {(run.method, run.env, run.seed): run for run in read_sweep(study)}
    jobs = []
    for seed, (method, task) in itertools.product(seeds, cells):
        run = earlier.get((method, task, seed)) or Planned.of(method, task, seed)
        jobs.append(make_job(study, run, *cells[method, task]))
    for name in {name for job in jobs for name in job.edited}:
        _log.warning(
            f"{name} has been edited since some of these runs began, and they are not trained "
            "again. To compare the new code, rename the variant or use another --out."
        )
    return jobs


def _check_grid(grid: Mapping[str, Sequence[Any]], common: Mapping[str, Any]) -> None:
    for name in ("agent", "env", "seed"):
        if name in common or name in grid:
            raise UserError(f"A sweep takes --{name}s in place of --{name}. Rename the flag.")
    for name, values in grid.items():
        if not values or len(set(map(repr, values))) < len(values):
            raise UserError(
                f"--grid.{name} has no values, or repeats one. Separate values by commas, or by "
                "semicolons if they are lists."
            )
