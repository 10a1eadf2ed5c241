"""Fitted Q evaluation by least squares, with each episode's influence on the result.

Only `V(s) = Q(s, pi(s))` is needed, so it is fitted to the steps that took the policy's action,
each weighted by one over that action's logged chance. The value is then a weighted sum of logged
rewards. Its weights estimate how much more often the policy is in a state than the logs are, so the
errors of the values and of the weights enter only as a product (Duan et al., 2020,
https://arxiv.org/abs/2002.09516; Kallus and Uehara, 2020, https://arxiv.org/abs/1908.08526).
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bellmax.offline.evaluation.estimation.features import Regression, apply
from bellmax.offline.evaluation.estimation.logs import Logs, Question

_PERIODS = 16  # Spans of time whose steps share one value function, in the influence.
_SMALL = 200  # Up to this many cells, a dense matrix is quicker.
_LARGEST = 1e15


class Fit(NamedTuple):
    """A model's view of a policy.

    Attributes:
      value: the policy's, from the start.
      influence: each episode's share of its error, to first order, [E].
      state_values: the return from each state's own time up to the horizon, [S].
      visits: the discounted sum of the features of the states that the policy meets, [D].
      blind: its discounted visits to cells that the steps say nothing of.
      effective: the number of episodes that the value rests on, in effect.
      extrapolation: the negative weights' share of the total. It is 0 for a mean of logged steps,
        and grows as the policy goes where they do not.
    """

    value: float
    influence: np.ndarray
    state_values: np.ndarray
    visits: np.ndarray
    blind: float
    effective: float
    extrapolation: float


def fit(logs: Logs, question: Question, features: Any, weight: np.ndarray) -> Fit:
    """Evaluates the policy under which step i is `weight[i]` times as likely as in the logs."""
    model = _Model(logs, question, features, weight)
    horizon, starts = question.horizon, logs.starts
    # The last step has a period of its own, since at a time limit it has its own regression.
    edges = np.unique(np.append(np.linspace(0, horizon - 1, _PERIODS + 1).astype(int), horizon))
    visits = model.visits(np.ravel(features[starts].mean(axis=0, dtype=float)), edges)
    state_values, now, later = model.values(times=(edges[:-1] + edges[1:] - 1) // 2)
    value = float(state_values[starts].mean())

    influence = np.zeros(logs.num_episodes)
    influence[logs.episode[starts]] = (state_values[starts] - value) / len(starts)
    weights, blind = [], 0.0
    for regression, periods in model.stages():
        shares = apply(regression.features, regression.solve(visits[periods].T))
        shares *= regression.weight[:, None]
        errors = model.errors(regression, now[periods], later[periods])
        terms = (shares * errors).sum(axis=1)
        influence += np.bincount(logs.episode[regression.rows], terms, logs.num_episodes)
        weights.append(shares.sum(axis=1))
        blind += visits[periods][:, regression.is_empty].sum()
    each = np.concatenate(weights)
    total = max(each.sum(), 1e-300)
    return Fit(
        value=value,
        influence=influence,
        state_values=state_values,
        visits=visits.sum(axis=0),
        blind=float(blind),
        effective=float(total / max(np.square(each).sum(), 1e-300)) if each.any() else 0.0,
        extrapolation=float(min(-each[each < 0].sum(), _LARGEST * total) / total),
    )


class _Model:
    """The reward and the next state's discounted features, as linear in a state's features."""

    def __init__(self, logs: Logs, question: Question, features: Any, weight: np.ndarray) -> None:
        self._logs, self._question, self._features = logs, question, features
        at_limit = logs.time[: len(logs)] + 1 == question.limit
        self._during = self._last = Regression(features, np.flatnonzero(weight * ~at_limit), weight)
        if question.limit == question.horizon:  # Such a step may pay for the whole episode.
            self._last = Regression(features, np.flatnonzero(weight * at_limit), weight)
        during, after = self._during, logs.successor[self._during.rows]
        onward = question.gamma * during.weight * self._successor_weights()
        self._moves = during.solve(during.products(features[after], onward))
        if sparse.issparse(self._moves) and self._moves.shape[0] <= _SMALL:
            self._moves = self._moves.toarray()

    def stages(self) -> list[tuple[Regression, slice]]:
        """Each regression, with the periods that it serves."""
        if self._last is self._during:
            return [(self._during, slice(None))]
        return [(self._during, slice(-1)), (self._last, slice(-1, None))]

    def visits(self, start: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """The discounted sum of the features that the policy meets in each period, [K, D]."""
        found, now, onward = np.zeros((len(edges) - 1, len(start))), start, self._moves.T
        for period, span in enumerate(np.diff(edges)):
            for _ in range(span):
                found[period] += now
                now = (onward @ now).clip(-_LARGEST, _LARGEST)
        return found

    def values(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each state's value, [S]; and the coefficients at `times` and one step later, [K, D]."""
        logs, horizon = self._logs, self._question.horizon
        order = logs.time.argsort(kind="stable")
        edges = np.append(0, np.bincount(logs.time, minlength=horizon).cumsum())
        reward, last_reward = (r.fit(logs.reward[r.rows]) for r in (self._during, self._last))
        found, kept = np.zeros(len(order)), {}
        later, now = np.zeros_like(reward), last_reward
        wanted = set(times.tolist())
        for time in reversed(range(horizon)):
            if len(states := order[edges[time] : edges[time + 1]]):
                found[states] = apply(self._features[states], now)
            if time in wanted:
                kept[time] = now, later
            later, now = now, (reward + self._moves @ now).clip(-_LARGEST, _LARGEST)
        pairs = np.array([kept[time] for time in times])
        return found, pairs[:, 0], pairs[:, 1]

    def errors(self, regression: Regression, now: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The steps' TD errors in each period, as large as they would be on new steps, [n, K]."""
        rows, after = regression.rows, self._logs.successor[regression.rows]
        future = self._question.gamma * apply(self._features[after], later.T)
        errors = self._logs.reward[rows, None] + future * (after >= 0)[:, None]
        errors -= apply(regression.features, now.T)
        free = 1 - regression.leverage()
        errors /= np.sqrt(free.clip(0.05))[:, None]
        if (alone := free < 0.05).any() and not alone.all():  # Its own error cannot be seen.
            signs = (-1.0) ** np.arange(alone.sum())
            errors[alone] = signs[:, None] * np.sqrt(np.square(errors[~alone]).mean(axis=0))
        return errors

    def _successor_weights(self) -> np.ndarray:
        """A step whose successor is unknown went on as those like it did, if there are any."""
        during = self._during
        goes_on = self._logs.successor[during.rows] >= 0
        is_seen = goes_on & ~self._logs.is_assumed[during.rows]
        if (is_seen == goes_on).all():
            return goes_on
        seen, all_ = (apply(during.features, during.fit(x)) for x in (is_seen, goes_on))
        share = seen / all_.clip(1e-9)
        return np.where(share > 0.1, is_seen / share.clip(0.1), goes_on)
