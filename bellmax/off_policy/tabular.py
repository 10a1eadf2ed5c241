"""Fitted Q evaluation with one value for each distinct state, where the fit is exact.

The policy is deterministic, so only Q(s, pi(s)) is needed: the mean of `r + gamma Q(s', pi(s'))`
over the steps that took the policy's action in s.
"""

import numpy as np
from scipy import sparse

from bellmax.off_policy.fits import Fits, Question
from bellmax.off_policy.logs import Logs

_STEPS_PER_CELL = 10
_REFITS = 100
_SMALL = 200  # Up to this many cells, a dense matrix is quicker.


def suits(logs: Logs) -> bool:
    """Whether states recur."""
    return bool(logs.identity.max() < max(len(logs) / _STEPS_PER_CELL, 10))


def fit(logs: Logs, question: Question, neutral: float, rng: np.random.Generator) -> Fits:
    """From a state where the logs lack its action, the policy is taken to be worth `neutral`."""
    ones, cells = np.ones(logs.num_episodes), logs.identity[: len(logs)]
    chain = _Chain(logs, question, logs.matches, ones)
    refits = [
        _Chain(logs, question, logs.matches, rng.exponential(size=len(ones))).value(neutral)
        for _ in range(_REFITS)
    ]
    return Fits(
        value=chain.value(neutral),
        refits=np.array(refits),
        unsupported=chain.unsupported,
        effective=chain.effective_count(),
        match_chance=np.bincount(cells, logs.matches)[cells] / np.bincount(cells)[cells],
        state_values=chain.state_values(),
        logged_values=_Chain(logs, question, np.ones(len(logs), bool), ones).state_values(),
    )


class _Chain:
    """The Markov chain of the steps in `used`, each with its episode's `weight`."""

    def __init__(
        self, logs: Logs, question: Question, used: np.ndarray, weight: np.ndarray
    ) -> None:
        self._logs, self._horizon = logs, question.horizon
        rows, size = np.flatnonzero(used), logs.identity.max() + 1
        cells, w, after = logs.identity[rows], weight[logs.episode[rows]], logs.successor[rows]

        def shares(w: np.ndarray) -> np.ndarray:
            return w / np.bincount(cells, w)[cells].clip(1e-300)

        self._counts = np.bincount(cells, minlength=size)
        self._reward = np.bincount(cells, shares(w) * logs.reward[rows], size)
        if question.limit:
            w = w * (logs.time[rows] + 1 < question.limit)
        # A step whose successor is unknown went on as the cell's others did, if there are any.
        is_seen = (after >= 0) & ~logs.is_assumed[rows]
        leads = np.where(np.bincount(cells, w * is_seen)[cells] > 0, is_seen, after >= 0)
        goes_on = np.bincount(cells, shares(w) * (after >= 0))[cells]
        chances = question.gamma * goes_on * shares(w * leads)
        moves = sparse.csr_array((chances, (cells, logs.identity[after])), (size, size))
        self._moves = moves.toarray() if size <= _SMALL else moves
        starts = weight[logs.episode[logs.starts]]
        self._visits = now = np.bincount(logs.identity[logs.starts], starts / starts.sum(), size)
        onward = self._moves.T
        for _ in range(question.horizon - 1):
            now = onward @ now
            self._visits = self._visits + now
        self.unsupported = float(self._visits[self._counts == 0].sum())

    def value(self, neutral: float) -> float:
        return float(self._visits @ self._reward + self.unsupported * neutral)

    def effective_count(self) -> float:
        """The value is a weighted sum of logged rewards. This is one over a typical weight."""
        visits, counts = (x[self._counts > 0] for x in (self._visits, self._counts))
        return float(visits.sum() / max((visits**2 / counts).sum(), 1e-300))

    def state_values(self) -> np.ndarray:
        time, cells = self._logs.time, self._logs.identity
        order, found = time.argsort(kind="stable"), np.zeros(len(time))
        edges = np.append(0, np.bincount(time, minlength=self._horizon).cumsum())
        values = self._reward
        for now in reversed(range(self._horizon)):
            states = order[edges[now] : edges[now + 1]]
            found[states] = values[cells[states]]
            values = self._reward + self._moves @ values
        return found
