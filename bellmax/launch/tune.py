"""`bellmax tune`."""

import json
import shlex
from collections.abc import Sequence

from bellmax.errors import RunError, UserError
from bellmax.hardware import device
from bellmax.launch.flags import CommandLine, option
from bellmax.launch.train import DEVICE, JSON, PROGRESS
from bellmax.settings.base import fields
from bellmax.settings.tree import walk
from bellmax.settings.values import to_text
from bellmax.studies.tuning import CONFIRM_SEEDS, SEEDS, TuneOptions, tune

_USAGE = """
    Usage: bellmax tune --agent=NAME --env=ID --trials=30 --out=FOLDER [--flag=value ...]

    Searches for the settings with the highest final return, and tests them on fresh seeds. The same
    command again continues, and --trials may grow. Any flag of `bellmax train` applies to all
    trials, and keeps its setting out of the usual space.

      --search.SETTING=0.9..0.999, log:1e-5..1e-2 or 1,3,5
          A space of your own: a range, a range on a log scale, or choices.
      --start.SETTING=VALUE
          A searched setting's value in trial 0, which the winner is compared with.
"""
_OPTIONS = (
    option("seeds", SEEDS, "Which seeds each trial trains on, such as 100-102."),
    option("confirm_seeds", CONFIRM_SEEDS, "Other seeds, for the winner and the starting point."),
    DEVICE,
    PROGRESS,
)
_FORMS = {"search": "--search.SETTING=1..9", "start": "--start.SETTING=1", "dry-run": "--dry_run"}


def main(arguments: Sequence[str]) -> None:
    device.keep_to_the_cpu()  # Looking at an environment may start JAX.
    line = CommandLine(arguments)
    out = option("out", None, "The folder of the search.")
    line.define([*_OPTIONS, out, *walk(TuneOptions()), JSON])
    settings = line.take_the_rest()
    line.refuse_the_rest()
    if not line.read(_USAGE, subject=None):
        return
    for name in settings.keys() & _FORMS.keys():
        raise UserError(f"There is no flag --{name}. Write {_FORMS[name]}.")
    if not any(argument.split("=")[0] == "--seed" for argument in arguments):
        settings.pop("seed", None)  # Every run's flagfile has one.
    search, start = (
        {n.removeprefix(prefix): settings.pop(n) for n in list(settings) if n.startswith(prefix)}
        for prefix in ("search.", "start.")
    )
    names = [*(entry.name for entry in _OPTIONS), *fields(TuneOptions)]
    options = {name: line.take(name) for name in names}
    result = tune(out=line.take_out(), search=search, start=start, settings=settings, **options)
    if line.take("json"):
        print(json.dumps(result))
    elif options["dry_run"]:
        _print_flags(result["space"], "search.")
        _print_flags(result["start"], "start.")
    else:
        print(f"Trial {result['winner']} won, of {len(result['trials'])}:")
        _print_flags(result["values"], "")
        print(result["summary"])
        print(f"To train it: bellmax train {shlex.quote('--flagfile=' + result['flagfile'])}")
        print(f"The plots: {result['page']}")
    fresh = [run for runs in result.get("confirmation", {}).values() for run in runs]
    if lost := [one for one in (*result.get("trials", ()), *fresh) if one["retry"]]:
        raise RunError(
            f"{len(lost)} run(s) ended early, and the same command tries them again. "
            f"{lost[0]['error']}"
        )


def _print_flags(values: dict, prefix: str) -> None:
    for name, value in values.items():
        print(f"  {shlex.quote(f'--{prefix}{name}={to_text(value)}')}")
