"""The reward model and the propensity model: blends of scikit-learn's, chosen by held-out error."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn import clone, ensemble, exceptions, linear_model

from bellmax.datasets import layout

FOLDS = 5
MAX_ROWS = 20_000  # One model is fitted to at most this many rows.
_MAX_MODELLED_ACTIONS = 64  # Rarer actions get only their mean reward and their frequency.
_MIN_ROWS = 8  # An action needs this many rows to get a model of its own.
SMALL_TABLE = 1_000  # With at most this many distinct states, a table is all that is fitted.
_BLEND_PARTS = 10
_FOREST = {"n_estimators": 30, "max_features": 0.4, "random_state": 0}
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


def rare_probability(num_actions: int) -> float:
    """Returns the propensity below which an action counts as hardly ever taken."""
    return min(0.02, 0.2 / num_actions)


def fit_rewards(fit: Rows, check: Rows, num_actions: int, *, is_table: bool) -> Model:
    """Fits models of each action's mean outcome to `fit`, and blends them on `check`."""
    counts = np.bincount(fit.action, minlength=num_actions)
    means = (np.bincount(fit.action, fit.outcome, num_actions) + fit.outcome.mean()) / (counts + 1)
    models: list[Model] = [lambda rows: np.tile(means, (len(rows.point), 1))]
    if is_table:
        sums, visits = _table(fit, fit.outcome, num_actions), _table(fit, 1, num_actions)

        def shrunk_means(prior: float) -> Model:
            """Shrinks each cell's mean towards its action's mean by `prior` pseudo-steps."""
            return lambda rows: (sums(rows) + prior * means) / (visits(rows) + prior)

        models += [shrunk_means(0.01), shrunk_means(5)]
    if not is_table or len(np.unique(fit.state)) > SMALL_TABLE:
        few = fit.thinned()
        models += [_by_action(one, few, means) for one in _regressors(few, num_actions)]
    return _blend(models, check, lambda predicted: np.square(predicted - check.outcome).mean())


def fit_propensities(fit: Rows, check: Rows, num_actions: int, *, is_table: bool) -> Model:
    """Fits models of the logging policy's probabilities to `fit`, and blends them on `check`."""
    shares = (np.bincount(fit.action, minlength=num_actions) + 0.01) / len(fit.action)
    scores: list[Model] = [lambda rows: np.tile(shares, (len(rows.point), 1))]
    if is_table:
        visits = _table(fit, 1, num_actions)
        scores.append(lambda rows: visits(rows) + shares)
    if not is_table or len(np.unique(fit.state)) > SMALL_TABLE:
        scores += _classifiers(fit.strided(), shares)
    models = [_normalized(model) for model in scores]
    return _blend(models, check, lambda predicted: -np.log(predicted + _MIN_PROBABILITY).mean())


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


def _table(fit: Rows, terms: np.ndarray | int, num_actions: int) -> Model:
    """Sums the `terms` [N] for each distinct state and action. A new state gets zeros."""
    states, cells = np.unique(fit.state, return_inverse=True)
    shape = (len(states) + 1, num_actions)
    sums = sparse.csr_array((np.full(len(cells), terms, float), (cells, fit.action)), shape)

    def look_up(rows: Rows) -> np.ndarray:
        nearest = states.searchsorted(rows.state).clip(max=len(states) - 1)
        return sums[np.where(states[nearest] == rows.state, nearest, -1)].toarray()

    return look_up


def _common_actions(action: np.ndarray) -> np.ndarray:
    counts = np.bincount(action)
    common = np.argsort(-counts, kind="stable")[:_MAX_MODELLED_ACTIONS]
    return common[counts[common] >= _MIN_ROWS]


def _regressors(fit: Rows, num_actions: int) -> Iterator[dict[int, Callable]]:
    """Yields ridge regression, a forest and boosting, each as a function for each common action."""
    common = _common_actions(fit.action)
    own_rows = {action: fit.take(fit.action == action) for action in common}
    for model in (
        linear_model.RidgeCV((1, 30, 1e3, 3e4)),
        ensemble.ExtraTreesRegressor(**_FOREST, min_samples_leaf=2),
    ):
        yield {a: clone(model).fit(own.point, own.outcome).predict for a, own in own_rows.items()}
    # Gradient boosting takes the action as an input, so that the actions share what they learn.
    codes = np.full(num_actions, len(common))
    codes[common] = np.arange(len(common))
    boosted = ensemble.HistGradientBoostingRegressor(
        max_iter=60,
        learning_rate=0.15,
        max_leaf_nodes=12,
        categorical_features=[0],
        early_stopping=len(fit.action) > 100,
        n_iter_no_change=5,
        random_state=0,
    ).fit(np.column_stack([codes[fit.action], fit.point]), fit.outcome)

    def predict(code: int, point: np.ndarray) -> np.ndarray:
        return boosted.predict(np.column_stack([np.full(len(point), code), point]))

    yield {action: functools.partial(predict, codes[action]) for action in common}


def _by_action(regressors: dict[int, Callable], fit: Rows, means: np.ndarray) -> Model:
    """Joins the actions' regressors into one model. An action without one gets its mean."""

    def predict(rows: Rows) -> np.ndarray:
        predicted = np.tile(means, (len(rows.point), 1))
        for action, regressor in regressors.items():
            predicted[:, action] = regressor(rows.point)
        return predicted.clip(fit.outcome.min(), fit.outcome.max())

    return predict


def _classifiers(fit: Rows, shares: np.ndarray) -> Iterator[Model]:
    """Yields logistic regression and a forest, each also sharpened for nearly greedy logs."""
    fit = fit.take(np.isin(fit.action, _common_actions(fit.action)))
    if len(np.unique(fit.action)) < 2:
        return
    leaf = max(2, len(fit.action) // 4_000)

    def predict(model: Any, power: float, rows: Rows) -> np.ndarray:
        sharpened = model.predict_proba(rows.point) ** power
        predicted = np.tile(shares, (len(rows.point), 1))
        predicted[:, model.classes_] = sharpened / sharpened.sum(axis=1, keepdims=True)
        return predicted

    forest = ensemble.ExtraTreesClassifier(**_FOREST, min_samples_leaf=leaf)
    for model in (linear_model.LogisticRegression(max_iter=60), forest):
        with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
            model.fit(fit.point, fit.action)
        yield from (functools.partial(predict, model, power) for power in (1, 3))


def _normalized(scores: Model) -> Model:
    """Turns a model of `scores` into one of probabilities over the allowed actions."""

    def predict(rows: Rows) -> np.ndarray:
        allowed = (scores(rows) + _MIN_PROBABILITY) * (1 if rows.mask is None else rows.mask)
        return allowed / allowed.sum(axis=1, keepdims=True).clip(1e-300)

    return predict
