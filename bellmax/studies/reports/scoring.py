"""Gives each run a score, and each task the range by which its scores are normalised."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bellmax.envs import human_normalized
from bellmax.envs.atari import is_usual_game
from bellmax.errors import UserError
from bellmax.studies.arguments import checked
from bellmax.studies.reports.gathering import Entry

SCORES = {
    "final": "A run's score is its mean return in the evaluation at the end of training.",
    "training": "A run's score is its mean training return over the last tenth of its steps.",
    "best": "A run's score is its BEST evaluation. Picking it by that result makes it optimistic.",
}
HUMAN = "random and human play"
OBSERVED = "the worst score or logged training return, and the best score"


class Range(NamedTuple):
    """The returns that count as 0 and as 1 on a task, and where they come from."""

    low: float
    high: float
    source: str


def score_of(run: Entry, kind: str) -> float | None:
    """Returns one of a finished run's `SCORES`, or None if the run did not log it."""
    if kind == "training":
        steps, returns = run.series("return")
        episodes = np.diff(np.interp(steps, *run.series("episodes")), prepend=0)
        late = steps > 0.9 * run.summary["steps"]
        return float(np.average(returns[late], weights=episodes[late])) if late.any() else None
    _, returns = run.series("eval/return")
    if not len(returns):
        return None
    return float(returns.max() if kind == "best" else returns[-1])


def parse_ranges(ranges: Mapping[str, Sequence[float]] | str) -> dict[str, Range]:
    """Checks the ranges that the user gave."""
    parsed = {}
    for task, ends in checked("ranges", ranges, dict).items():
        are_numbers = isinstance(ends, list) and all(isinstance(x, int | float) for x in ends)
        if not (are_numbers and len(ends) == 2 and -np.inf < ends[0] < ends[1] < np.inf):
            raise UserError(f"--ranges gives {task} {ends}. Give a return and then a higher one.")
        parsed[task] = Range(ends[0], ends[1], "given")
    return parsed


def default_range(runs: Sequence[Entry]) -> Range:
    """Returns the range of the runs' task: the human range on Atari, or else the observed one."""
    task, settings = runs[0].task, runs[0].settings
    if (settings.get("protocol") or "ALE/" in task) and is_usual_game(settings.get("env_args", {})):
        zero, one = human_normalized(task, 0), human_normalized(task, 1)
        if zero is not None and one is not None:
            return Range(-zero / (one - zero), (1 - zero) / (one - zero), HUMAN)
    scores = [run.score for run in runs if run.score is not None]
    low = float(np.concatenate([scores, *(run.series("return")[1] for run in runs)]).min())
    high = max(scores)
    return Range(low if low < high else high - 1, high, OBSERVED)
