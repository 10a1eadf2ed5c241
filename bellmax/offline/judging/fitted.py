"""Fitted Q evaluation by least squares (Le et al., 2019; Duan and Wang, 2020).

The policy is deterministic, so only Q(s, pi(s)) is needed, and it is fitted to the steps that took
the policy's action. Each iteration regresses `r + gamma Q(s', pi(s'))` on a basis. That is one
matrix product, so the iterations are exact and cheap, and the fit can be repeated many times.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bellmax.offline.judging.bases import Basis
from bellmax.offline.judging.logs import Logs

_SMALL = 200  # Up to this many cells, a table's matrix is quicker dense.
_HUGE = 1e100


class Question(NamedTuple):
    """The return that is estimated: that of the first `horizon` steps, discounted by `gamma`.

    Attributes:
      limit: the length at which every episode is terminated, which says nothing of the state.
    """

    gamma: float
    horizon: int
    limit: int | None


class Fit:
    """The value of taking the action of the steps in `used`, each weighted by its episode.

    A state that is not `supported` ends the return. Beside the value up to there, the fit follows
    the discounted chance of getting there, as a second column.
    """

    def __init__(
        self,
        logs: Logs,
        basis: Basis,
        question: Question,
        used: np.ndarray,
        supported: np.ndarray,
        weight: np.ndarray,
    ) -> None:
        self._logs, self._values, self._question = logs, basis.values, question
        self._supported, self._start_weight = supported, weight[logs.episode[logs.starts]]
        self._rows = rows = np.flatnonzero(used)
        self._weight = w = weight[logs.episode[rows]]
        self._solve = solve = basis.solver(rows, w)
        here = self._values[rows].T
        reward = solve(here @ (w * logs.reward[rows]))
        if question.limit:
            w = w * (logs.time[rows] + 1 < question.limit)
            solve = basis.solver(rows, w)
        after = logs.successor[rows]
        w = question.gamma * w * (after >= 0)
        self._first = np.stack([reward, solve(here @ (w * ~supported[after]))], axis=1)
        moves = solve(here @ (sparse.diags_array(w * supported[after]) @ self._values[after]))
        self._moves: Any = (
            moves.toarray() if sparse.issparse(moves) and len(reward) <= _SMALL else moves
        )

    def value(self) -> tuple[float, float]:
        """From the starts: the return while supported, and the discounted chance of leaving."""
        slopes = self._first * [1, 0]
        for _ in range(self._question.horizon - 1):
            slopes = self._step(slopes)
        start, lost = self._start()
        value, leaving = start @ slopes
        return float(value), float(np.clip(leaving + lost, 0, 1))

    def state_values(self) -> np.ndarray:
        """Each state's return from its own time up to the horizon, [S]."""
        time, horizon = self._logs.time, self._question.horizon
        order, values = time.argsort(kind="stable"), np.zeros(len(time))
        edges = np.append(0, np.bincount(time, minlength=horizon).cumsum())
        slopes = self._first
        for now in range(horizon - 1, -1, -1):
            if len(states := order[edges[now] : edges[now + 1]]):
                values[states] = self._values[states] @ slopes[:, 0]
            slopes = self._step(slopes)
        return values * self._supported

    def effective_count(self) -> float:
        """The estimate is a weighted sum of logged rewards. This is one over a typical weight."""
        visits = now = self._start()[0]
        for _ in range(self._question.horizon - 1):
            now = (now @ self._moves).clip(-_HUGE, _HUGE)
            visits = visits + now
        weights = self._weight * (self._values[self._rows] @ self._solve(visits))
        return float(np.abs(weights).sum() / max((weights**2).sum(), 1e-300))

    def _step(self, slopes: np.ndarray) -> np.ndarray:
        return (self._first + self._moves @ slopes).clip(-_HUGE, _HUGE)

    def _start(self) -> tuple[np.ndarray, float]:
        """The basis averaged over the supported starts, and the share of the others."""
        starts, share = self._logs.starts, self._start_weight / self._start_weight.sum()
        supported = self._supported[starts]
        return (share * supported) @ self._values[starts], float(share[~supported].sum())
