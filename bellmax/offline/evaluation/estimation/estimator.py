"""The doubly robust estimate of a policy's value (Dudik et al., 2011; Jiang and Li, 2016).

    value = mean of V(first state) + sum over steps of weight * (r + gamma * V(next) - V(state))

V is cross-fitted. A step's weight is the product of its episode's importance ratios so far, which
makes the estimate unbiased whatever V is. Once too few episodes keep any weight, the marginalised
weights of `fitted_q` take over. At a horizon of 1 this is augmented inverse propensity weighting.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from bellmax.datasets import Episodes
from bellmax.offline.evaluation.estimation import fitted_q, state_features
from bellmax.offline.evaluation.estimation.cross_fitting import CrossFit
from bellmax.offline.evaluation.estimation.logs import Choices, Logs, Question
from bellmax.offline.evaluation.estimation.weights import TrajectoryWeights

_MAX_STEPS = 500_000
_MAX_PREDICTIONS = 50_000_000
_MAX_OTHER_STEPS = 200_000
MIN_UNITS = 20
_MAX_UNSUPPORTED = 0.1
_MAX_NEGATIVE_WEIGHT = 1.0
_BIAS_PER_NAT = 4.0
_MAX_LOG_ODDS = 2.0
_MIN_WEIGHTED = 30  # Below this effective sample size, importance sampling is only noise.
_MAX_LOST_WEIGHT = 0.25
_PAST_THE_HORIZON = 1e-4  # The share of a return that the default horizon may leave out.
_Z = 1.96


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's value. A unit is a cluster or, without clusters, an episode.

    Attributes:
      value: the mean discounted return.
      influence: each unit's contribution to the sampling error, [U].
      other_variance: the variance that comes from units that were not evaluated on.
      error_factor: multiplies the standard error.
      unseen: how far down and up one more step with an extreme outcome would move the value.
      bias: how far down and up missing support or estimated propensities may have moved it.
      refusal: why the value cannot be estimated from these logs, if it cannot.
      facts: further results, by name.
    """

    value: float
    influence: np.ndarray
    other_variance: float = 0.0
    error_factor: float = 1.0
    unseen: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    bias: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    refusal: str | None = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)


class Terms(NamedTuple):
    """The parts of one policy's estimate.

    Attributes:
      values: each state's value V, [S].
      errors: each step's TD error, [N].
      ratio: 1 / propensity where the step took the policy's action, and otherwise 0, [N].
      visits: each step's share of the policy's discounted visits to states, [N].
      corrections: what each step adds to the model's value, [N].
      trajectories: the importance weights of the episodes' first steps.
    """

    values: np.ndarray
    errors: np.ndarray
    ratio: np.ndarray
    visits: np.ndarray
    corrections: np.ndarray
    trajectories: TrajectoryWeights


