"""Computes a report's estimates and learning curves from its runs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from bellmax.errors import UserError, suggest
from bellmax.studies.reports import gathering, scoring, statistics
from bellmax.studies.reports.gathering import Entry
from bellmax.studies.reports.statistics import Estimate

_AGGREGATES = {
    "Interquartile mean": statistics.interquartile_mean,
    "Median": statistics.median,
    "Mean": statistics.mean,
    "Optimality gap": statistics.optimality_gap,
}
_CURVE_POINTS, _PROFILE_POINTS = 50, 101
_MAX_BAND_RESAMPLES = 2_000  # Each point of a band takes as long as a whole statistic.


class Comparison:
    """Compares methods on tasks. The arguments are those of `report`.

    Attributes:
      runs: every run, including those with a `problem`.
      scored: the runs that have a score.
      returns: the scores of each (method, task).
      ranges: the range by which each task is normalised.
      shared: the tasks that every method has. Only these are pooled.
      notes: warnings about runs that were left out, and about unequal conditions.
    """

    def __init__(
        self,
        runs: Sequence[Entry],
        score: str,
        baseline: str | None,
        ranges: Mapping[str, scoring.Range],
        resamples: int,
    ) -> None:
        self.runs, self.score, self._baseline, self._resamples = runs, score, baseline, resamples
        self._estimate = functools.partial(statistics.estimate, resamples=resamples)
        self._cells: dict[tuple[str, str], list[Entry]] = {}
        for run in (run for run in runs if not run.problem):
            run.score = scoring.score_of(run, score)
            if run.score is None:
                other = "final" if score == "training" else "training"
                run.problem = f"has no such score; try --score={other}"
            else:
                self._cells.setdefault((run.method, run.task), []).append(run)
        self.scored = [run for run in runs if not run.problem]
        if not self.scored:
            raise UserError(f"No run has a score yet. {next(self._notes())}")
        self.methods = list(dict.fromkeys(run.method for run in self.scored))
        self.tasks = list(dict.fromkeys(run.task for run in self.scored))
        if baseline is not None and baseline not in self.methods:
            raise UserError(f"No method is named {baseline!r}. {suggest(baseline, self.methods)}")
        for task in ranges.keys() - set(self.tasks):
            hint = suggest(task, self.tasks)
            raise UserError(f"--ranges names {task!r}, which has no run. {hint}")
        self.returns = {k: np.array([run.score for run in v]) for k, v in self._cells.items()}
        self.ranges = {t: ranges.get(t) or scoring.default_range(self._on(t)) for t in self.tasks}
        self.shared = [t for t in self.tasks if all((m, t) in self._cells for m in self.methods)]
        self.is_offline = any(run.settings.get("data") for run in runs)
        self.notes = list(self._notes())

    def _on(self, task: str) -> list[Entry]:
        return [run for run in self.scored if run.task == task]

    def _notes(self) -> Iterator[str]:
        for run in self.runs:
            if problem := run.problem.rstrip("."):
                yield f"Left out: {run.method} on {run.task}, seed {run.seed}, {problem}."
        for task in self.tasks:
            if task not in self.shared:
                yield f"{task} is not pooled, since some methods have no score on it."
        sources = [self.ranges[task].source for task in self.shared]
        if len(sources) > 1 and scoring.OBSERVED in sources:
            yield (
                "Tasks are normalised by the range of these runs, which magnifies small "
                "differences where all methods score alike. Fix the ranges with --ranges."
            )
        if self.score == "final" and any(run.summary.get("best") for run in self.runs):
            yield "Scores are those of each run's last checkpoint, not of its best."
        yield from gathering.caveats(self.scored)

    def normalize(self, task: str, returns: np.ndarray | float) -> np.ndarray:
        low, high, _ = self.ranges[task]
        return (np.asarray(returns) - low) / (high - low)

    def _pooled(self, method: str) -> statistics.Scores:
        return [self.normalize(task, self.returns[method, task]) for task in self.shared]

    @functools.cached_property
    def means(self) -> dict[tuple[str, str], Estimate]:
        """The mean score of each (method, task), before normalisation."""
        return {cell: self._estimate(statistics.mean, [x]) for cell, x in self.returns.items()}

    @functools.cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """The statistics that pool the tasks, by statistic and then by method."""
        return {
            name: {m: self._estimate(statistic, self._pooled(m)) for m in self.methods}
            for name, statistic in _AGGREGATES.items()
            if self.shared
        }

    @functools.cached_property
    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """The probability that the first method of each pair beats the second."""
        pairs = [(b, a) for a, b in itertools.combinations(self.methods, 2)]
        if (baseline := self._baseline) is not None:
            pairs = [(method, baseline) for method in self.methods if method != baseline]
        return {
            pair: self._estimate(statistics.improvement, *map(self._pooled, pair))
            for pair in pairs
            if self.shared
        }

    def profiles(self) -> tuple[np.ndarray, dict[str, Estimate]]:
        """Returns thresholds, and for each method the fraction of its runs above each one."""
        every = np.concatenate([task for m in self.methods for task in self._pooled(m)])
        top = min(every.max(), 8)  # A few Atari games reach many times the human score.
        thresholds = np.linspace(min(0, every.min()), max(1, top) + 0.02, _PROFILE_POINTS)
        statistic = functools.partial(statistics.profile, thresholds=thresholds)
        return thresholds, {m: self._band(statistic, self._pooled(m)) for m in self.methods}

    def curve(self, method: str, task: str) -> tuple[np.ndarray, Estimate] | None:
        """Returns steps and the mean training return there, or offline the evaluation return."""
        name = "eval/return" if self.is_offline else "return"
        group = self._cells.get((method, task), [])
        if not (series := [one for run in group if (one := run.series(name)).size]):
            return None
        # All methods are smoothed on the same grid, cut to the steps that every seed covers.
        end = max(run.summary["steps"] for run in self._on(task))
        first, last = max(one[0, 0] for one in series), min(one[0, -1] for one in series)
        steps = np.linspace(0, end, _CURVE_POINTS + 1)
        steps = steps[(first <= steps) & (steps <= last)] if first < last else steps[:0]
        steps = np.unique([min(first, last), *steps, last])
        returns = np.stack([_resample(steps, *one) for one in series], axis=-1)
        return steps, self._band(statistics.mean, [returns])

    def _band(self, statistic: Callable[..., np.ndarray], scores: statistics.Scores) -> Estimate:
        resamples = min(self._resamples, _MAX_BAND_RESAMPLES)
        return statistics.estimate(statistic, scores, resamples=resamples)


def _resample(grid: np.ndarray, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Averages the values nearest to each grid point, and interpolates where there are none."""
    nearest = np.searchsorted((grid[1:] + grid[:-1]) / 2, steps[steps <= grid[-1]])
    counts = np.bincount(nearest, minlength=len(grid))
    sums = np.bincount(nearest, values[: len(nearest)], len(grid))
    return np.where(counts, sums / np.maximum(counts, 1), np.interp(grid, steps, values))
