"""Predictions for each logged state, from models that have never seen its episode or cluster."""

import functools
from collections.abc import Callable

import numpy as np
from sklearn import isotonic

from bellmax.offline.evaluation.estimation import models
from bellmax.offline.evaluation.estimation.logs import Logs
from bellmax.offline.evaluation.estimation.models import FOLDS, Model, Rows


class CrossFit:
    """Fits the reward model and the propensity model when they are first needed.

    Args:
      logs: the states to predict for.
      outcome: what the reward model predicts, for each of their steps, [N].
      others: steps of other episodes from the same source. If they are given, one model is fitted
        to them alone. Otherwise each fold of `logs` is predicted from the other folds.
    """

    def __init__(self, logs: Logs, outcome: np.ndarray, others: Rows | None) -> None:
        self._logs, self._steps, self._others = logs, logs.steps(outcome), others
        self._states = Rows(logs.point, logs.state, logs.mask)

    @functools.cached_property
    def outcomes(self) -> np.ndarray:
        """Each action's predicted outcome in each state, [S, A]."""
        return self._predict(models.fit_rewards)

    @functools.cached_property
    def propensities(self) -> np.ndarray:
        """The probability that the logs take each action in each state, [S, A]."""
        return self._predict(models.fit_propensities)

    @functools.cached_property
    def propensity_error(self) -> float:
        """How far the propensity model is from having learned the logging policy, in nats.

        That cannot be observed. The proxy is how much the last two thirds of the data improved the
        held-out log loss, beyond noise. A small table's errors are only noise, so it gets 0.
        """
        logs, steps = self._logs, np.arange(len(self._logs))
        if logs.is_table and len(np.unique(logs.state)) <= models.SMALL_TABLE:
            return 0.0
        smaller = self._predict(models.fit_propensities, thinning=3)
        gains = np.log(self.propensities[steps, logs.action] / smaller[steps, logs.action])
        return max(0.0, float(gains.mean() - gains.std() / np.sqrt(len(gains))))

    def ratios(self, action: np.ndarray) -> np.ndarray:
        """Returns 1 / propensity where a step took the policy's `action` [S], and otherwise 0, [N].

        A propensity that the logs lack comes from the model. Isotonic regression first calibrates
        those to how often the logs really took the policy's action (van der Laan et al., 2024,
        https://arxiv.org/abs/2411.06342). So no weight needs clipping.
        """
        logs = self._logs
        action, propensity = action[: len(logs)], logs.propensity.copy()
        matches = action == logs.action
        if (lacking := np.isnan(propensity)).any():
            scores = (self.propensities[np.arange(len(logs)), action] * (action >= 0))[lacking]
            calibration = isotonic.IsotonicRegression(out_of_bounds="clip")
            propensity[lacking] = calibration.fit_transform(scores.astype(float), matches[lacking])
        return np.divide(1, propensity, out=np.zeros(len(logs)), where=matches)

    def _predict(self, fit: Callable[..., Model], thinning: int = 1) -> np.ndarray:
        """Predicts with `fit`'s models, which get 1 / `thinning` of their usual rows, [S, A]."""
        logs = self._logs

        def fit_model(steps: Rows, validation_fold: int) -> Model:
            training = validation = steps  # With very few units, none can be spared.
            if 0 < (is_spared := steps.fold == validation_fold).mean() < 1:
                training, validation = steps.take(~is_spared), steps.take(is_spared)
            if thinning > 1:
                usual = min(len(training.action), models.MAX_ROWS)
                training = training.take(slice(usual // thinning + 1))
            return fit(training, validation.strided(), logs.num_actions, is_table=logs.is_table)

        if self._others is not None:
            return fit_model(self._others, 0)(self._states)
        predicted = np.zeros((len(logs.point), logs.num_actions), np.float32)
        for fold in np.unique(logs.fold):
            rest = self._steps.fold != fold
            steps = self._steps.take(rest) if rest.any() else self._steps  # Refused later.
            model = fit_model(steps, (fold + 1) % FOLDS)
            predicted[logs.fold == fold] = model(self._states.take(logs.fold == fold))
        return predicted
