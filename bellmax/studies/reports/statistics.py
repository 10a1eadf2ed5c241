"""The statistics of rliable (Agarwal et al., 2021), which are reliable with few seeds.

Scores are a list with one array for each task, whose last axis is that task's runs. Every task
counts equally, however many runs it has. Leading axes, such as resamples, are kept.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Scores: TypeAlias = Sequence[np.ndarray]
_BATCH_SIZE = 250  # The resamples that are held in memory at a time.


class Estimate(NamedTuple):
    """A statistic and the ends of its 95% interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean(scores: Scores) -> np.ndarray:
    """Computes the mean of the tasks' means."""
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    """Computes the median of the tasks' means."""
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """Computes the mean of all runs without the lowest and the highest quarter, rounded down."""
    pooled = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(n, 1 / n) for n in (task.shape[-1] for task in scores)])
    order, cut = pooled.argsort(axis=-1), len(weights) // 4 / len(weights)
    edges = (weights / len(scores))[order].cumsum(axis=-1).clip(cut, 1 - cut)
    kept = np.diff(edges, axis=-1, prepend=cut)
    return (kept * np.take_along_axis(pooled, order, axis=-1)).sum(axis=-1) / (1 - 2 * cut)


def optimality_gap(scores: Scores) -> np.ndarray:
    """Computes how far the runs fall short of 1, on average."""
    return 1 - mean([np.minimum(task, 1) for task in scores])


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Computes the fraction of the runs above each threshold, [..., thresholds]."""
    return mean([task[..., None, :] > thresholds[:, None] for task in scores])


def improvement(first: Scores, second: Scores) -> np.ndarray:
    """Computes the probability that `first` beats `second` on a random task. A tie counts half."""
    pairs = zip(first, second, strict=True)
    signs = [np.sign(x[..., None] - y[..., None, :]).mean(axis=-1) for x, y in pairs]
    return (mean(signs) + 1) / 2


def estimate(statistic: Callable[..., np.ndarray], *groups: Scores, resamples: int) -> Estimate:
    """Computes a statistic with a stratified percentile bootstrap: runs are resampled by task.

    The draws are seeded, so the same scores give the same interval. `scipy.stats.bootstrap` does
    not fit, since it refuses a task with one run.
    """
    rng = np.random.default_rng(0)

    def draw(task: np.ndarray, count: int) -> np.ndarray:
        runs = task.shape[-1]
        return np.moveaxis(task[..., rng.integers(runs, size=(count, runs))], -2, 0)

    counts = [min(_BATCH_SIZE, resamples - done) for done in range(0, resamples, _BATCH_SIZE)]
    values = [statistic(*([draw(task, n) for task in group] for group in groups)) for n in counts]
    return Estimate(statistic(*groups), *np.percentile(np.concatenate(values), [2.5, 97.5], axis=0))
