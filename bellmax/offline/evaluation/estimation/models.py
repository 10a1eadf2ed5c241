"""The reward model and the propensity model: blends of scikit-learn's, chosen by held-out error."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn import ensemble, exceptions, linear_model

from bellmax.datasets import layout

FOLDS = 5
MAX_ROWS = 20_000  # One model is fitted to at most this many rows.
_MAX_MODELLED_ACTIONS = 64  # Rarer actions get only their mean reward and their frequency.
_MIN_ROWS = 8  # An action needs this many rows to get a model of its own.
SMALL_TABLE = 1_000  # With at most this many distinct states, a table is all that is fitted.
_BLEND_PARTS = 10
_TREES = 30
_MIN_PROBABILITY = 1e-6


class Rows(NamedTuple):
    """The models' inputs for N logged steps. States alone have only the first three fields.

    Attributes:
      point: standardised features, [N, D].
      state: a hash that is equal for equal observations, [N].
      mask: the allowed actions, [N, A], or None.
      action: the logged action's index, [N].
      outcome: what the reward model predicts: the reward, or the return from this step on, [N].
      fold: from 0 to `FOLDS` - 1, and the same throughout an episode or a cluster, [N].
    """

    point: np.ndarray
    state: np.ndarray
    mask: np.ndarray | None = None
    action: Any = None
    outcome: Any = None
    fold: Any = None

    def take(self, which: np.ndarray | slice) -> "Rows":
        return Rows._make(None if column is None else column[which] for column in self)

    def strided(self) -> "Rows":
        """Takes at most `MAX_ROWS` evenly spaced rows."""
        return self.take(slice(None, None, len(self.action) // MAX_ROWS + 1))

    def thinned(self) -> "Rows":
        """Samples at most `MAX_ROWS` rows, keeping all the rows of rare actions."""
        order = layout.mix(np.arange(len(self.action))).argsort()
        counts = np.bincount(self.action)
        caps = counts.max() * 0.9 ** np.arange(200)
        most = next(cap for cap in caps if counts.clip(max=cap).sum() <= MAX_ROWS)
        by_action = order[self.action[order].argsort(kind="stable")]
        return self.take(by_action[layout.counting(counts) < most])


Model: TypeAlias = Callable[[Rows], np.ndarray]  # Maps N states to a number per action, [N, A].


def fit_rewards(fit: Rows, check: Rows, num_actions: int, *, is_table: bool) -> Model:
    """Fits models of each action's mean outcome to `fit`, and blends them on `check`."""
    counts = np.bincount(fit.action, minlength=num_actions)
    means = (np.bincount(fit.action, fit.outcome, num_actions) + fit.outcome.mean()) / (counts + 1)
    models: list[Model] = [lambda rows: np.tile(means, (len(rows.point), 1))]
    if is_table:
        table = _Table(fit, num_actions)
        models += [table.mean_outcomes(means, prior) for prior in (0.01, 5)]
    if not is_table or len(np.unique(fit.state)) > SMALL_TABLE:
        few = fit.thinned()
        models += [
            _for_each_action(lambda: linear_model.RidgeCV((1, 30, 1e3, 3e4)), few, means),
            _for_each_action(lambda: _forest(ensemble.ExtraTreesRegressor), few, means),
            _boosted(few, means),
        ]

    def squared_error(predicted: np.ndarray) -> float:
        return float(np.square(predicted - check.outcome).mean())

    return _blend(models, check, squared_error)


def fit_propensities(fit: Rows, check: Rows, num_actions: int, *, is_table: bool) -> Model:
    """Fits models of the logging policy's probabilities to `fit`, and blends them on `check`."""
    shares = (np.bincount(fit.action, minlength=num_actions) + 0.01) / len(fit.action)
    scores: list[Model] = [lambda rows: np.tile(shares, (len(rows.point), 1))]
    if is_table:
        scores.append(_Table(fit, num_actions).action_counts(shares))
    if not is_table or len(np.unique(fit.state)) > SMALL_TABLE:
        scores += _classifiers(fit.strided(), shares)

    def log_loss(predicted: np.ndarray) -> float:
        return float(-np.log(predicted + _MIN_PROBABILITY).mean())

    return _blend([_normalized(model) for model in scores], check, log_loss)


def _blend(models: Sequence[Model], check: Rows, loss: Callable[[np.ndarray], float]) -> Model:
    """Returns the weighted mean of models with the least `loss` on the actions of `check`.

    It is built by greedy ensemble selection (Caruana et al., 2004).
    """
    each = np.array([model(check)[np.arange(len(check.action)), check.action] for model in models])
    counts, blends = np.zeros(len(models)), []
    for size in range(1, _BLEND_PARTS + 1):
        losses = [loss((counts @ each + one) / size) for one in each]
        counts[np.argmin(losses)] += 1
        blends.append((min(losses), counts / size))
    weights = min(blends, key=lambda pair: pair[0])[1]
    parts = [(weight, model) for weight, model in zip(weights, models, strict=True) if weight]
    return lambda rows: np.asarray(sum(w * model(rows) for w, model in parts), np.float32)


