"""`bellmax sweep`."""

import json
import shlex
from collections.abc import Sequence

from bellmax.errors import RunError, UserError
from bellmax.hardware import device
from bellmax.launch import flagfile
from bellmax.launch.flags import CommandLine, as_settings, option
from bellmax.launch.train import DEVICE, JSON, PROGRESS
from bellmax.settings.base import fields
from bellmax.settings.tree import walk
from bellmax.studies.sweeping import SweepOptions, sweep

_USAGE = """
    Usage: bellmax sweep --agents=A,B --envs=ID,ID --seeds=0-4 --out=FOLDER [--flag=value ...]

    Trains every method on every environment with every seed. The same command again skips what
    has finished, and continues the rest. Any flag of `bellmax train` applies to all runs.

      --grid.SETTING=1,3,5
          Runs each method that has the setting with each value. Semicolons separate lists.
      --variant.NAME='--flag=value ...'
          One more method: a change to each of --agents, or with its own --agent a new one.
"""
_OPTIONS = (
    option("agents", "", "Agents, with commas."),
    option("envs", "", "Environments, with commas."),
    option("seeds", "0", "Which seeds, such as 0-4 or 0,3,7."),
    DEVICE,
    PROGRESS,
)


def main(arguments: Sequence[str]) -> None:
    device.keep_to_the_cpu()  # Looking at an environment may start JAX.
    line = CommandLine(arguments)
    out = option("out", None, "The folder of the sweep.")
    line.define([*_OPTIONS, out, *walk(SweepOptions()), JSON])
    settings = line.take_the_rest()
    line.refuse_the_rest()
    if not line.read(_USAGE, subject=None):
        return
    for name in settings.keys() & {"dry-run", "grid", "variant", "variants"}:
        form = {"d": "--dry_run", "g": "--grid.SETTING=1,2", "v": "--variant.NAME='--flag=value'"}
        raise UserError(f"There is no flag --{name}. Write {form[name[0]]}.")
    grid, variants = (
        {n.removeprefix(start): settings.pop(n) for n in list(settings) if n.startswith(start)}
        for start in ("grid.", "variant.")
    )
    names = [*(entry.name for entry in _OPTIONS), *fields(SweepOptions)]
    runs = sweep(
        out=line.take_out(),
        grid=grid,
        variants={name: _parse(name, text) for name, text in variants.items()},
        settings=settings,
        **{name: line.take(name) for name in names},
    )
    if line.take("json"):
        print(json.dumps(runs))
    else:
        for run in runs:
            print(f"{run['status']:<12}{run['path']}  {run.get('error', '')}".rstrip())
    if failed := sum(run["status"] == "failed" for run in runs):
        raise RunError(
            f"{failed} of {len(runs)} run(s) failed. Each has a log beside its folder. The same "
            "command tries them again."
        )


def _parse(name: str, text: str) -> dict[str, str]:
    try:
        return as_settings(flagfile.expand(shlex.split(text)))
    except ValueError as error:
        raise UserError(f"In --variant.{name}: {error}") from error
