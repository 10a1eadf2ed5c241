"""Median pruning, for trials whose seeds have reached different steps.

Optuna's MedianPruner takes one value for each step, so it would have to wait for the slowest seed.
"""

import statistics
from collections.abc import Sequence

from bellmax.storage.studies import Curve

_MIN_PEERS = 4
_WARMUP_FRACTION = 1 / 3  # A run counts only once it has used this fraction of its budget.


def should_prune(curves: Sequence[Curve], peers: Sequence[Sequence[Curve]], budget: int) -> bool:
    """Returns whether a trial's best evaluations are below the median of the finished trials.

    The trial's value is a mean over its seeds that are past the warm-up. Each finished trial is
    evaluated on the same seeds at the same steps.

    Args:
      curves: the trial's evaluations so far, for each seed.
      peers: the evaluations of each finished trial, for each seed.
      budget: the steps of a whole run.
    """
    reached = {index: curve[-1][0] for index, curve in enumerate(curves) if curve}
    counted = {i: steps for i, steps in reached.items() if steps >= _WARMUP_FRACTION * budget}
    is_complete = all(reached.get(index, 0) >= budget for index in range(len(curves)))
    if not counted or is_complete or len(peers) < _MIN_PEERS:
        return False
    own = statistics.fmean(max(score for _, score in curves[index]) for index in counted)
    others = [
        statistics.fmean(_nearest(peer[index], steps) for index, steps in counted.items())
        for peer in peers
    ]
    return own < statistics.median(others)


def _nearest(curve: Curve, steps: int) -> float:
    return min(curve, key=lambda evaluation: abs(evaluation[0] - steps))[1]
