"""`bellmax select`."""

import json
from collections.abc import Sequence

from bellmax.errors import UserError
from bellmax.launch.flags import CommandLine, option
from bellmax.launch.ope import print_results
from bellmax.launch.train import JSON, PROGRESS
from bellmax.offline.selection import AGENTS, FOLDS, select

_USAGE = """
    Usage: bellmax select --data=FOLDER --out=FOLDER [--flag=value ...]

    Trains a few agents on logs, and picks the best of them and of the single actions, as `ope`
    would. If nothing beats the logs, it picks their clone. The same command again continues. Any
    flag of `bellmax train` applies to every agent that has it.
"""
_OPTIONS = (
    option("data", None, "The data set."),
    option("out", None, "A folder for the runs and the page."),
    option("agents", AGENTS, "The agents to try, beside the clone."),
    option("folds", str(FOLDS), "As in `ope`; none is quicker, and less sure."),
    PROGRESS,
    JSON,
)


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments)
    line.define(_OPTIONS)
    settings = line.take_the_rest()
    line.refuse_the_rest()
    if not line.read(_USAGE, subject=None):
        return
    if (data := line.take("data")) is None:
        raise UserError("Name the logs, with --data=FOLDER.")
    folds = line.given.pop("folds", FOLDS)
    options = {name: line.take(name) for name in ("agents", "progress")}
    result = select(data, out=line.take_out(), folds=folds, settings=settings, **options)
    if line.take("json"):
        print(json.dumps(result))
        return
    print_results(result)
    print(f"\n{result['advice']}\nIts run: {result['run']}\nThe page: {result['page']}")
