"""From runs to scores, curves and estimates."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from bellmax.envs import human_normalized
from bellmax.envs.atari import is_usual_game
from bellmax.errors import UserError, suggest
from bellmax.runs.reading import Run
from bellmax.settings import Settings, setting
from bellmax.studies.reports import gathering, statistics
from bellmax.studies.reports.gathering import Entry
from bellmax.studies.reports.statistics import Estimate

AGGREGATES = {
    "Interquartile mean": statistics.interquartile_mean,
    "Median": statistics.median,
    "Mean": statistics.mean,
    "Optimality gap": statistics.optimality_gap,
}
SCORES = {
    "final": "A run's score is its mean return in the evaluation at the end of training.",
    "training": "A run's score is its mean training return over the last tenth of its steps.",
    "best": "A run's score is its BEST evaluation. Picking it by that result makes it optimistic.",
}
_FROM_RUNS = "the worst score or logged training return, and the best score"
_CURVE_POINTS, _PROFILE_POINTS = 50, 101
_BAND_RESAMPLES = 2_000  # The most for a band, whose every point takes as long as a statistic.


class ReportOptions(Settings):
    """How runs are compared. Each field is also a flag of `bellmax report`."""

    score: Literal["final", "training", "best"] = setting(
        "final", "A run's last evaluation, its last training returns, or its best evaluation."
    )
    baseline: str | None = setting(None, "The method to compare the others with; none pairs all.")
    ranges: dict = setting({}, 'The returns that count as 0 and 1, as {"CartPole-v1": [0, 500]}.')
    resamples: int = setting(10_000, "Bootstrap resamples.", at_least=100, at_most=1_000_000)

    def check(self) -> None:
        for task, ends in self.ranges.items():
            numbers = isinstance(ends, list) and all(isinstance(x, int | float) for x in ends)
            if not (numbers and len(ends) == 2 and -np.inf < ends[0] < ends[1] < np.inf):
                raise UserError(
                    f"--ranges gives {task} {ends}. Give a return and then a higher one."
                )


class Comparison:
    """Methods on tasks. Estimates that pool tasks use only those that every method has.

    Attributes:
      entries: every run, including those with a `problem`.
      scores: each usable run's, by its path.
      returns: the scores of each (method, task).
      ranges: the returns of each task that count as 0 and 1, and where they come from.
      shared: the tasks that are pooled.
      notes: what a reader must know: runs that were left out, and unequal terms.
    """

    def __init__(self, entries: Sequence[Entry], options: ReportOptions) -> None:
        self.options, self.entries, self.scores = options, [], {}
        self._estimate = functools.partial(statistics.estimate, resamples=options.resamples)
        self._records = {e.path: Run(e.path).metrics for e in entries if not e.problem}
        self._cells: dict[tuple[str, str], list[Entry]] = {}
        for entry in entries:
            records = self._records.get(entry.path)
            if not entry.problem and not _is_whole(records or [], entry.summary):
                entry = entry._replace(problem="has lost some of its log, and its checkpoints")
            if not entry.problem and (score := self._score(entry)) is not None:
                self.scores[entry.path] = score
                self._cells.setdefault(entry[:2], []).append(entry)
            elif not entry.problem:
                other = "final" if options.score == "training" else "training"
                entry = entry._replace(problem=f"has no such score; try --score={other}")
            self.entries.append(entry)
        self.notes = [
            f"Left out: {e.method} on {e.task}, seed {e.seed}, {e.problem.rstrip('.')}."
            for e in self.entries
            if e.problem
        ]
        if not self._cells:
            raise UserError(f"No run has a score yet. {self.notes[0]}")
        self.methods = list(dict.fromkeys(method for method, _ in self._cells))
        self.tasks = list(dict.fromkeys(task for _, task in self._cells))
        self._check_names()
        self.returns = {
            cell: np.array([self.scores[entry.path] for entry in group])
            for cell, group in self._cells.items()
        }
        self.ranges = {task: self._range(task) for task in self.tasks}
        self.shared = [t for t in self.tasks if all((m, t) in self._cells for m in self.methods)]
        self.notes += [
            f"{task} is not pooled, since some methods have no score on it."
            for task in self.tasks
            if task not in self.shared
        ]
        if len(self.shared) > 1 and any(self.ranges[t][2] == _FROM_RUNS for t in self.shared):
            self.notes.append(
                "Tasks are scaled by the range of these runs, so where all do alike, small "
                "differences count for much. Fix the scales with --ranges."
            )
        if any(entry.summary.get("best") for entry in self.entries) and options.score == "final":
            self.notes.append("Scores are those of each run's last checkpoint, not of its best.")
        self.notes += gathering.caveats([e for e in self.entries if not e.problem])

    def _check_names(self) -> None:
        baseline = self.options.baseline
        if baseline is not None and baseline not in self.methods:
            raise UserError(f"No method is named {baseline!r}. {suggest(baseline, self.methods)}")
        for task in self.options.ranges.keys() - set(self.tasks):
            raise UserError(
                f"--ranges names {task!r}, which has no run. {suggest(task, self.tasks)}"
            )

    def _series(self, entry: Entry, name: str) -> np.ndarray:
        """Steps and values, [2, records]."""
        records = self._records[entry.path]
        return np.array([(r["steps"], r[name]) for r in records if name in r]).reshape(-1, 2).T

    def _score(self, entry: Entry) -> float | None:
        if self.options.score != "training":
            values = self._series(entry, "eval/return")[1]
            chosen = values if self.options.score == "best" else values[-1:]
            return float(chosen.max()) if len(chosen) else None
        (steps, values), episodes = self._series(entry, "return"), self._series(entry, "episodes")
        counts = np.diff(np.interp(steps, *episodes), prepend=0)
        late = steps > 0.9 * entry.summary["steps"]
        return float(np.average(values[late], weights=counts[late])) if late.any() else None

    def _range(self, task: str) -> tuple[float, float, str]:
        if task in self.options.ranges:
            low, high = self.options.ranges[task]
            return low, high, "given"
        own = [e for cell, group in self._cells.items() if cell[1] == task for e in group]
        rules = own[0].settings
        is_usual = (rules.get("protocol") or "ALE/" in task) and is_usual_game(
            rules.get("env_args", {})
        )
        if is_usual and (zero := human_normalized(task, 0)) is not None:
            slope = (human_normalized(task, 1) or 0) - zero
            return -zero / slope, (1 - zero) / slope, "random and human play"
        scores = [self.scores[entry.path] for entry in own]
        low = np.concatenate([scores, *(self._series(e, "return")[1] for e in own)]).min()
        high = max(scores)
        return low - (high == low), high, _FROM_RUNS

    def normalize(self, task: str, returns: np.ndarray | float) -> np.ndarray:
        low, high, _ = self.ranges[task]
        return (np.asarray(returns) - low) / (high - low)

    def _pooled(self, method: str) -> statistics.Scores:
        return [self.normalize(task, self.returns[method, task]) for task in self.shared]

    @functools.cached_property
    def means(self) -> dict[tuple[str, str], Estimate]:
        """The mean raw score of each (method, task)."""
        return {cell: self._estimate(statistics.mean, [x]) for cell, x in self.returns.items()}

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """By statistic, and then by method."""
        return {
            name: {
                method: self._estimate(statistic, self._pooled(method)) for method in self.methods
            }
            for name, statistic in AGGREGATES.items()
            if self.shared
        }

    @functools.cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The chance that the first method of each pair beats the second."""
        pairs = [(b, a) for a, b in itertools.combinations(self.methods, 2)]
        if (baseline := self.options.baseline) is not None:
            pairs = [(method, baseline) for method in self.methods if method != baseline]
        return {
            pair: self._estimate(statistics.improvement, *map(self._pooled, pair))
            for pair in pairs
            if self.shared
        }

    def profiles(self) -> tuple[np.ndarray, dict[str, Estimate]]:
        """Thresholds, and each method's share of runs above them."""
        every = np.concatenate([task for m in self.methods for task in self._pooled(m)])
        top = min(every.max(), 8)  # A few Atari games reach many times the human score.
        thresholds = np.linspace(min(0, every.min()), max(1, top) + 0.02, _PROFILE_POINTS)
        statistic = functools.partial(statistics.profile, thresholds=thresholds)
        return thresholds, {m: self._band(statistic, self._pooled(m)) for m in self.methods}

    def curve(self, method: str, task: str) -> tuple[np.ndarray, Estimate] | None:
        """Steps, and the mean return over seeds: in training or, offline, in evaluation."""
        name = "eval/return" if self.is_offline else "return"
        group = self._cells.get((method, task), [])
        if not (series := [one for e in group if (one := self._series(e, name)).size]):
            return None
        # All methods are smoothed on one grid, where every seed has a return.
        end = max(e.summary["steps"] for e in self.entries if e.task == task and not e.problem)
        first, last = max(one[0, 0] for one in series), min(one[0, -1] for one in series)
        steps = np.linspace(0, end, _CURVE_POINTS + 1)
        steps = steps[(first <= steps) & (steps <= last)] if first < last else steps[:0]
        steps = np.unique([min(first, last), *steps, last])
        returns = np.stack([_resample(steps, *one) for one in series], axis=-1)
        return steps, self._band(statistics.mean, [returns])

    @property
    def is_offline(self) -> bool:
        return any(entry.settings.get("data") for entry in self.entries)

    def _band(self, statistic: Callable[..., np.ndarray], scores: statistics.Scores) -> Estimate:
        resamples = min(self.options.resamples, _BAND_RESAMPLES)
        return statistics.estimate(statistic, scores, resamples=resamples)


def _resample(grid: np.ndarray, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the values nearest to each point, or where there are none a line through them."""
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, steps[steps <= grid[-1]])
    counts = np.bincount(nearest, minlength=len(grid))
    sums = np.bincount(nearest, values[: len(nearest)], len(grid))
    return np.where(counts, sums / np.maximum(counts, 1), np.interp(grid, steps, values))


def _is_whole(records: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> bool:
    """Whether a finished run's records reach its end, and its last evaluation."""
    last = records[-1] if records else {"steps": 0}
    has_evaluation = any("eval/return" in r and r["steps"] == summary["steps"] for r in records)
    return last["steps"] == summary["steps"] and (has_evaluation or not summary["evaluation"])
