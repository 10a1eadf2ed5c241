"""The simple policies that every candidate is compared with."""

from typing import NamedTuple

import numpy as np

from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Choices


class Baselines(NamedTuple):
    """Each baseline's actions in the logged states.

    Attributes:
      likeliest: takes the action that the logging policy most likely takes.
      single_action: takes the first allowed action of `ranking`.
      simple_model: takes the action with the best predicted outcome, among those that the logs
        take in such states.
      ranking: the actions by their mean predicted outcome, best first, [A].
    """

    likeliest: Choices
    single_action: Choices
    simple_model: Choices
    ranking: np.ndarray

    @classmethod
    def of(cls, estimator: Estimator) -> "Baselines":
        logs, outcomes = estimator.logs, estimator.models.outcomes
        propensities = estimator.models.propensities
        allowed = np.ones(outcomes.shape, bool) if logs.mask is None else logs.mask

        def best(scores: np.ndarray, among: np.ndarray) -> Choices:
            return Choices(np.where(among, scores, -np.inf).argmax(axis=1))

        means = outcomes[: len(logs)].mean(axis=0)
        is_taken = propensities >= rare_probability(logs.num_actions) / 10
        return cls(
            likeliest=best(propensities, allowed),
            single_action=best(means, allowed),
            simple_model=best(outcomes, allowed & is_taken),
            ranking=np.argsort(-means, kind="stable"),
        )


def rare_probability(num_actions: int) -> float:
    """Returns the propensity below which an action counts as hardly ever taken."""
    return min(0.02, 0.2 / num_actions)
