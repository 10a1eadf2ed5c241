"""Cross-fitted linear fitted Q evaluation (Le et al., 2019), with marginalised importance weights.

Only `V(s) = Q(s, pi(s))` is needed, so it is fitted to the steps that took the policy's action.
The same regression, run forwards, gives the states that the policy visits, and so how much more
often it is in a state than the logs are. Unlike a product of ratios, that weight does not grow
with time (Kallus and Uehara, 2020, https://arxiv.org/abs/1908.08526).
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from bellmax.offline.evaluation.estimation.logs import Logs, Question
from bellmax.offline.evaluation.estimation.state_features import Matrix, inverse, weighted_products

_PERIODS = 16  # The correction splits time into this many periods, each with one value function.
_RIDGES = (0.1, 1.0, 10.0, 100.0)
_WEIGHT_RIDGE = 1.0
_BORROWED_STEPS = 2  # In a table, a state's steps with other actions weigh this much in total.
_BORROWED_WEIGHT = 0.02  # On smooth features, each such step has this weight.
_SMALL = 200  # Up to this many states, a dense matrix is quicker.
_LARGEST = 1e15


class Fit(NamedTuple):
    """A policy's values and weights, each from a model that has not seen the row's fold.

    Attributes:
      values: the return from each state's own time up to the horizon, [S].
      visits: each step's share of the policy's discounted visits from `first_time` on, [N].
      corrections: each step's TD error times that share, without its importance ratio, [N].
    """

    values: np.ndarray
    visits: np.ndarray
    corrections: np.ndarray


class _Sums(NamedTuple):
    """Weighted sums of steps' features times their features, reward and next features."""

    gram: Matrix
    reward: np.ndarray
    onward: Matrix


def fit(
    logs: Logs, question: Question, features: Matrix, ratio: np.ndarray, first_time: int
) -> Fit:
    """Evaluates the policy under which step i is `ratio[i]` times as likely as in the logs."""
    gamma, horizon, limit = question
    count, fold = len(logs), logs.fold[: len(logs)]
    # A step at a time limit may pay for the whole episode, so it has a regression of its own.
    at_limit = logs.time[:count] + 1 == limit
    kinds = [~at_limit, at_limit] if limit == horizon else [~at_limit]
    onward = gamma * _continuation(logs, features)
    weight = _regression_weights(features, ratio)

    def sums(which: np.ndarray) -> _Sums:
        rows = np.flatnonzero(which)
        own, after = features[rows], features[logs.successor[rows]]
        return _Sums(
            weighted_products(own, weight[rows], own),
            own.T @ (weight * logs.reward)[rows],
            weighted_products(own, (weight * onward)[rows], after),
        )

    # For each kind of step, the sums over each fold, over all folds, and over all but each fold.
    folds = np.unique(logs.fold)
    own_sums = [[sums(kind & (fold == k)) for k in folds] for kind in kinds]
    totals = [_Sums._make(map(sum, zip(*parts, strict=True))) for parts in own_sums]
    other_sums = [
        [_Sums._make(map(operator.sub, total, part)) for part in parts]
        for total, parts in zip(totals, own_sums, strict=True)
    ]
    ridge = _best_ridge(list(zip(other_sums[0], own_sums[0], strict=True)), totals, horizon)
    densities = [
        inverse(own.T @ own, _WEIGHT_RIDGE) for own in (features[np.flatnonzero(k)] for k in kinds)
    ]
    start = np.ravel(features[logs.starts].mean(axis=0))
    # The last step has a period of its own.
    edges = np.linspace(min(first_time, horizon - 1), horizon - 1, _PERIODS + 1).astype(int)
    edges = np.unique(np.append(edges, horizon)) if first_time < horizon else np.array([horizon])
    times = (edges[:-1] + edges[1:] - 1) // 2
    periods = [slice(-1), slice(-1, None)] if len(kinds) == 2 else [slice(None)]
    found = Fit(np.zeros(len(logs.time)), np.zeros(count), np.zeros(count))
    for k, *training in zip(folds, *other_sums, strict=True):
        model, states = _Model(training, ridge, horizon), np.flatnonzero(logs.fold == k)
        found.values[states], now, later = model.values(features, states, logs.time, times)
        visits = model.visits(start, edges)
        for kind, density, span in zip(kinds, densities, periods, strict=True):
            rows = np.flatnonzero(kind & (fold == k))
            own, after = features[rows], features[logs.successor[rows]]
            shares = own @ (density @ visits[span].T)
            targets = logs.reward[rows, None] + onward[rows, None] * (after @ later[span].T)
            found.visits[rows] = shares.sum(axis=1)
            found.corrections[rows] = (shares * (targets - own @ now[span].T)).sum(axis=1)
    return found


