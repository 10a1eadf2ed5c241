"""From a policy's actions in the logged states to its value, and how far that may be off."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from bellmax.offline.evaluation.estimation import behaviour, features, fitted_q
from bellmax.offline.evaluation.estimation.fitted_q import Fit
from bellmax.offline.evaluation.estimation.importance_sampling import Weighted
from bellmax.offline.evaluation.estimation.logs import Choices, Logs, Question
from bellmax.offline.evaluation.estimation.thin_cells import ThinCells

_FEWEST_EPISODES = 20
_FEWEST_EFFECTIVE = 10
_MOST_UNSUPPORTED = 0.1
_MOST_EXTRAPOLATION = 0.5
_FEWEST_WEIGHTED = 30  # Below this effective sample size, importance sampling is only noise.
_TRUSTED_EPISODES = 100  # From this effective sample size on, importance sampling has a say.
_MOST_LOST_WEIGHT = 0.25
_RESAMPLES = 60
_LENGTHS = (1.0, 0.5)  # Of the waves of the two smooth fits.
_Z = 1.96


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's value.

    Attributes:
      value: the mean discounted return.
      influence: each judging episode's share of the sampling error, [E].
      other_variance: the variance that comes from other episodes.
      error_factor: how much larger that error is than the episodes alone show.
      doubt: random errors beyond that, as 95% margins below and above.
      bias: how far below and above the logs or the model may mislead.
      effective: the number of episodes that it rests on, in effect.
      refusal: why the logs cannot tell its value, if they cannot.
      halfway_gain: what it is ranked by in place of its value, if any rival is refused.
      facts: further results, by name.
    """

    value: float
    influence: np.ndarray
    other_variance: float = 0.0
    error_factor: float = 1.0
    doubt: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    bias: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    effective: float = math.inf
    refusal: str | None = None
    halfway_gain: float | None = None
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def standing(self) -> float:
        return self.value if self.halfway_gain is None else self.halfway_gain


class _Fitted(NamedTuple):
    fit: Fit
    unsupported: float
    model_error: float  # A 95% margin.


