"""The median rule, for trials whose seeds are at different steps."""

import statistics
from collections.abc import Sequence

from bellmax.storage.studies import Curve

_FEWEST_PEERS = 4
_SAFE_SHARE = 1 / 3  # No run is judged before this share of its budget.


def is_hopeless(curves: Sequence[Curve], peers: Sequence[Sequence[Curve]], budget: int) -> bool:
    """Whether a trial's best evaluations so far are below the median of the finished trials.

    Each side is a mean over the seeds that the trial has taken far enough, and each peer is read
    on those same seeds at the same steps.

    Args:
      curves: the trial's evaluations so far, for each seed.
      peers: the same for each finished trial.
      budget: the steps of a whole run.
    """
    reached = {index: curve[-1][0] for index, curve in enumerate(curves) if curve}
    judged = {index: steps for index, steps in reached.items() if steps >= _SAFE_SHARE * budget}
    is_complete = all(reached.get(index, 0) >= budget for index in range(len(curves)))
    if not judged or is_complete or len(peers) < _FEWEST_PEERS:
        return False
    own = statistics.fmean(max(score for _, score in curves[index]) for index in judged)
    others = [
        statistics.fmean(_nearest(peer[index], steps) for index, steps in judged.items())
        for peer in peers
    ]
    return own < statistics.median(others)


def _nearest(curve: Curve, steps: int) -> float:
    return min(curve, key=lambda evaluation: abs(evaluation[0] - steps))[1]
