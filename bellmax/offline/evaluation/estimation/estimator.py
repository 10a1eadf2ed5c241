"""The doubly robust estimate of a policy's value (Dudik et al., 2011; Jiang and Li, 2016).

    value = mean of V(first state) + sum over steps of weight * (r + gamma * V(next) - V(state))

V is cross-fitted. A step's weight is the product of its episode's action ratios so far, which makes
the estimate unbiased whatever V is. Once too few episodes keep any such weight, the marginalised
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
from bellmax.offline.evaluation.estimation.weights import TrajectoryWeights, action_ratios

_MOST_STEPS = 500_000
_MOST_PREDICTIONS = 50_000_000
_MOST_OTHER_STEPS = 200_000
_FEWEST_UNITS = 20
_MOST_UNSUPPORTED = 0.1
_MOST_NEGATIVE_WEIGHT = 1.0
_UNSEEN_STEPS = 1.0
_BIAS_PER_NAT = 4.0
_MOST_LOG_ODDS = 2.0
_FEWEST_WEIGHTED = 30  # Below this effective sample size, importance sampling is only noise.
_MOST_LOST_WEIGHT = 0.25
_PAST_THE_HORIZON = 1e-4  # The share of a return that the default horizon may leave out.
_Z = 1.96


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's value. A unit is a cluster or, without clusters, an episode.

    Attributes:
      value: the mean discounted return.
      influence: each unit's share of the sampling error, [U].
      other_variance: the variance that comes from units that were not evaluated on.
      error_factor: how much larger the sampling error is than the units alone show.
      unseen: how far below and above a few more steps with extreme outcomes would move it.
      bias: how far below and above it may lie for want of support, or of true propensities.
      refusal: why the logs cannot tell its value, if they cannot.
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
      values: V, [S].
      errors: each step's TD error, [N].
      ratio: 1 / propensity where the step took the policy's action, and otherwise 0, [N].
      visits: each step's share of the policy's discounted visits to states, [N].
      corrections: what each step adds to the model's value, [N].
      trajectories: the weights of the first steps.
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
      episodes: those that the estimates come from.
      question: the return.
      seed: of the folds and the features.
      others: other episodes from the same source, which the reward and propensity models are then
        fitted to. The policies may have learned from them.

    Attributes:
      logs: the episodes as arrays.
      has_others: whether `others` were given.
      models: the predictions of the reward and propensity models.
    """

    def __init__(
        self, episodes: Episodes, question: Question, seed: int = 0, others: Episodes | None = None
    ) -> None:
        self.episodes, self.has_others = episodes, others is not None
        self.logs, self.question, self._seed = Logs.of(episodes, seed), question, seed
        discount = question.gamma if question.horizon > 1 else 0.0
        steps = None
        if others is not None:
            steps = Logs.of(others, seed, self.logs.project).steps(others.returns_to_go(discount))
        self.models = CrossFit(self.logs, episodes.returns_to_go(discount), steps)
        returns = episodes.returns(question.gamma, question.horizon)
        self._lowest, self._highest = returns.min(), returns.max()

    @classmethod
    def of(cls, episodes: Episodes, question: Question, seed: int, others: Episodes) -> "Estimator":
        """Takes no more episodes than fit in memory, and `others` only if they are the majority."""
        most = min(_MOST_STEPS, _MOST_PREDICTIONS // episodes.spec.num_actions)
        helpers = others.at_most(_MOST_OTHER_STEPS) if others.steps >= episodes.steps else None
        return cls(episodes.at_most(most), question, seed, helpers)

    def estimate(self, choices: Choices) -> Estimate:
        logs, terms = self.logs, self.terms(choices)
        value, influence = self._sum(terms)
        weight = terms.visits * terms.ratio
        unsupported = self.unsupported(choices.action, terms.ratio, terms.visits)
        refusal = self._refusal(unsupported, terms.visits)
        lowest = min(self._lowest, np.quantile(terms.values[logs.starts], 0.01))
        highest = max(self._highest, np.quantile(terms.values[logs.starts], 0.99))
        if refusal:  # The fit may have run away.
            value = float(np.clip(value, self._lowest, self._highest))
        extremes = np.maximum([-terms.errors.min(), terms.errors.max()], 0)
        return Estimate(
            value=value,
            influence=influence,
            # A normal interval is too narrow where a few heavy steps, or rare outcomes, matter.
            unseen=_UNSEEN_STEPS * np.abs(weight).max() * extremes,
            bias=unsupported * np.maximum([value - lowest, highest - value], 0)
            + self._propensity_bias(terms)
            + _PAST_THE_HORIZON * abs(value),
            refusal=refusal,
            facts=self._importance_sampling(terms)
            | {"agreement": float((terms.ratio > 0).mean()), "unsupported": unsupported},
        )

    def rough_estimate(self, choices: Choices) -> tuple[float, np.ndarray]:
        """A value and its influences, with clipped ratios: biased, but steadier for comparisons."""
        ratio = self.ratios(choices.action).clip(max=np.sqrt(len(self.logs)))
        terms = self._terms(choices, ratio)
        value, influence = self._sum(terms)
        # A fit that has run away can show nothing, so it counts as infinitely unsure.
        return value, influence + (np.inf if _extrapolates(terms.visits) else 0)

    def logged(self, whole: Episodes) -> Estimate:
        """The logging policy's value, from the `whole` episodes that these are a random part of."""
        logs, (gamma, horizon, _) = self.logs, self.question
        returns, time = whole.returns(gamma, horizon), logs.time[: len(logs)]
        discount = gamma**time * (time < horizon)
        own = np.bincount(logs.episode, discount * logs.reward)[logs.episode[logs.starts]]
        value = float(returns.mean())
        if (is_cut := (logs.successor >= len(logs)) & (time + 1 < horizon)).any():
            terms = self._terms(None, np.ones(len(logs)))
            lost = np.bincount(
                logs.episode, discount * gamma * terms.values[logs.successor] * is_cut
            )
            rest = lost[logs.episode[logs.starts]]
            value += rest.mean()
            if np.abs(rest).mean() > 0.01 * np.abs(own).mean():  # The model's errors count too.
                return Estimate(value=value, influence=self._sum(terms)[1])
        influence = self._by_unit(logs.starts, (own - returns.mean()) / len(returns))
        units = np.unique(whole.units, return_inverse=True)[1]
        every = np.bincount(units, (returns - returns.mean()) / len(returns))
        others = max(0.0, np.square(every).sum() - np.square(influence).sum())
        return Estimate(value=value, influence=influence, other_variance=others)

    def ratios(self, action: np.ndarray) -> np.ndarray:
        """1 / propensity where a step took `action` [S], and otherwise 0, [N]."""
        return action_ratios(self.logs, action, lambda: self.models.propensities)

    def terms(self, choices: Choices) -> Terms:
        return self._terms(choices, self.ratios(choices.action))

    def unsupported(self, action: np.ndarray, ratio: np.ndarray, visits: np.ndarray) -> float:
        """The policy's discounted probability of a state where the logs never take its action.

        The ratios average 1 wherever the logs can take the action, and are 0 elsewhere. So this is
        what their weighted sum lacks, beyond the lack that luck explains.
        """
        logs, steps = self.logs, np.arange(len(ratio))
        lacks = self._by_unit(steps, visits * (1 - ratio))
        luck = np.sqrt(len(lacks) * lacks.var() + np.abs(visits * ratio).max() ** 2)
        is_impossible = action[steps] < 0
        if logs.mask is not None:
            is_impossible |= ~logs.mask[steps, action[steps]]
        return float(np.clip(max(lacks.sum() - _Z * luck, visits[is_impossible].sum()), 0, 1))

    def _terms(self, choices: Choices | None, ratio: np.ndarray) -> Terms:
        logs, (gamma, horizon, _) = self.logs, self.question
        trajectories = TrajectoryWeights(logs, ratio, horizon)
        if horizon == 1 and choices:
            predicted = self.models.outcomes[np.arange(len(logs.time)), choices.action]
            fit = fitted_q.Fit(predicted * (logs.time == 0), *np.zeros((2, len(logs))))
        else:
            features = self._features(choices)
            fit = fitted_q.fit(logs, self.question, features, ratio, trajectories.reliable_steps)
        future = gamma * fit.values[logs.successor] * (logs.successor >= 0)
        errors = (logs.reward + future - fit.values[: len(logs)]) * (
            logs.time[: len(logs)] < horizon
        )
        exact, time = np.zeros(len(logs)), logs.time[trajectories.rows]
        exact[trajectories.rows] = np.where(
            time < trajectories.reliable_steps,
            gamma**time * trajectories.before / len(logs.starts),
            0,
        )
        corrections = ratio * (exact * errors + fit.corrections)
        return Terms(fit.values, errors, ratio, exact + fit.visits, corrections, trajectories)

    def _features(self, choices: Choices | None) -> Any:
        logs, features = self.logs, self._state_features
        if choices and choices.memory is not None:
            logs = logs.with_memory(choices.memory)
            features = self._features_of(logs)
        if logs.is_table or not choices:
            return features
        return state_features.with_actions(features, choices.action)

    @functools.cached_property
    def _state_features(self) -> Any:
        return self._features_of(self.logs)

    def _features_of(self, logs: Logs) -> Any:
        if logs.is_table:
            return state_features.of_table(logs)
        return state_features.smooth(logs, self._seed)

    def _propensity_bias(self, terms: Terms) -> float:
        """How far estimated propensities may be misleading the estimate.

        The bias is the product of the errors of the propensities and of the values. This is the
        estimate's sensitivity to the propensities' log odds, times a guess at that product.
        """
        is_estimated = np.isnan(self.logs.propensity) & (terms.ratio > 0)
        if not is_estimated.any():
            return 0.0
        sensitivity = np.abs(terms.visits * (terms.ratio - 1) * terms.errors)[is_estimated].sum()
        return float(
            sensitivity * min(_BIAS_PER_NAT * self.models.propensity_error, _MOST_LOG_ODDS)
        )

    def _sum(self, terms: Terms) -> tuple[float, np.ndarray]:
        """The estimate, and each unit's influence on it."""
        starts = self.logs.starts
        value = float(terms.values[starts].mean() + terms.corrections.sum())
        influence = self._by_unit(starts, (terms.values[starts] - value) / len(starts))
        return value, influence + self._by_unit(slice(len(self.logs)), terms.corrections)

    def _by_unit(self, states: Any, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.logs.unit[states], terms, self.logs.num_units)

    def _importance_sampling(self, terms: Terms) -> dict[str, Any]:
        """The self-normalised estimates from trajectory weights alone, where those say enough."""
        logs, weights, gamma = self.logs, terms.trajectories, self.question.gamma
        plain = robust = None
        size = weights.effective_episodes()
        if size >= _FEWEST_WEIGHTED and abs(weights.mean_weight() - 1) <= _MOST_LOST_WEIGHT:
            rest = gamma * terms.values[logs.successor] * (logs.successor >= len(logs))
            plain = weights.self_normalized(logs.reward + rest, gamma)
            robust = float(terms.values[logs.starts].mean())
            robust += weights.self_normalized(terms.errors, gamma)
        return {
            "importance_sampling": plain,
            "doubly_robust": robust,
            "effective_sample_size": size,
        }

    def _refusal(self, unsupported: float, visits: np.ndarray) -> str | None:
        explore = "Log with more exploration, or train a more conservative policy."
        if (count := len(np.unique(self.logs.unit[self.logs.starts]))) < _FEWEST_UNITS:
            return (
                f"Only {count} independent episode(s) or cluster(s) are held out, and it takes "
                f"{_FEWEST_UNITS}. Log more."
            )
        if _extrapolates(visits):
            return f"The policy would drift into states that the logs do not reach. {explore}"
        if unsupported > _MOST_UNSUPPORTED:
            return (
                f"In up to {unsupported:.0%} of its episodes, the policy would act where the logs "
                f"hardly ever took its action. {explore}"
            )
        return None


def _extrapolates(visits: np.ndarray) -> bool:
    """Whether the policy's states are a mix of the logged ones only with large negative weights."""
    return not -visits[visits < 0].sum() <= _MOST_NEGATIVE_WEIGHT * visits.sum()
