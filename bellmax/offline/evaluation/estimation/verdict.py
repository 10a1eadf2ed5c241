"""From estimates on the same episodes to paired intervals, verdicts and a ranking."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from bellmax.offline.evaluation.estimation.judge import Estimate

_LEVEL = 0.95
_DRAWS = 20_000
_POWER = 2.0  # This many times the episodes that just reach a margin do so four times in five.
_MOST_MORE = 1_000


def rank(
    candidates: Mapping[str, Estimate], logged: Estimate, likeliest: Estimate, *, episodes: int
) -> dict[str, Any]:
    """The best candidate's results, with every one's under `candidates`, best first."""
    names = sorted(candidates, key=lambda name: -candidates[name].standing)
    rivals = [candidates[name] for name in names if not candidates[name].refusal]
    level, optimism = _choosing_among(rivals, logged)
    rows: list[dict[str, Any]] = [
        {"name": name} | _results(candidates[name], logged, likeliest, level, episodes)
        for name in names
    ]
    if rows[0]["refused"]:
        optimism = 0.0
    best = rows[0] | {name: rows[0][name] - optimism for name in ("policy_value", "gain")}
    better = [row["name"] for row in rows if row["verdict"] == "better"]
    if better and best["verdict"] != "better":
        best["reason"] += f" The best that is shown to beat the logs is {better[0]}."
    return best | {
        "optimism": optimism,
        "logged_value": logged.value,
        "logged_interval": _interval(logged, None, _LEVEL),
        "likeliest_value": None if likeliest.refusal else likeliest.value,
        "likeliest_interval": None if likeliest.refusal else _interval(likeliest, None, _LEVEL),
        "candidates": rows,
    }


def _results(
    own: Estimate, logged: Estimate, likeliest: Estimate, level: float, episodes: int
) -> dict[str, Any]:
    gain, (low, high) = own.value - logged.value, _interval(own, logged, level)
    verdict, reason, needed = "cannot tell", own.refusal, None
    if not reason and (low > 0 or high < 0):
        verdict = "better" if low > 0 else "worse"
        reason = "The gap to the logs exceeds its uncertainty."
    elif not reason:
        reason = "The gap to the logs is within its uncertainty."
        side = 0 if gain > 0 else 1
        if (more := _times_more(gain, abs((low, high)[side] - gain), own.doubt[side])) < _MOST_MORE:
            needed = int(float(f"{episodes * more:.2g}"))
            reason += (
                f" If it is real, about {needed:,} episodes would show it; {episodes:,} judged."
            )
        else:
            reason += f" It is so small that {_MOST_MORE:,} times the episodes might not show it."
    is_comparable = not own.refusal and not likeliest.refusal
    return {
        "verdict": verdict,
        "reason": reason,
        "refused": bool(own.refusal),
        "policy_value": own.value,
        "interval": _interval(own, None, level),
        "gain": gain,
        "gain_interval": [low, high],
        "gain_over_likeliest": own.value - likeliest.value if is_comparable else None,
        "gain_over_likeliest_interval": _interval(own, likeliest, level) if is_comparable else None,
        "episodes_needed": needed,
    } | own.facts


def _times_more(gain: float, margin: float, doubt: float) -> float:
    """The doubt of unseen outcomes falls with the episodes, and the rest with their root."""
    if not gain:
        return math.inf
    return _POWER * (max(margin**2 - doubt**2, 0) / gain**2 + doubt / abs(gain))


def _interval(own: Estimate, other: Estimate | None, level: float) -> list[float]:
    """Of a value, or of its lead over `other`, where the errors that they share cancel."""
    other = other or Estimate(value=0, influence=np.zeros(1))
    variance = np.square(own.influence - other.influence).sum()
    variance += own.other_variance + other.other_variance
    freedom = max(min(own.effective, other.effective, len(own.influence)) - 1, 1)
    sampling = special.stdtrit(freedom, (1 + level) / 2) * math.sqrt(variance)
    sampling *= own.error_factor
    random = np.sqrt(sampling**2 + own.doubt**2 + other.doubt[::-1] ** 2)
    below, above = random + own.bias + other.bias[::-1]
    lead = own.value - other.value
    return [float(lead - below), float(lead + above)]


def _choosing_among(rivals: Sequence[Estimate], logged: Estimate) -> tuple[float, float]:
    """The level at which all their intervals hold at once, and the luck to expect of the winner."""
    if len(rivals) < 2:
        return _LEVEL, 0.0
    influences = np.array([one.influence - logged.influence for one in rivals])
    covariance = influences @ influences.T + logged.other_variance
    rng = np.random.default_rng(0)
    errors = rng.multivariate_normal(
        np.zeros(len(rivals)), covariance, _DRAWS, check_valid="ignore"
    )
    scores = np.abs(errors) / np.sqrt(covariance.diagonal()).clip(1e-300)
    level = 2 * special.ndtr(np.quantile(scores.max(axis=1), _LEVEL)) - 1
    # Noise has spread the estimates further apart than the true values are.
    values = np.array([one.value for one in rivals])
    noise = errors.var(axis=1).mean()
    values *= math.sqrt(max(0, 1 - noise / max(values.var(), 1e-300)))
    winners = (values + errors).argmax(axis=1)
    luck = errors[np.arange(_DRAWS), winners] - errors.mean(axis=1)
    return float(np.clip(level, _LEVEL, 1 - 1e-6)), float(max(luck.mean(), 0))