class _Model:
    """A linear model of the reward and of the next state's discounted features."""

    def __init__(self, sums: list[_Sums], ridge: float, horizon: int) -> None:
        solvers, self._horizon = [inverse(one.gram, ridge) for one in sums], horizon
        self._reward, self._last_reward = (solvers[i] @ sums[i].reward for i in (0, -1))
        self._transition = solvers[0] @ sums[0].onward
        if isinstance(self._transition, sparse.sparray) and self._transition.shape[0] <= _SMALL:
            self._transition = self._transition.toarray()

    def visits(self, start: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Returns the policy's expected discounted feature sums between the `edges`, [K, D]."""
        found, now, onward = np.zeros((len(edges), len(start))), start, self._transition.T
        for period, span in enumerate(np.diff(edges, prepend=0)):
            for _ in range(span):
                found[period] += now
                now = (onward @ now).clip(-_LARGEST, _LARGEST)
        return found[1:]

    def coefficients(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yields each time from last to first, with the value's coefficients at it and after it."""
        later, now = np.zeros_like(self._reward), self._last_reward
        for time in reversed(range(self._horizon)):
            yield time, now, later
            later, now = now, (self._reward + self._transition @ now).clip(-_LARGEST, _LARGEST)

    def values(
        self, features: Matrix, states: np.ndarray, state_times: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the values of `states`, and the coefficients at `times` and after, [K, D]."""
        order = state_times[states].argsort(kind="stable")
        bounds = np.append(0, np.bincount(state_times[states], minlength=self._horizon).cumsum())
        found, kept = np.zeros(len(states)), np.zeros((2, len(times), features.shape[1]))
        indices = {time: index for index, time in enumerate(times.tolist())}
        for time, now, later in self.coefficients():
            if len(own := order[bounds[time] : bounds[time + 1]]):
                found[own] = features[states[own]] @ now
            if time in indices:
                kept[:, indices[time]] = now, later
        return found, kept[0], kept[1]


def _best_ridge(splits: list[tuple[_Sums, _Sums]], totals: list[_Sums], horizon: int) -> float:
    """Chooses the ridge penalty by held-out squared error on the Bellman targets of a first fit."""
    if sparse.issparse(totals[0].gram):
        return 0.0
    *_, (_, _, later) = _Model(totals, _RIDGES[2], min(horizon, 100)).coefficients()

    def error(ridge: float, training: _Sums, held_out: _Sums) -> float:
        fitted = inverse(training.gram, ridge) @ (training.reward + training.onward @ later)
        return fitted @ (held_out.gram @ fitted - 2 * (held_out.reward + held_out.onward @ later))

    return min(_RIDGES, key=lambda ridge: sum(error(ridge, *split) for split in splits))


def _regression_weights(features: Matrix, ratio: np.ndarray) -> np.ndarray:
    """Weights the steps. Other actions get a little weight, which the correction undoes."""
    if sparse.issparse(features):
        steps = features[: len(ratio)]
        return (ratio > 0) + _BORROWED_STEPS / (steps @ steps.sum(axis=0))
    matches = ratio > 0
    scale = np.sqrt(ratio[matches]).mean() if matches.any() else 1
    return np.sqrt(ratio) / scale + _BORROWED_WEIGHT


def _continuation(logs: Logs, features: Matrix) -> np.ndarray:
    """Returns the weight of each step's successor: usually 1, and 0 after a termination, [N].

    A step whose successor is unknown gets 0, and similar steps get more weight instead.
    """
    goes_on = logs.successor >= 0
    is_seen = goes_on & ~logs.is_assumed
    if (is_seen == goes_on).all():
        return 1.0 * goes_on
    steps = features[: len(logs)]
    solver = inverse(steps.T @ steps, _WEIGHT_RIDGE)
    seen, every = (steps @ (solver @ (steps.T @ (1.0 * x))) for x in (is_seen, goes_on))
    share = seen / every.clip(1e-9)
    return np.where(share > 0.1, is_seen / share.clip(0.1), goes_on)
