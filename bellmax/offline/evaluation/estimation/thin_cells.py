"""The states of a table in which the policy's action was logged only a few times, or never.

One logged step that happens to stay in its state would keep the policy there for ever. So the fit
borrows the logs' other steps in such a cell, and what that changes is put back to first order.
"""

from typing import NamedTuple

import numpy as np

from bellmax.offline.evaluation.estimation.fitted_q import Fit
from bellmax.offline.evaluation.estimation.logs import Logs

_ENOUGH_STEPS = 4
_FEWEST_SINGLES = 10


class Correction(NamedTuple):
    """What borrowing took from a value.

    Attributes:
      value: to be added.
      influence: likewise, [E].
      variance: of the guesses for cells in which no step took the policy's action.
    """

    value: float
    influence: np.ndarray
    variance: float


class ThinCells:
    """Of one policy, on logs that are a table.

    Args:
      ratio: how much likelier each step's action is under the policy, [N].
      action: the policy's in each step, [N].
      chance: the share of the cell's steps that took that action, [N].

    Attributes:
      weight: each step's in the fit, [N].
      lacking: how surely the logs never take the policy's action there, from 0 to 1, [N].
    """

    def __init__(
        self, logs: Logs, ratio: np.ndarray, action: np.ndarray, chance: np.ndarray
    ) -> None:
        self._logs, self._cell = logs, logs.identity[: len(logs)]
        self._steps, matched = self._sum(np.ones(len(logs))).clip(1), self._sum(ratio)
        steps = self._steps[self._cell]
        self._share = ratio / matched.clip(1e-300)[self._cell]
        self._has_match = matched > 0
        effective = self._has_match / self._sum(np.square(self._share)).clip(1e-300)
        self._borrowed = (1 - effective / _ENOUGH_STEPS).clip(0).round(9)
        borrowed = self._borrowed[self._cell]
        self.weight = (1 - borrowed) * self._share * steps + borrowed
        times_taken = np.round(chance * steps)
        is_known = np.isin(action, logs.action)
        by_luck = self._missing_by_luck(times_taken[is_known], self._cell[is_known])
        self.lacking = (times_taken == 0) * (1 - is_known * by_luck)

    def correction(self, fit: Fit, gamma: float) -> Correction:
        """Cells without a step of the policy are taken to be like those with a few."""
        logs, cell, values = self._logs, self._cell, fit.state_values
        future = gamma * values[logs.successor] * (logs.successor >= 0)
        errors = logs.reward + future - values[: len(logs)]
        errors -= (self._sum(errors) / self._steps)[cell]
        advantage = self._sum(self._share * errors)
        visits = fit.visits * self._borrowed
        seen = visits * self._has_match
        guessed = (visits - seen) * (1 - self._sum(self.lacking) / self._steps)
        spread = max(np.square(errors).mean(), seen @ np.square(advantage) / (seen.sum() or 1))
        variance = float(spread * np.square(guessed).sum())
        if not seen.any():
            return Correction(0.0, np.zeros(logs.num_episodes), variance)
        seen *= 1 + guessed.sum() / seen.sum()
        terms = seen[cell] * self._share * errors
        influence = np.bincount(logs.episode, terms, logs.num_episodes)
        return Correction(float(terms.sum()), influence, variance)

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell, values, self._logs.identity.max() + 1)

    @staticmethod
    def _missing_by_luck(times_taken: np.ndarray, cell: np.ndarray) -> float:
        """The least share of the actions never taken that more logs would show (Chao, 1984)."""
        never, once, twice = (float((times_taken == count).sum()) for count in range(3))
        if not never or not twice or len(np.unique(cell[times_taken == 1])) < _FEWEST_SINGLES:
            return 0.0
        return min(1, once**2 / (2 * twice) / never)