class Estimator:
    """Estimates any number of policies' values from the same episodes.

    Args:
      episodes: the episodes to evaluate on. As many are used as fit in memory.
      question: the discount factor and the horizon of the return.
      seed: the seed of the folds and the features.
      others: other episodes from the same source, to fit the reward and propensity models to. The
        policies may have learned from them. They are used if they are at least as large.

    Attributes:
      logs: the episodes as arrays.
      has_others: whether `others` are used.
      models: the predictions of the reward and propensity models.
    """

    def __init__(
        self, episodes: Episodes, question: Question, seed: int = 0, others: Episodes | None = None
    ) -> None:
        if others is not None and others.steps < episodes.steps:
            others = None
        episodes = episodes.at_most(min(_MAX_STEPS, _MAX_PREDICTIONS // episodes.spec.num_actions))
        self.episodes, self.has_others = episodes, others is not None
        self.logs, self.question, self._seed = Logs(episodes, seed), question, seed
        discount, steps = question.gamma if question.horizon > 1 else 0.0, None
        if others is not None:
            others = others.at_most(_MAX_OTHER_STEPS)
            steps = Logs(others, seed, self.logs.project).steps(others.returns_to_go(discount))
        self.models = CrossFit(self.logs, episodes.returns_to_go(discount), steps)
        returns = episodes.returns(question.gamma, question.horizon)
        self._lowest, self._highest = returns.min(), returns.max()

    def estimate(self, choices: Choices) -> Estimate:
        logs, terms = self.logs, self.terms(choices, self.models.ratios(choices.action))
        value, influence = self._sum(terms)
        weight = terms.visits * terms.ratio
        unsupported = self.unsupported(choices.action, terms.ratio, terms.visits)
        refusal = self._refusal(unsupported, terms.visits)
        lowest = min(self._lowest, np.quantile(terms.values[logs.starts], 0.01))
        highest = max(self._highest, np.quantile(terms.values[logs.starts], 0.99))
        if refusal:  # The fit may have diverged.
            value = float(np.clip(value, self._lowest, self._highest))
        extremes = np.maximum([-terms.errors.min(), terms.errors.max()], 0)
        return Estimate(
            value=value,
            influence=influence,
            # A normal interval is too narrow where a few heavy steps, or rare outcomes, matter.
            unseen=np.abs(weight).max() * extremes,
            bias=unsupported * np.maximum([value - lowest, highest - value], 0)
            + self._propensity_bias(terms)
            + _PAST_THE_HORIZON * abs(value),
            refusal=refusal,
            facts=self._importance_sampling(terms)
            | {"agreement": float((terms.ratio > 0).mean()), "unsupported": unsupported},
        )

    def rough_estimate(self, choices: Choices) -> tuple[float, np.ndarray]:
        """Returns a value and its influences from clipped ratios: biased, but less noisy."""
        ratio = self.models.ratios(choices.action).clip(max=np.sqrt(len(self.logs)))
        terms = self.terms(choices, ratio)
        value, influence = self._sum(terms)
        # A fit that has diverged shows nothing, so it gets an infinite standard error.
        return value, influence + (np.inf if _extrapolates(terms.visits) else 0)

    def logged(self, whole: Episodes) -> Estimate:
        """Estimates the logging policy's value from `whole`, of which these are a random part."""
        logs, (gamma, horizon, _) = self.logs, self.question
        returns, time = whole.returns(gamma, horizon), logs.time[: len(logs)]
        discount = gamma**time * (time < horizon)
        own = np.bincount(logs.episode, discount * logs.reward)[logs.episode[logs.starts]]
        value = float(returns.mean())
        if (is_cut := (logs.successor >= len(logs)) & (time + 1 < horizon)).any():
            terms = self.terms(None, np.ones(len(logs)))
            future = discount * gamma * terms.values[logs.successor] * is_cut
            rest = np.bincount(logs.episode, future)[logs.episode[logs.starts]]
            value += rest.mean()
            if np.abs(rest).mean() > 0.01 * np.abs(own).mean():  # The model's errors count too.
                return Estimate(value=value, influence=self._sum(terms)[1])
        influence = self._by_unit(logs.starts, (own - returns.mean()) / len(returns))
        units = np.unique(whole.units, return_inverse=True)[1]
        every = np.bincount(units, (returns - returns.mean()) / len(returns))
        others = max(0.0, np.square(every).sum() - np.square(influence).sum())
        return Estimate(value=value, influence=influence, other_variance=others)

    def unsupported(self, action: np.ndarray, ratio: np.ndarray, visits: np.ndarray) -> float:
        """Estimates the policy's discounted probability of an action that is never logged there.

        The ratios average 1 wherever the logs can take the action, and are 0 elsewhere. So this is
        the shortfall of their weighted sum, beyond what sampling noise explains.
        """
        logs, steps = self.logs, np.arange(len(ratio))
        shortfalls = self._by_unit(steps, visits * (1 - ratio))
        noise = np.sqrt(len(shortfalls) * shortfalls.var() + np.abs(visits * ratio).max() ** 2)
        is_impossible = action[steps] < 0
        if logs.mask is not None:
            is_impossible |= ~logs.mask[steps, action[steps]]
        return float(np.clip(max(shortfalls.sum() - _Z * noise, visits[is_impossible].sum()), 0, 1))

    def terms(self, choices: Choices | None, ratio: np.ndarray) -> Terms:
        """Fits the values of a policy, or with None those of the logging policy."""
        logs, (gamma, horizon, _) = self.logs, self.question
        trajectories = TrajectoryWeights(logs, ratio, horizon)
        if horizon == 1 and choices:
            predicted = self.models.outcomes[np.arange(len(logs.time)), choices.action]
            fit = fitted_q.Fit(predicted * (logs.time == 0), *np.zeros((2, len(logs))))
        else:
            features = self._features(choices)
            fit = fitted_q.fit(logs, self.question, features, ratio, trajectories.reliable_steps)
        future = gamma * fit.values[logs.successor] * (logs.successor >= 0)
        is_within = logs.time[: len(logs)] < horizon
        errors = (logs.reward + future - fit.values[: len(logs)]) * is_within
        exact, time = np.zeros(len(logs)), logs.time[trajectories.rows]
        weights = gamma**time * trajectories.before / len(logs.starts)
        exact[trajectories.rows] = np.where(time < trajectories.reliable_steps, weights, 0)
        corrections = ratio * (exact * errors + fit.corrections)
        return Terms(fit.values, errors, ratio, exact + fit.visits, corrections, trajectories)

    def _features(self, choices: Choices | None) -> state_features.Matrix:
        if choices and choices.memory is not None:
            logs = self.logs.with_memory(choices.memory)
            features = state_features.of(logs, self._seed)
        else:
            logs, features = self.logs, self._state_features
        if logs.is_table or not choices:
            return features
        return state_features.with_actions(features, choices.action)

    @functools.cached_property
    def _state_features(self) -> state_features.Matrix:
        return state_features.of(self.logs, self._seed)

    def _propensity_bias(self, terms: Terms) -> float:
        """Approximates the bias that estimated propensities may cause.

        The bias is the product of the errors of the propensities and of the values. This is the
        estimate's sensitivity to the propensities' log odds, times a guess at that product.
        """
        is_estimated = np.isnan(self.logs.propensity) & (terms.ratio > 0)
        if not is_estimated.any():
            return 0.0
        sensitivity = np.abs(terms.visits * (terms.ratio - 1) * terms.errors)[is_estimated].sum()
        log_odds_error = min(_BIAS_PER_NAT * self.models.propensity_error, _MAX_LOG_ODDS)
        return float(sensitivity * log_odds_error)

    def _sum(self, terms: Terms) -> tuple[float, np.ndarray]:
        """Returns the estimate, and each unit's influence on it."""
        starts = self.logs.starts
        value = float(terms.values[starts].mean() + terms.corrections.sum())
        influence = self._by_unit(starts, (terms.values[starts] - value) / len(starts))
        return value, influence + self._by_unit(slice(len(self.logs)), terms.corrections)

    def _by_unit(self, states: np.ndarray | slice, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.logs.unit[states], terms, self.logs.num_units)

    def _importance_sampling(self, terms: Terms) -> dict[str, Any]:
        """Returns self-normalised estimates from trajectory weights, if enough of them remain."""
        logs, weights, gamma = self.logs, terms.trajectories, self.question.gamma
        plain = robust = None
        size = weights.effective_episodes()
        if size >= _MIN_WEIGHTED and abs(weights.mean_weight() - 1) <= _MAX_LOST_WEIGHT:
            rest = gamma * terms.values[logs.successor] * (logs.successor >= len(logs))
            plain = weights.self_normalized(logs.reward + rest, gamma)
            robust = float(terms.values[logs.starts].mean())
            robust += weights.self_normalized(terms.errors, gamma)
        estimates = {"importance_sampling": plain, "doubly_robust": robust}
        return estimates | {"effective_sample_size": size}

    def _refusal(self, unsupported: float, visits: np.ndarray) -> str | None:
        explore = "Log with more exploration, or train a more conservative policy."
        if (count := self.episodes.num_independent_units) < MIN_UNITS:
            return (
                f"Only {count} independent episode(s) or cluster(s) are held out, and it needs "
                f"{MIN_UNITS}. Log more."
            )
        if _extrapolates(visits):
            return f"The policy would drift into states that the logs do not reach. {explore}"
        if unsupported > _MAX_UNSUPPORTED:
            return (
                f"In up to {unsupported:.0%} of its episodes, the policy would act where the logs "
                f"hardly ever took its action. {explore}"
            )
        return None


def _extrapolates(visits: np.ndarray) -> bool:
    """Returns whether matching the policy's states to the logs needs large negative weights."""
    return not -visits[visits < 0].sum() <= _MAX_NEGATIVE_WEIGHT * visits.sum()
