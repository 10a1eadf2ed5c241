"""Usage: bellmax select --data=FOLDER --out=FOLDER [--flag=value ...]

Trains a few agents on logs, and uses off-policy evaluation to pick the best agent or single action.
If nothing beats the logs, it picks a behaviour clone of them. Running the same command again
continues. Any flag of `bellmax train` applies to every agent that has it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from bellmax.launch.flags import CommandLine
from bellmax.launch.ope import print_results
from bellmax.launch.options import JSON, parameters
from bellmax.offline.selection import select


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments, __doc__, parameters(select, "data"), parameters(select), [JSON])
    settings = line.take_unknown()
    line.print_result(select(settings=settings, **line.read(positional=0)), _print)


def _print(result: Mapping[str, Any]) -> None:
    print_results(result)
    print(f"\n{result['advice']}\nIts run: {result['run']}\nThe page: {result['page']}")
