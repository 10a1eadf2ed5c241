"""Usage: bellmax sweep --agents=A,B --envs=ID,ID --seeds=0-4 --out=FOLDER [--flag=value ...]

Trains every method on every environment with every seed. Running the same command again skips the
finished runs, and resumes the rest. Any flag of `bellmax train` applies to all runs.

  --grid.SETTING=1,3,5
      Runs each method that has this setting with each value. Semicolons separate lists.
  --variant.NAME='--flag=value ...'
      Adds a method: a change to each of --agents or, if it has its own --agent, a new one.
"""

import shlex
from collections.abc import Mapping, Sequence

from bellmax.errors import RunError, UserError
from bellmax.hardware import device
from bellmax.launch.flagfiles import expand_flagfiles
from bellmax.launch.flags import CommandLine, as_settings, take_group
from bellmax.launch.options import JSON, parameters
from bellmax.studies.sweeping import sweep


def main(arguments: Sequence[str]) -> None:
    device.keep_to_the_cpu()  # Looking at an environment may start JAX.
    own = [*parameters(sweep, "agents", "envs"), *parameters(sweep), JSON]
    line = CommandLine(arguments, __doc__, own)
    settings = line.take_unknown()
    grid = take_group(settings, "grid", "SETTING=1,2")
    texts = take_group(settings, "variant", "NAME='--flag=value'")
    variants = {name: _parse_variant(name, text) for name, text in texts.items()}
    runs = sweep(grid=grid, variants=variants, settings=settings, **line.read(positional=0))
    line.print_result(runs, _print)
    if failed := sum(run["status"] == "failed" for run in runs):
        raise RunError(
            f"{failed} of {len(runs)} run(s) failed. Each has a log beside its folder. The same "
            "command tries them again."
        )


def _parse_variant(name: str, text: str) -> dict[str, str]:
    try:
        return as_settings(expand_flagfiles(shlex.split(text)))
    except ValueError as error:
        raise UserError(f"In --variant.{name}: {error}") from error


def _print(runs: Sequence[Mapping[str, str]]) -> None:
    for run in runs:
        print(f"{run['status']:<12}{run['path']}  {run.get('error', '')}".rstrip())