class Judge:
    """Estimates any number of policies' values from the same episodes.

    Args:
      logs: the episodes that judge.
      question: the return.
      returns: those of all the whole episodes that the logs are a random part of.
      seed: of the models.

    Attributes:
      logged: the logging policy's value.
    """

    def __init__(self, logs: Logs, question: Question, returns: np.ndarray, seed: int) -> None:
        self._logs, self._question, self._returns, self._seed = logs, question, returns, seed
        rng = np.random.default_rng(seed)
        self._behaviour = behaviour.Counted(logs) if logs.is_table else behaviour.Learned(logs, rng)
        on_policy = fitted_q.fit(logs, question, self._features(None, 0), np.ones(len(logs)))
        own, rest = self._own_returns(on_policy.state_values)
        self._range = np.array(
            [min(returns.min(), (own + rest).min()), max(returns.max(), (own + rest).max())]
        )
        self.logged = self._logged(returns, own, rest, on_policy)
        # A model that cannot reproduce the logged policy's value is that much off.
        noise = _Z * (own + rest).std() / math.sqrt(len(own))
        self._misfit = max(0, abs(on_policy.value - (own + rest).mean()) - noise)

    def with_memory(self, memory: np.ndarray) -> "Judge":
        """The judge of a policy that has this `memory` in the logged states, [S, M]."""
        return Judge(self._logs.with_memory(memory), self._question, self._returns, self._seed)

    def likeliest(self) -> Choices:
        """The policy that always takes the action that the logs would most likely take."""
        action = self._behaviour.likeliest()
        return Choices(action, np.zeros(len(action)))

    def estimate(self, choices: Choices) -> Estimate:
        logs = self._logs
        ratio, chance = self._ratio(choices)
        if logs.is_table:
            found = self._on_cells(ThinCells(logs, ratio, choices.action[: len(logs)], chance))
        else:
            found = self._on_smooth_features(choices, ratio, chance)
        fit, unsupported, model_error = found
        refusal = self._refusal(fit, unsupported)
        value, (low, high) = float(fit.value), self._range
        if refusal:  # The fit may have run away.
            value = float(np.clip(value, 2 * low - high, 2 * high - low))
        # An outcome that n draws have missed may still have a chance of 3 / n.
        unseen = 3 / (fit.effective + 3) * np.maximum([value - low, high - value], 0)
        room = np.maximum([self.logged.value - low, high - self.logged.value], 0)
        past_the_horizon = 1e-4 * abs(value)
        bias = unsupported * room + self._misfit + past_the_horizon
        sampled, contradiction = self._importance_sampling(ratio, fit)
        return Estimate(
            value=value,
            influence=fit.influence,
            doubt=np.hypot(unseen, model_error),
            bias=bias + contradiction,
            effective=float(fit.effective),
            refusal=refusal,
            facts=sampled | {"agreement": float((ratio > 0).mean()), "unsupported": unsupported},
        )

    def halfway_gain(self, choices: Choices) -> float:
        """Of taking the policy's action in half of the steps, and the logs' in the others.

        That stays near the logged states, so it can rank policies whose own values they lack.
        """
        ratio, chance = self._ratio(choices)
        weight, _ = self._weights(ratio, chance)
        states = self._features(choices, 0)
        logged, halfway = (
            fitted_q.fit(self._logs, self._question, states, 1 - share + share * weight).value
            for share in (0, 0.5)
        )
        return halfway - logged

    def _ratio(self, choices: Choices) -> tuple[np.ndarray, np.ndarray]:
        """How much likelier each step is under the policy; and the chance of its action, [N]."""
        logs = self._logs
        matches = choices.action[: len(logs)] == logs.action
        chance = self._behaviour.chance(choices.action)[: len(logs)]
        floor = 1e-6 if logs.is_table else behaviour.rare_chance(logs.num_actions) / 2
        given = np.isfinite(logs.propensity)
        return matches / np.where(given, logs.propensity, chance.clip(floor)), chance

    def _features(self, choices: Choices | None, number: int) -> Any:
        if self._logs.is_table:
            return features.of_cells(self._logs)
        rng = np.random.default_rng([self._seed, number])
        return features.smooth(self._logs, choices, rng, _LENGTHS[number])

    def _on_cells(self, thin: ThinCells) -> _Fitted:
        states = features.of_cells(self._logs)
        fit = fitted_q.fit(self._logs, self._question, states, thin.weight)
        more = thin.correction(fit, self._question.gamma)
        fit = fit._replace(value=fit.value + more.value, influence=fit.influence + more.influence)
        unsupported = self._unsupported(thin.lacking, states, fit)
        return _Fitted(fit, unsupported, _Z * math.sqrt(more.variance))

    def _on_smooth_features(
        self, choices: Choices, ratio: np.ndarray, chance: np.ndarray
    ) -> _Fitted:
        """The mean of two fits, whose difference shows how much the features matter."""
        weight, lacking = self._weights(ratio, chance)
        fits, unsupported = [], []
        for number in range(len(_LENGTHS)):
            states = self._features(choices, number)
            fits.append(fitted_q.fit(self._logs, self._question, states, weight))
            unsupported.append(self._unsupported(lacking, states, fits[-1]))
        means = [np.mean(parts, axis=0) for parts in zip(*fits, strict=True)]
        return _Fitted(Fit(*means), float(np.mean(unsupported)), abs(fits[0].value - fits[1].value))

    def _weights(self, ratio: np.ndarray, chance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's weight; and how surely the logs never take the policy's action there, 0 to 1.

        Where they lack it, their own actions stand in for it.
        """
        matches = ratio > 0
        rare = behaviour.rare_chance(self._logs.num_actions)
        is_rare = (chance < rare) & (chance > 0)
        # If those steps do take it now and then, it is only rare there.
        taken = matches[is_rare].mean() if is_rare.any() else 0
        lacking = np.where(chance > 0, is_rare * max(0, 1 - 2 * taken / rare), 1)
        return np.where(matches, ratio, lacking), lacking

    def _unsupported(self, lacking: np.ndarray, states: Any, fit: Fit) -> float:
        visits = fit.blind
        if lacking.any():
            every = features.Regression(states, np.arange(len(lacking)), np.ones(len(lacking)))
            visits += fit.visits @ every.fit(lacking)
        return float(np.clip(visits, 0, 1))

    def _own_returns(self, values: np.ndarray) -> np.ndarray:
        """Each whole episode's logged return, and the rest that it lost by being cut, [2, E]."""
        logs, (gamma, horizon, _) = self._logs, self._question
        time = logs.time[: len(logs)]
        discount = gamma**time * (time < horizon)
        rest = gamma * values[logs.successor] * (logs.successor >= len(logs))
        sums = [np.bincount(logs.episode, discount * terms) for terms in (logs.reward, rest)]
        return np.array(sums)[:, logs.episode[logs.starts]]

    def _logged(self, returns: np.ndarray, own: np.ndarray, rest: np.ndarray, fit: Fit) -> Estimate:
        value, count = float(returns.mean() + rest.mean()), len(returns)
        if np.abs(rest).mean() > 0.01 * np.abs(own).mean():  # The model's errors count too.
            return Estimate(value=value, influence=fit.influence, effective=len(own))
        influence = np.zeros(self._logs.num_episodes)
        influence[self._logs.episode[self._logs.starts]] = (own - returns.mean()) / count
        others = max(0, returns.var() / max(count - 1, 1) - np.square(influence).sum())
        return Estimate(value=value, influence=influence, other_variance=others, effective=count)

    def _importance_sampling(self, ratio: np.ndarray, fit: Fit) -> tuple[dict[str, Any], Any]:
        """Its results; and, if it contradicts the fit, how far below or above that it lies."""
        logs, weighted = self._logs, Weighted(self._logs, ratio, self._question)
        robust = plain = None
        reach = np.zeros(2)
        if (size := weighted.effective_episodes()) >= _FEWEST_WEIGHTED:
            ones, cut = np.ones(logs.num_episodes), np.arange(len(logs.time)) >= len(logs)
            robust, plain = (weighted.estimate(fit.state_values * x, ones) for x in (1, cut))
        if robust is not None and size >= _TRUSTED_EPISODES and self._question.horizon > 1:
            rng = np.random.default_rng(self._seed)
            weights = (rng.exponential(size=logs.num_episodes) for _ in range(_RESAMPLES))
            error = _Z * np.std([weighted.estimate(fit.state_values, w) for w in weights])
            if abs(gap := robust - fit.value) > error:
                reach = np.maximum([-gap, gap], 0)
        if abs(weighted.mean_weight() - 1) > _MOST_LOST_WEIGHT:
            robust = plain = None
        names = ("importance_sampling", "doubly_robust", "effective_sample_size")
        return dict(zip(names, (plain, robust, size), strict=True)), reach

    def _refusal(self, fit: Fit, unsupported: float) -> str | None:
        explore = "Log with more exploration, or train a more conservative policy."
        if fit.extrapolation > _MOST_EXTRAPOLATION:
            return f"The policy would drift into states that the logs do not reach. {explore}"
        if unsupported > _MOST_UNSUPPORTED:
            return (
                f"In up to {unsupported:.0%} of its episodes, the policy would act where the logs "
                f"hardly ever took its action. {explore}"
            )
        if (count := len(self._logs.starts)) < _FEWEST_EPISODES:
            return f"Only {count} episode(s) can judge, and it takes {_FEWEST_EPISODES}. Log more."
        if fit.effective < _FEWEST_EFFECTIVE:
            return (
                f"The estimate rests on the equivalent of {fit.effective:.0f} episode(s) that act "
                f"as the policy does. Log more."
            )
        return None
