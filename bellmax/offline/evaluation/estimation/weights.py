"""The importance weights of whole trajectories."""

import numpy as np

from bellmax.offline.evaluation.estimation.logs import Logs

_MIN_EFFECTIVE = 100
_MIN_EFFECTIVE_SHARE = 1 / 30
_MAX_CUT_SHARE = 0.02


class TrajectoryWeights:
    """The product of the importance ratios along each whole episode (Precup et al., 2000).

    Its variance grows exponentially with time, so it serves only for the first `reliable_steps`.

    Attributes:
      rows: the steps of whole episodes, within the horizon, [n].
      before: the product of the ratios of the episode's earlier steps, [n].
      after: the same product, including the step's own ratio, [n].
      reliable_steps: the number of first steps in which enough episodes keep some weight.
    """

    def __init__(self, logs: Logs, ratio: np.ndarray, horizon: int) -> None:
        time, is_whole = logs.time[: len(logs)], np.isin(logs.episode, logs.episode[logs.starts])
        self._logs, self.rows = logs, np.flatnonzero(is_whole & (time < horizon))
        self._time, ratio = time[self.rows], ratio[self.rows]
        self._is_last = np.append(self._time[1:] == 0, True)

        def sum_before(terms: np.ndarray) -> np.ndarray:
            sums = terms.cumsum() - terms
            return sums - sums[np.arange(len(terms)) - self._time]

        log_product = sum_before(np.log(np.where(ratio > 0, ratio, 1)))
        self.before = np.exp(log_product.clip(max=100)) * (sum_before(1 * (ratio == 0)) == 0)
        self.after = self.before * ratio

        sums, squares = (np.bincount(self._time, self.after**power) for power in (1, 2))
        effective, running = sums**2 / squares.clip(1e-300), np.bincount(self._time)
        # An episode that was cut off has no later steps to correct the model with.
        cut = np.bincount(self._time, logs.successor[self.rows] >= len(logs))
        unknown = np.bincount(self._time, logs.is_assumed[self.rows] & (self._time + 1 < horizon))
        is_reliable = effective >= np.maximum(_MIN_EFFECTIVE, _MIN_EFFECTIVE_SHARE * running)
        is_reliable[0] = True
        is_reliable &= cut.cumsum() - cut + unknown <= _MAX_CUT_SHARE * running[0]
        self.reliable_steps = int(np.append(is_reliable, False).argmin())

    def effective_episodes(self) -> float:
        """Returns Kish's effective sample size, from the weights of whole episodes."""
        final = self.after[self._is_last]
        return float(final.sum() ** 2 / (final**2).sum()) if final.any() else 0.0

    def mean_weight(self) -> float:
        """Returns the episodes' mean weight, which is near 1 unless long ones never match."""
        return float(self.after[self._is_last].mean())

    def self_normalized(self, terms: np.ndarray, gamma: float) -> float:
        """Returns the discounted sum over time of the weighted means of `terms` [N]."""
        time, size, last = self._time, self._time.max() + 1, self._is_last
        # An episode that has ended keeps its weight, and adds no more terms.
        ended = np.bincount(time[last] + 1, self.after[last], size + 1)[:size].cumsum()
        totals = np.bincount(time, self.after) + ended
        means = np.bincount(time, self.after * terms[self.rows]) / totals.clip(1e-300)
        return float(means @ gamma ** np.arange(size))
