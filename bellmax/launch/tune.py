"""Usage: bellmax tune --agent=NAME --env=ID --trials=30 --out=FOLDER [--flag=value ...]

Searches for the hyperparameters with the best final return, and tests them on fresh seeds. Running
the same command again continues the search, and --trials may grow. Any flag of `bellmax train`
applies to all trials, and removes its setting from the default search space.

  --search.SETTING=0.9..0.999, log:1e-5..1e-2 or 1,3,5
      Defines your own search space: a range, a range on a log scale, or choices.
  --start.SETTING=VALUE
      Sets a searched hyperparameter in trial 0, which the winner is compared with.
"""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from bellmax.errors import RunError
from bellmax.hardware import device
from bellmax.launch.flags import CommandLine, take_group
from bellmax.launch.options import JSON, parameters
from bellmax.settings.values import to_text
from bellmax.studies.tuning import tune


def main(arguments: Sequence[str]) -> None:
    device.keep_to_the_cpu()  # Looking at an environment may start JAX.
    line = CommandLine(arguments, __doc__, parameters(tune), [JSON])
    settings = line.take_unknown()
    if not line.is_seed_typed:
        settings.pop("seed", None)  # Every run's flagfile has a --seed.
    search = take_group(settings, "search", "SETTING=1..9")
    start = take_group(settings, "start", "SETTING=1")
    result = tune(search=search, start=start, settings=settings, **line.read(positional=0))
    line.print_result(result, _print)
    fresh = [run for runs in result.get("confirmation", {}).values() for run in runs]
    if lost := [one for one in (*result.get("trials", ()), *fresh) if one["retry"]]:
        raise RunError(
            f"{len(lost)} run(s) ended early, and the same command tries them again. "
            f"{lost[0]['error']}"
        )


def _print(result: Mapping[str, Any]) -> None:
    if "winner" not in result:  # This was a dry run.
        _print_flags(result["space"], "search.")
        _print_flags(result["start"], "start.")
        return
    print(f"Trial {result['winner']} is the best of {len(result['trials'])}:")
    _print_flags(result["values"], "")
    print(result["summary"])
    print(f"To train it: bellmax train {shlex.quote('--flagfile=' + result['flagfile'])}")
    print(f"The plots: {result['page']}")


def _print_flags(values: Mapping[str, Any], prefix: str) -> None:
    for name, value in values.items():
        print(f"  {shlex.quote(f'--{prefix}{name}={to_text(value)}')}")
