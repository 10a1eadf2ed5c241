"""Usage: bellmax predict RUN TABLE --out=FILE.csv [--flag=value ...]

Chooses an action for each row of a table. It also writes the action's value, its lead over the next
best action, and whether the logs support it. Values are calibrated on the run's held-out episodes.
"""

import collections
from collections.abc import Sequence

from bellmax.errors import UserError
from bellmax.launch.flags import CommandLine
from bellmax.launch.options import parameters
from bellmax.offline.predicting import PredictOptions, predict
from bellmax.settings.tree import walk

_SHOWN_ACTIONS = 10


def main(arguments: Sequence[str]) -> None:
    line = CommandLine(arguments, __doc__, parameters(predict, "out"))
    line.define(walk(PredictOptions()))
    out = line.read("a run and a table", positional=None).get("out")
    if len(line.positional) != 2 or out is None:
        raise UserError("Name a run, a table and a file: bellmax predict RUN new.csv --out=out.csv")
    run, table = line.positional
    found = predict(run, table, out=out, **line.given)
    print(f"{out}: {len(found['action']):,} rows")
    for action, count in collections.Counter(found["action"]).most_common(_SHOWN_ACTIONS):
        print(f"  {count:>9,}  {'(no action)' if action is None else action}")
    for reason, count in collections.Counter(filter(None, found["why_not"])).most_common():
        print(f"Not supported in {count:,} row(s): {reason}.")
