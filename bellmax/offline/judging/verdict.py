"""From held-out logs to estimates, an interval and a verdict."""

import math
from typing import Any, NamedTuple

import numpy as np

from bellmax.offline.judging import bases
from bellmax.offline.judging.fitted import Fit, Question
from bellmax.offline.judging.logs import Logs
from bellmax.offline.judging.weighted import Weighted

FEWEST_EPISODES = 20
_FEWEST_EFFECTIVE = 10
_MOST_UNSUPPORTED = 0.1
_TRUSTED_EPISODES = 100  # From this effective sample size on, importance sampling has a say.
_REFITS = 60
_Z = 2.0  # The 97.5% point of Student's t with that many refits.


class _Fits(NamedTuple):
    """Means over the bases, but for `refits`, which has every one."""

    value: float
    unsupported: float
    effective: float
    logged: float
    refits: np.ndarray
    match_chance: np.ndarray
    state_values: np.ndarray
    logged_values: np.ndarray


def judge(logs: Logs, question: Question, returns: np.ndarray, seed: int) -> dict[str, Any]:
    """`returns` are those of all the whole episodes in the data, held out or not."""
    rng, count = np.random.default_rng(seed), logs.episode[-1] + 1
    fits, ones = _fit(logs, question, float(returns.mean()), rng), np.ones(count)

    own = _own_returns(logs, question, fits.logged_values)
    logged = float(returns.mean() + own.sum(axis=0).mean() - own[0].mean())
    logged_error = _Z * returns.std() / math.sqrt(max(len(returns) - 1, 1))
    # If the model cannot even reproduce the logged policy's value, it is that much off.
    noise = _Z * own.sum(axis=0).std() / math.sqrt(own.shape[1])
    bias = max(0.0, abs(fits.logged - own.sum(axis=0).mean()) - noise)

    value, lowest, highest = fits.value, returns.min(), returns.max()
    # An outcome that n draws have missed may still have a chance of 3 / n.
    unseen = 3 / (fits.effective + 3)
    below, above = (
        math.hypot(_Z * math.sqrt(np.mean((fits.refits - value) ** 2)), unseen * max(reach, 0))
        + fits.unsupported * max(outside, 0)
        + bias
        + 1e-4 * abs(value)
        for reach, outside in (
            (value - lowest, logged - lowest),
            (highest - value, highest - logged),
        )
    )

    given = np.isfinite(logs.propensity)
    chance = np.where(given, logs.propensity, fits.match_chance[: len(logs)].clip(1e-6))
    weighted, robust, plain = Weighted(logs, chance, question), None, None
    if (size := weighted.effective_episodes()) > 0:
        robust = weighted.estimate(fits.state_values, ones)
        # Only the states where episodes were cut need a model.
        plain = weighted.estimate(
            fits.state_values * (np.arange(len(logs.time)) >= len(logs)), ones
        )
    if robust is not None and size >= _TRUSTED_EPISODES:
        draws = [
            weighted.estimate(fits.state_values, rng.exponential(size=count))
            for _ in range(_REFITS)
        ]
        error = _Z * np.std(draws)
        below, above = max(below, value - robust + error), max(above, robust + error - value)

    verdict, reason = "cannot tell", _poor_coverage(logs, fits)
    if reason is None:
        reason = "The gap is within the uncertainty of the two values."
        if abs(value - logged) > math.hypot(below if value > logged else above, logged_error):
            verdict = "better" if value > logged else "worse"
            reason = "The gap exceeds the uncertainty of the two values."
    return {
        "verdict": verdict,
        "reason": reason,
        "policy_value": value,
        "interval": [float(value - below), float(value + above)],
        "logged_value": logged,
        "logged_interval": [float(logged - logged_error), float(logged + logged_error)],
        "importance_sampling": plain,
        "doubly_robust": robust,
        "effective_sample_size": size,
        "propensities": "given"
        if given.all()
        else "partly estimated"
        if given.any()
        else "estimated",
        "agreement": float(logs.matches.mean()),
        "unsupported": fits.unsupported,
        "model": "table" if bases.is_tabular(logs) else "smooth",
    }


def _fit(logs: Logs, question: Question, neutral: float, rng: np.random.Generator) -> _Fits:
    """Beyond the logs' support, the policy is taken to be worth `neutral`."""
    count, found = logs.episode[-1] + 1, []
    ones, everywhere = np.ones(count), np.ones(len(logs.time), bool)
    # A linear fit can diverge. This keeps its values to what rewards can add up to.
    steps = (question.gamma ** np.arange(question.horizon)).sum()
    rewards = (logs.reward.min(), logs.reward.max())
    low, high = (f(*rewards, *(r * steps for r in rewards), neutral) for f in (min, max))

    def worth(fit: Fit) -> tuple[float, float]:
        value, unsupported = fit.value()
        return float(np.clip(value + unsupported * neutral, low, high)), unsupported

    for basis in bases.bases(logs, rng):
        chance, supported = basis.match_chance(logs)
        fit = Fit(logs, basis, question, logs.matches, supported, ones)
        own = Fit(logs, basis, question, everywhere[: len(logs)], everywhere, ones)
        # The Bayesian bootstrap: each refit gives the episodes new random weights.
        refits = [
            worth(Fit(logs, basis, question, logs.matches, supported, rng.exponential(size=count)))[
                0
            ]
            for _ in range(_REFITS // bases.count_bases(logs))
        ]
        values = [x.state_values().clip(min(low, 0), max(high, 0)) for x in (fit, own)]
        found.append(
            _Fits(
                *worth(fit), fit.effective_count(), worth(own)[0], np.array(refits), chance, *values
            )
        )
    means = [np.mean(column, axis=0) for column in zip(*found, strict=True)]
    mean = _Fits._make(x if x.ndim else float(x) for x in means)
    return mean._replace(refits=np.concatenate([fits.refits for fits in found]))


def _own_returns(logs: Logs, question: Question, values: np.ndarray) -> np.ndarray:
    """For each whole episode: its logged return, and the rest that it lost by being cut, [2, E]."""
    time = logs.time[: len(logs)]
    discount = question.gamma**time * (time < question.horizon)
    rest = question.gamma * values[logs.successor] * (logs.successor >= len(logs))
    sums = [np.bincount(logs.episode, discount * terms) for terms in (logs.reward, rest)]
    return np.array(sums)[:, logs.episode[logs.starts]]


def _poor_coverage(logs: Logs, fits: _Fits) -> str | None:
    if fits.unsupported > _MOST_UNSUPPORTED:
        return (
            f"In {fits.unsupported:.0%} of its episodes, the policy would act where the logs "
            "hardly ever took its action. Log with more exploration, or raise CQL's alpha."
        )
    if len(logs.starts) < FEWEST_EPISODES:
        return (
            f"Only {len(logs.starts)} episode(s) are held out, and a verdict takes "
            f"{FEWEST_EPISODES}. Log more, or train with a larger --holdout."
        )
    if fits.effective < _FEWEST_EFFECTIVE:
        return (
            f"The estimate rests on the equivalent of {fits.effective:.0f} episode(s) that act as "
            "the policy does. Log more, or train with a larger --holdout."
        )
    return None
