"""The report's estimates beside rliable's, on one score matrix. Needs rliable.txt."""

import functools

import numpy as np
from rliable import library, metrics

from bellmax.studies.reports import statistics

RESAMPLES = 5_000
THRESHOLD = 1.0


def main():
    first, second = np.random.default_rng(0).gamma(2, 0.4, (2, 5, 6))  # Runs by tasks.
    np.random.seed(0)
    above = functools.partial(statistics.profile, thresholds=np.array([THRESHOLD]))
    rows = {
        "Interquartile mean": (statistics.interquartile_mean, metrics.aggregate_iqm, [first]),
        "Median": (statistics.median, metrics.aggregate_median, [first]),
        "Mean": (statistics.mean, metrics.aggregate_mean, [first]),
        "Optimality gap": (statistics.optimality_gap, metrics.aggregate_optimality_gap, [first]),
        "Profile at 1": (above, lambda x: library.score_distributions(x, [THRESHOLD]), [first]),
        "Improvement": (
            statistics.improvement,
            metrics.probability_of_improvement,
            [first, second],
        ),
    }
    print("| Statistic | Bellmax | rliable |\n|---|---|---|")
    for name, (ours, theirs, groups) in rows.items():
        found = statistics.estimate(ours, *(list(x.T) for x in groups), resamples=RESAMPLES)
        scores = {"": groups if len(groups) > 1 else groups[0]}
        value, ends = library.get_interval_estimates(scores, theirs, reps=RESAMPLES)
        both = np.ravel(found), [*np.ravel(value[""]), *np.ravel(ends[""])]
        print(f"| {name} |", *("{:.4f} [{:.3f}, {:.3f}] |".format(*row) for row in both))


if __name__ == "__main__":
    main()