class _Table:
    """Counts and outcome sums for each distinct state and action. A new state has zeros."""

    def __init__(self, rows: Rows, num_actions: int) -> None:
        self._states, cells = np.unique(rows.state, return_inverse=True)
        where, shape = (cells, rows.action), (len(self._states) + 1, num_actions)
        self._counts = sparse.csr_array((np.ones(len(cells)), where), shape)
        self._sums = sparse.csr_array((rows.outcome, where), shape)

    def mean_outcomes(self, means: np.ndarray, prior: float) -> Model:
        """Predicts each cell's mean, shrunk towards its action's mean by `prior` pseudo-steps."""
        return lambda rows: (
            (self._read(self._sums, rows) + prior * means)
            / (self._read(self._counts, rows) + prior)
        )

    def action_counts(self, shares: np.ndarray) -> Model:
        return lambda rows: self._read(self._counts, rows) + shares

    def _read(self, table: sparse.csr_array, rows: Rows) -> np.ndarray:
        cells = self._states.searchsorted(rows.state).clip(max=len(self._states) - 1)
        return table[np.where(self._states[cells] == rows.state, cells, -1)].toarray()


def _common_actions(action: np.ndarray) -> np.ndarray:
    counts = np.bincount(action)
    common = np.argsort(-counts, kind="stable")[:_MAX_MODELLED_ACTIONS]
    return common[counts[common] >= _MIN_ROWS]


def _forest(kind: type, **options: Any) -> Any:
    return kind(_TREES, **{"min_samples_leaf": 2, "max_features": 0.4} | options, random_state=0)


def _for_each_action(make: Callable[[], Any], fit: Rows, means: np.ndarray) -> Model:
    fitted = {
        action: make().fit(fit.point[fit.action == action], fit.outcome[fit.action == action])
        for action in _common_actions(fit.action)
    }

    def predict(rows: Rows) -> np.ndarray:
        predicted = np.tile(means, (len(rows.point), 1))
        for action, model in fitted.items():
            predicted[:, action] = model.predict(rows.point)
        return predicted.clip(fit.outcome.min(), fit.outcome.max())

    return predict


def _boosted(fit: Rows, means: np.ndarray) -> Model:
    """Fits one gradient boosting model for all actions, so that they share what they learn."""
    common = _common_actions(fit.action)
    codes = np.full(len(means), len(common))
    codes[common] = np.arange(len(common))
    model = ensemble.HistGradientBoostingRegressor(
        max_iter=60,
        learning_rate=0.15,
        max_leaf_nodes=12,
        categorical_features=[0],
        early_stopping=len(fit.action) > 100,
        n_iter_no_change=5,
        random_state=0,
    ).fit(np.column_stack([codes[fit.action], fit.point]), fit.outcome)

    def predict(rows: Rows) -> np.ndarray:
        predicted = np.tile(means, (len(rows.point), 1))
        for code, action in enumerate(common):
            inputs = np.column_stack([np.full(len(rows.point), code), rows.point])
            predicted[:, action] = model.predict(inputs)
        return predicted.clip(fit.outcome.min(), fit.outcome.max())

    return predict


def _classifiers(fit: Rows, shares: np.ndarray) -> Iterator[Model]:
    """Yields logistic regression and a forest, each also sharpened for nearly greedy logs."""
    fit = fit.take(np.isin(fit.action, _common_actions(fit.action)))
    if len(np.unique(fit.action)) < 2:
        return
    leaf = max(2, len(fit.action) // 4_000)
    for model in (
        linear_model.LogisticRegression(max_iter=60),
        _forest(ensemble.ExtraTreesClassifier, min_samples_leaf=leaf),
    ):
        with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
            model.fit(fit.point, fit.action)
        for power in (1, 3):
            yield _probabilities(model, shares, power)


def _probabilities(model: Any, shares: np.ndarray, power: float) -> Model:
    def predict(rows: Rows) -> np.ndarray:
        sharpened = model.predict_proba(rows.point) ** power
        predicted = np.tile(shares, (len(rows.point), 1))
        predicted[:, model.classes_] = sharpened / sharpened.sum(axis=1, keepdims=True)
        return predicted

    return predict


def _normalized(scores: Model) -> Model:
    """Turns a model of `scores` into one of probabilities over the allowed actions."""

    def predict(rows: Rows) -> np.ndarray:
        allowed = (scores(rows) + _MIN_PROBABILITY) * (1 if rows.mask is None else rows.mask)
        return allowed / allowed.sum(axis=1, keepdims=True).clip(1e-300)

    return predict
