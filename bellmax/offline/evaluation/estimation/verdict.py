"""Turning estimates from the same episodes into paired intervals, verdicts and a ranking."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from bellmax.offline.evaluation.estimation.estimator import Estimate

LEVEL = 0.95
_DRAWS = 20_000
_POWER = 2.0  # Twice the sample at which a gain just equals its margin gives 80% power.
_MAX_FACTOR = 1_000


def rank(
    candidates: Mapping[str, Estimate],
    logged: Estimate,
    baselines: Mapping[str, Estimate],
    *,
    episodes: int,
) -> dict[str, Any]:
    """Returns the best candidate's results, with all results under `candidates`, best first.

    The best is the one whose gain over the logs has the highest lower bound, so that a lucky
    estimate with a wide interval does not win. Each is also compared with the `baselines`.
    """
    rivals = [one for one in candidates.values() if not one.refusal]
    level, optimism = _correct_for_selection(rivals, logged)
    rows: list[dict[str, Any]] = []
    for name, own in candidates.items():
        rows.append({"name": name} | results(own, logged, level, episodes) | own.facts)
        for title, other in baselines.items():
            is_known = not own.refusal and not other.refusal
            rows[-1][f"gain_over_{title}"] = own.value - other.value if is_known else None
            rows[-1][f"gain_over_{title}_interval"] = (
                interval(own, other, level) if is_known else None
            )
    rows.sort(key=lambda row: (row["refused"], -row["gain_interval"][0]))
    best = rows[0] | {name: rows[0][name] - optimism for name in ("policy_value", "gain")}
    return best | {
        "optimism": optimism,
        "logged_value": logged.value,
        "logged_interval": interval(logged, None, LEVEL),
        "candidates": rows,
    }


def results(own: Estimate, logged: Estimate, level: float, episodes: int) -> dict[str, Any]:
    """Returns one policy's value, its gain over the logs, and the verdict on that gain."""
    gain, (low, high) = own.value - logged.value, interval(own, logged, level)
    verdict, reason, needed = "cannot tell", own.refusal, None
    if not reason and (low > 0 or high < 0):
        verdict = "better" if low > 0 else "worse"
        reason = "The gap to the logs exceeds its uncertainty."
    elif not reason:
        reason = "The gap to the logs is within its uncertainty."
        side = 0 if gain > 0 else 1
        margin, unseen, more = abs((low, high)[side] - gain), own.unseen[side], math.inf
        if gain:  # The margin for unseen outcomes falls as 1 / n, and the rest as 1 / sqrt(n).
            more = _POWER * (max(margin**2 - unseen**2, 0) / gain**2 + unseen / abs(gain))
        if more < _MAX_FACTOR:
            needed = int(float(f"{episodes * more:.2g}"))
            reason += f" If it is real, about {needed:,} episodes would show it, not {episodes:,}."
        else:
            reason += f" It is so small that {_MAX_FACTOR:,} times the episodes might not show it."
    return {
        "verdict": verdict,
        "reason": reason,
        "refused": bool(own.refusal),
        "policy_value": own.value,
        "interval": interval(own, None, level),
        "gain": gain,
        "gain_interval": [low, high],
        "episodes_needed": needed,
    }


def interval(own: Estimate, other: Estimate | None, level: float) -> list[float]:
    """Returns the confidence interval of a value, or the paired one of its lead over `other`."""
    other = other or Estimate(value=0, influence=np.zeros(1))
    units = max(len(own.influence), 2)
    variance = np.square(own.influence - other.influence).sum() * units / (units - 1)
    variance += own.other_variance + other.other_variance
    sampling = special.stdtrit(units - 1, (1 + level) / 2) * math.sqrt(variance) * own.error_factor
    noise = np.sqrt(sampling**2 + own.unseen**2 + other.unseen[::-1] ** 2)
    below, above = noise + own.bias + other.bias[::-1]
    lead = own.value - other.value
    return [float(lead - below), float(lead + above)]


def _correct_for_selection(rivals: Sequence[Estimate], logged: Estimate) -> tuple[float, float]:
    """Returns the level that makes the intervals simultaneous, and the winner's expected bias."""
    if len(rivals) < 2:
        return LEVEL, 0.0
    influences = np.array([one.influence - logged.influence for one in rivals])
    covariance = influences @ influences.T + logged.other_variance
    rng = np.random.default_rng(0)
    errors = rng.multivariate_normal(
        np.zeros(len(rivals)), covariance, _DRAWS, check_valid="ignore"
    )
    scores = np.abs(errors) / np.sqrt(covariance.diagonal()).clip(1e-300)
    level = 2 * special.ndtr(np.quantile(scores.max(axis=1), LEVEL)) - 1
    # Noise spreads the estimates further apart than the true values, so shrink them.
    values = np.array([one.value for one in rivals])
    noise = errors.var(axis=1).mean()
    values *= math.sqrt(max(0, 1 - noise / max(values.var(), 1e-300)))
    winners = (values + errors).argmax(axis=1)
    optimism = errors[np.arange(_DRAWS), winners] - errors.mean(axis=1)
    return float(np.clip(level, LEVEL, 1 - 1e-6)), float(max(optimism.mean(), 0))
