"""From held-out logs to estimates, an interval and a verdict."""

import math
from typing import Any

import numpy as np
from scipy import special

from bellmax.off_policy import neural, tabular
from bellmax.off_policy.fits import Fits, Question
from bellmax.off_policy.importance_sampling import Weighted
from bellmax.off_policy.logs import Logs

_FEWEST_EPISODES = 20
_FEWEST_EFFECTIVE = 10
_MOST_UNSUPPORTED = 0.1
_FEWEST_WEIGHTED = 30  # Below this effective sample size, importance sampling is only noise.
_TRUSTED_EPISODES = 100  # From this effective sample size on, importance sampling has a say.
_RESAMPLES = 60
_Z = 1.96


def judge(logs: Logs, question: Question, returns: np.ndarray, seed: int) -> dict[str, Any]:
    """`returns` are those of all the whole episodes in the data, held out or not."""
    rng, is_table = np.random.default_rng(seed), tabular.suits(logs)
    if is_table:
        fits = tabular.fit(logs, question, float(returns.mean()), rng)
    else:
        fits = neural.fit(logs, question, float(np.sqrt(np.mean(returns**2))) / 2 or 1.0, rng)

    own, rest = _own_returns(logs, question, fits.logged_values)
    value, logged = fits.value, float(returns.mean() + rest.mean())
    logged_error = _Z * float(returns.std()) / math.sqrt(max(len(returns) - 1, 1))
    # A model that cannot reproduce the logged policy's value is that much off.
    misfit = abs(fits.logged_values[logs.starts].mean() - (own + rest).mean())
    misfit = max(0, misfit - _Z * (own + rest).std() / math.sqrt(len(own)))
    below, above = (_margin(fits, side, returns, logged) + misfit for side in (-1, 1))

    given = np.isfinite(logs.propensity)
    weighted = Weighted(
        logs, np.where(given, logs.propensity, fits.match_chance.clip(1e-6)), question
    )
    robust = plain = None
    if (size := weighted.effective_episodes()) >= _FEWEST_WEIGHTED:
        ones, cut = np.ones(logs.num_episodes), np.arange(len(logs.time)) >= len(logs)
        robust, plain = (weighted.estimate(fits.state_values * x, ones) for x in (1, cut))
        if size >= _TRUSTED_EPISODES:
            weights = (rng.exponential(size=len(ones)) for _ in range(_RESAMPLES))
            error = _Z * np.std([weighted.estimate(fits.state_values, w) for w in weights])
            below, above = max(below, value - robust + error), max(above, robust + error - value)

    verdict, reason = "cannot tell", _poor_coverage(logs, fits)
    if reason is None:
        reason = "The gap is within the uncertainty of the two values."
        if abs(value - logged) > math.hypot(below if value > logged else above, logged_error):
            verdict = "better" if value > logged else "worse"
            reason = "The gap exceeds the uncertainty of the two values."
    if not is_table and size < _TRUSTED_EPISODES and question.horizon > 1:
        reason += " Only fitted networks back the interval, and they may err beyond the logs."
    origin = "given" if given.all() else "partly estimated" if given.any() else "estimated"
    return {
        "verdict": verdict,
        "reason": reason,
        "policy_value": value,
        "interval": [float(value - below), float(value + above)],
        "logged_value": logged,
        "logged_interval": [logged - logged_error, logged + logged_error],
        "importance_sampling": plain,
        "doubly_robust": robust,
        "effective_sample_size": size,
        "propensities": origin,
        "agreement": float(logs.matches.mean()),
        "unsupported": fits.unsupported,
        "model": "table" if is_table else "networks",
    }


def _margin(fits: Fits, side: int, returns: np.ndarray, logged: float) -> float:
    """How far the true value may lie below (`side` -1) or above (1) the fitted one."""
    freedom, extreme = len(fits.refits) - 1, (side * returns).max()
    spread = math.sqrt(((fits.refits - fits.value) ** 2).sum() / freedom)
    # An outcome that n draws have missed may still have a chance of 3 / n.
    unseen = 3 / (fits.effective + 3) * max(extreme - side * fits.value, 0)
    return (
        math.hypot(special.stdtrit(freedom, 0.975) * spread, unseen)
        + fits.unsupported * max(extreme - side * logged, 0)
        + 1e-4 * abs(fits.value)  # What the horizon leaves out.
    )


def _own_returns(logs: Logs, question: Question, values: np.ndarray) -> np.ndarray:
    """For each whole episode: its logged return, and the rest that it lost by being cut, [2, E]."""
    time = logs.time[: len(logs)]
    discount = question.gamma**time * (time < question.horizon)
    rest = question.gamma * values[logs.successor] * (logs.successor >= len(logs))
    sums = [np.bincount(logs.episode, discount * terms) for terms in (logs.reward, rest)]
    return np.array(sums)[:, logs.episode[logs.starts]]


def _poor_coverage(logs: Logs, fits: Fits) -> str | None:
    if fits.unsupported > _MOST_UNSUPPORTED:
        return (
            f"In {fits.unsupported:.0%} of its episodes, the policy would act where the logs "
            "hardly ever took its action. Log with more exploration, or raise CQL's alpha."
        )
    if len(logs.starts) < _FEWEST_EPISODES:
        return (
            f"Only {len(logs.starts)} episode(s) are held out, and a verdict takes "
            f"{_FEWEST_EPISODES}. Log more, or train with a larger --holdout."
        )
    if fits.effective < _FEWEST_EFFECTIVE:
        return (
            f"The estimate rests on the equivalent of {fits.effective:.0f} episode(s) that act as "
            "the policy does. Log more, or train with a larger --holdout."
        )
    return None
