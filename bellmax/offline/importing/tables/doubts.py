"""Checks on columns that can be read, but that may not hold what they are taken for."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bellmax.spaces.columns import Column, plain_name

_SIGMAS = 5.0  # How far beyond chance a sum must lie.
_ROUNDING = 0.01  # Of a propensity that was saved with two digits.
_WEIGHT_CAPS = (4, 20, 200)  # A few huge weights would hide an excess among the others.
_FEW_ROWS = 30
_SAMPLED_ROWS = 50_000
_EXPLAINED = 0.9  # The share of an outcome's variance that gives it away.
_OUTCOME_WORDS = {"reward", "rewards", "outcome", "done", "terminated", "terminal", "next"}
_OUTCOME_WORDS |= {"churned", "clicked", "converted", "purchased", "died", "survived"}
_PROPENSITY_WORDS = {"propensity", "pscore", "logprob", "iptw", "ipw"}
_PAST_WORDS = {"last", "past", "prev", "previous", "prior", "lag", "before", "ago", "ever", "to"}


def twins(labels: Sequence[Any]) -> list[str]:
    """Labels that differ only in case, width, spaces, a full stop or zeros after it."""
    groups: dict[str, list[str]] = {}
    for label in labels:
        if isinstance(label, str):
            key = plain_name(unicodedata.normalize("NFKC", label)).rstrip(".")
            key = re.sub(r"^(\d+\.\d*?)0+$", r"\1", key).rstrip(".")
            groups.setdefault(key, []).append(repr(label))
    return [" and ".join(group) for group in groups.values() if len(group) > 1]


def outliers(values: np.ndarray) -> np.ndarray:
    """The values that lie a hundred times further out than the middle 96% spans."""
    sample = values[:: len(values) // 100_000 + 1]
    known = sample[~np.isnan(sample)]
    low, high = np.percentile(known, [2, 98]) if len(known) else (0, 0)
    return (high > low) & (np.abs(values - (low + high) / 2) > 100 * (high - low))


def why_impossible(
    chance: np.ndarray,
    action: np.ndarray,
    labels: Sequence[Any],
    mask: np.ndarray | None = None,
    features: np.ndarray | None = None,
) -> str | None:
    """What shows that these are not the chances of the logged actions, if anything does.

    Args:
      chance: the supposed propensities, above 0 and up to 1, [N].
      action: the logged actions' indices, [N].
      labels: each index's label, [A].
      mask: the allowed actions, [N, A].
      features: numbers that were known before the action, [N, D].
    """
    chance = chance.astype(np.float64)
    for rows in _kinds_of_state(features, len(chance)):
        possible = rows.sum() if mask is None else mask[rows].sum(axis=0)
        excess = _excess(chance[rows], action[rows], possible, len(labels))
        if excess.max() > _SIGMAS:
            where = "" if rows.all() else " in some states"
            return f"{labels[int(excess.argmax())]!r} was taken more often{where} than they allow"
    # Where an action had a chance of 0.9, others had 0.1 at most, and were sometimes taken.
    for rest in (0.49, 0.4, 0.3, 0.2, 0.1):
        odds = np.maximum(1 / (chance[chance >= 1 - rest] + _ROUNDING / 2) - 1, 0)
        rare = np.count_nonzero(chance <= rest + _ROUNDING)
        if odds.sum() - rare > _SIGMAS * np.sqrt(odds.sum() + rare + 1):
            return (
                f"those of {1 - rest:.2g} or more imply about {odds.sum():,.0f} rows with a chance "
                f"of {rest:g} or less, and there are {rare:,}"
            )
    choices = len(labels) if mask is None else mask.sum(axis=1)
    if (forced := (choices == 1) & (chance < 1 - _ROUNDING)).sum() >= _FEW_ROWS:
        return f"{forced.sum():,} rows have only one action to choose, and a chance below 1"
    drawn = chance < 1 - _ROUNDING
    shares = (chance * choices)[drawn]
    if len(shares) >= 10 * _FEW_ROWS and shares.min() >= 1 - _ROUNDING and shares.mean() > 1.2:
        return (
            "none is below an even share, so they add up to more than 1 unless some actions were "
            "not allowed, which --mask would say"
        )
    return None


def why_impossible_by_cluster(
    chance: np.ndarray, action: np.ndarray, labels: Sequence[Any], cluster: np.ndarray
) -> str | None:
    """The first test of `why_impossible` on all rows, with standard errors by `cluster` [N]."""
    group = np.unique(cluster, return_inverse=True)[1]
    sizes, weight = np.bincount(group), 1 / (chance.astype(np.float64) + _ROUNDING / 2)
    for index in np.unique(action).tolist() if len(sizes) >= _FEW_ROWS else ():
        excess = np.bincount(group, weight * (action == index)) - sizes
        if excess.sum() > _SIGMAS * np.sqrt(np.square(excess).sum()):
            return f"{labels[index]!r} was taken more often than they allow"
    return None


def _kinds_of_state(features: np.ndarray | None, count: int) -> Iterator[np.ndarray]:
    """All the rows, and then those in which a feature is low or high."""
    yield np.ones(count, bool)
    for values in () if features is None or not count else np.nan_to_num(features.T):
        low, high = np.quantile(values, [0.25, 0.75])
        yield values <= low if low < values.max() else values < low
        yield values >= high if high > values.min() else values > high


def _excess(chance: np.ndarray, action: np.ndarray, possible: Any, count: int) -> np.ndarray:
    """For each action, by how many standard errors its weights exceed its `possible` rows.

    Weighted by 1 / chance, the rows of an action stand for all those in which it was possible.
    """
    found = []
    for cap in _WEIGHT_CAPS:
        weight = np.minimum(1 / (chance + _ROUNDING / 2), cap)
        total, squares = (np.bincount(action, weight**power, count) for power in (1, 2))
        found.append((total - possible) / np.sqrt(np.maximum(squares - total, 1)))
    return np.max(found, axis=0)


def some_rows(which: np.ndarray) -> np.ndarray:
    """The rows of `which`, or a fixed sample of them that is large enough for these checks."""
    rows = np.flatnonzero(which)
    if len(rows) <= _SAMPLED_ROWS:
        return rows
    # A fixed stride could meet every episode at the same step.
    return np.random.default_rng(0).choice(rows, _SAMPLED_ROWS, replace=False)


def leaks(
    values: dict[str, np.ndarray],
    first: np.ndarray,
    columns: Sequence[Column],
    swept: Sequence[int],
    labels: Sequence[Any],
) -> Iterator[tuple[str, str]]:
    """Yields each feature that seems to be known only after the action, with the reason.

    Args:
      values: the rows' `obs`, `action`, `reward` and any `propensity`, in the episodes' order.
      first: the rows that begin an episode, [N].
      columns: the features.
      swept: the indices of those to examine.
      labels: each action's label.
    """
    rows = some_rows((values["action"] >= 0) & ~np.isnan(values["reward"]))
    action = values["action"][rows]
    outcomes = _outcomes(values, first, rows) if swept and len(rows) >= _FEW_ROWS else {}
    for index in swept:
        column, feature = columns[index], values["obs"][rows, index].astype(np.float64)
        why = _by_name(column.name)
        if outcomes and not column.labels and not why:
            logged = values["propensity"][rows] if "propensity" in values else None
            why = "holds propensities" if _is_propensity(feature, action, labels, logged) else None
        if outcomes and not why:
            why = _given_away(feature, column, action, outcomes)
        if outcomes and not why and _marks_ends(feature, np.append(first[1:], True)[rows]):
            why = "differs only in rows that end an episode"
        if why:
            yield column.name, why


def _by_name(name: str) -> str | None:
    words = set(re.findall(r"[a-z]+", name))
    if words & _PAST_WORDS:
        return None
    if words & _PROPENSITY_WORDS or ("action" in words and words & {"prob", "probability"}):
        return "is named like a propensity"
    is_outcome = words & _OUTCOME_WORDS or name.startswith("future")
    return "is named like an outcome" if is_outcome else None


def _is_propensity(
    feature: np.ndarray, action: np.ndarray, labels: Sequence[Any], logged: np.ndarray | None
) -> bool:
    if not ((feature > 0) & (feature <= 1)).all() or np.ptp(feature) == 0:
        return False
    if logged is not None:
        return bool(np.allclose(feature, logged, atol=_ROUNDING))
    shares = np.bincount(action, 1 / feature, len(labels)) / len(feature)
    is_calibrated = len(feature) >= 10 * _FEW_ROWS and abs(np.median(shares) - 1) < 0.15
    return bool(is_calibrated) and not why_impossible(feature, action, labels)


def _outcomes(
    values: dict[str, np.ndarray], first: np.ndarray, rows: np.ndarray
) -> dict[str, np.ndarray]:
    """What follows the action in each of `rows`, by how a message calls it."""
    action, reward = values["action"][rows], values["reward"][rows].astype(np.float64)
    # An action's usual reward, such as its cost, is no outcome.
    order = np.lexsort((reward, action))
    counts = np.bincount(action)
    medians = reward[order][np.minimum(counts.cumsum() - counts + counts // 2, len(rows) - 1)]
    outcomes = {"the reward": reward, "which rows are rewarded": 1.0 * (reward != medians[action])}
    if not first.all():
        starts = np.flatnonzero(first)
        episode = starts.searchsorted(rows, "right") - 1
        returns = np.add.reduceat(np.nan_to_num(values["reward"]), starts, dtype=np.float64)
        outcomes["the episode's return"] = returns[episode]
        if np.ptp(np.diff(starts, append=len(first))):  # Otherwise a clock tells it too.
            outcomes["where episodes end"] = 1.0 * np.append(first[1:], True)[rows]
    return outcomes


def _given_away(
    feature: np.ndarray, column: Column, action: np.ndarray, outcomes: dict[str, np.ndarray]
) -> str | None:
    filled = np.nan_to_num(feature)
    if np.ptp(action) and _unexplained(filled, action) < 1e-9 * filled.var():
        return "follows from the logged action"
    for name, outcome in outcomes.items():
        left = _residual(outcome, action)
        if left.var() <= 1e-9 * outcome.var():  # The action alone settles it.
            continue
        if not column.labels:
            forms = (filled, 1.0 * (filled != 0), 1.0 * np.isnan(feature))
            share = max(_shared_variance(_residual(form, action), left) for form in forms)
        elif 10 * len(column.labels) <= len(feature):
            share = 1 - _unexplained(left, feature.astype(int)) / left.var()
        else:
            share = 0
        if share > _EXPLAINED:
            return f"gives away {name}"
    rewarded = outcomes["the reward"] != 0
    # A purchase implies a visit, though neither explains much of the other's variance.
    for one, other in ((filled != 0, rewarded), (rewarded, filled != 0)):
        if other[one].all() and one.sum() * (1 - other.mean()) >= _FEW_ROWS:
            return "gives away which rows have a reward"
    return None


def _marks_ends(feature: np.ndarray, is_last: np.ndarray) -> bool:
    """As a flag for leaving does, in logs where those who stay end too."""
    earlier, filled = np.nan_to_num(feature[~is_last]), np.nan_to_num(feature)
    if len(earlier) < _FEW_ROWS or np.ptp(earlier):
        return False
    return bool((filled != earlier[0]).sum() * (1 - is_last.mean()) >= 10)


def _residual(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each value less the mean of its group."""
    return values - (np.bincount(groups, values) / np.maximum(np.bincount(groups), 1))[groups]


def _unexplained(values: np.ndarray, groups: np.ndarray) -> float:
    return float(_residual(values, groups).var())


def _shared_variance(x: np.ndarray, y: np.ndarray) -> float:
    """The squared correlation of two arrays whose means are 0."""
    scale = np.mean(x * x) * np.mean(y * y)
    return float(np.mean(x * y) ** 2 / scale) if scale else 0.0
