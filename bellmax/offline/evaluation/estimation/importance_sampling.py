"""Importance sampling, per decision and self-normalised (Thomas and Brunskill, 2016)."""

import numpy as np

from bellmax.offline.evaluation.estimation.logs import Logs, Question


class Weighted:
    """Weights each step by how much likelier its episode so far is under the policy.

    Args:
      ratio: how much likelier each step's action is under the policy, [N].
    """

    def __init__(self, logs: Logs, ratio: np.ndarray, question: Question) -> None:
        self._logs, self._gamma = logs, question.gamma
        time = logs.time[: len(logs)]
        whole = np.isin(logs.episode, logs.episode[logs.starts])
        self._rows = rows = np.flatnonzero(whole & (time < question.horizon))
        self._time, self._episode = time[rows], logs.episode[rows]
        self._last = np.append(self._time[1:] == 0, True)

        def so_far(terms: np.ndarray) -> np.ndarray:
            sums = terms.cumsum()
            return sums - (sums - terms)[np.arange(len(rows)) - self._time]

        matches = ratio[rows] > 0
        logs_of_ratios = so_far(np.log(np.where(matches, ratio[rows], 1)))
        self._ratio = np.exp(logs_of_ratios.clip(max=300)) * (so_far(~matches) == 0)

    def effective_episodes(self) -> float:
        """Kish's effective sample size, from the weights of whole episodes."""
        final = self._ratio[self._last]
        return float(final.sum() ** 2 / (final**2).sum()) if final.any() else 0.0

    def mean_weight(self) -> float:
        """Of whole episodes. It is near 1, unless the long ones never act as the policy does."""
        return float(self._ratio[self._last].mean())

    def estimate(self, values: np.ndarray, weight: np.ndarray) -> float:
        """The doubly robust estimate for states' `values` [S], and episodes' weights.

        Where the values are zero, it is weighted importance sampling.
        """
        logs, rows, time, last = self._logs, self._rows, self._time, self._last
        after = logs.successor[rows]
        errors = logs.reward[rows] + self._gamma * values[after] * (after >= 0) - values[rows]
        ratio, size = self._ratio * weight[self._episode], time.max() + 1
        # An episode that has ended keeps its weight, and adds no more errors.
        ended = np.bincount(time[last] + 1, ratio[last], size + 1)[:size].cumsum()
        totals = np.bincount(time, ratio) + ended
        means = np.bincount(time, ratio * errors) / np.where(totals > 0, totals, 1)
        start = np.average(values[logs.starts], weights=weight[logs.episode[logs.starts]])
        return float(start + means @ self._gamma ** np.arange(size))
