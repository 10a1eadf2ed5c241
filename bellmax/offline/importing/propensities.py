"""Testing whether given propensities can be the probabilities of the logged actions."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.offline.importing.rows import Rows, sample_rows
from bellmax.spaces.spec import Spec

ROUNDING = 0.01  # The error of a propensity that was saved with two digits.
MIN_ROWS = 30
_Z = 5.0  # A test fails at this many standard errors.
_WEIGHT_CAPS = (4, 20, 200)  # A few huge weights would hide an excess among the others.
_MAX_FEATURES = 64


def check(rows: Rows, spec: Spec) -> None:
    """Refuses propensities that the logged actions contradict."""
    if rows.propensity is None:
        return
    used = sample_rows((rows.action >= 0) & ~np.isnan(rows.propensity))
    labels, why = spec.action_labels or range(spec.num_actions), None
    if rows.clusters is not None:
        why = _by_cluster(rows.propensity[used], rows.action[used], labels, rows.clusters[used])
        # A cluster's rows are not independent, so the other tests get one row of each.
        used = np.random.default_rng(0).permutation(used)
        used = used[np.unique(rows.clusters[used], return_index=True)[1]]
    mask = None if rows.mask is None else rows.mask[used]
    features = rows.obs[used, :_MAX_FEATURES].astype(np.float32) if rows.obs.ndim == 2 else None
    why = why or contradiction(rows.propensity[used], rows.action[used], labels, mask, features)
    if why:
        raise UserError(
            f"The propensities cannot be the probabilities of the logged actions: {why}. Give each "
            "row its own action's probability, or leave them out so that `ope` estimates them. If "
            "whole groups were randomised, give --cluster. --nocheck_propensities skips this check."
        )


def contradiction(
    propensity: np.ndarray,
    action: np.ndarray,
    labels: Sequence[Any],
    mask: np.ndarray | None = None,
    features: np.ndarray | None = None,
) -> str | None:
    """Describes what shows that these are not the logged actions' probabilities, if anything does.

    Args:
      propensity: the supposed probabilities, above 0 and up to 1, [N].
      action: the logged actions' indices, [N].
      labels: each action's label, [A].
      mask: the allowed actions, [N, A].
      features: numbers that were known before the action, [N, D].
    """
    propensity = propensity.astype(np.float64)
    # Weighted by 1 / propensity, an action's rows add up to the rows in which it was possible.
    weights = np.minimum(1 / (propensity + ROUNDING / 2), np.array(_WEIGHT_CAPS)[:, None])
    for rows in _subgroups(features, len(action)):
        possible = rows.sum() if mask is None else mask[rows].sum(axis=0)
        for weight in weights[:, rows]:
            total, squares = (np.bincount(action[rows], weight**n, len(labels)) for n in (1, 2))
            excess = (total - possible) / np.sqrt(np.maximum(squares - total, 1))
            if excess.max() > _Z:
                where = "" if rows.all() else " in some states"
                return f"{labels[excess.argmax()]!r} was taken more often{where} than they allow"
    # Where an action had a probability of 0.9, the others had at most 0.1, and some were taken.
    for rest in (0.49, 0.4, 0.3, 0.2, 0.1):
        expected = np.maximum(1 / (propensity[propensity >= 1 - rest] + ROUNDING / 2) - 1, 0).sum()
        rare = np.count_nonzero(propensity <= rest + ROUNDING)
        if expected - rare > _Z * np.sqrt(expected + rare + 1):
            return (
                f"those of {1 - rest:.2g} or more imply about {expected:,.0f} rows with a "
                f"probability of {rest:g} or less, and there are {rare:,}"
            )
    choices = len(labels) if mask is None else mask.sum(axis=1)
    is_random = propensity < 1 - ROUNDING
    if (forced := ((choices == 1) & is_random).sum()) >= MIN_ROWS:
        return f"{forced:,} rows have only one action to choose, and a probability below 1"
    ratios = (propensity * choices)[is_random]
    if len(ratios) >= 10 * MIN_ROWS and ratios.min() >= 1 - ROUNDING and ratios.mean() > 1.2:
        return (
            "none is below the uniform probability, so they add up to more than 1 unless some "
            "actions were not allowed, which --mask would say"
        )
    return None


def _by_cluster(
    propensity: np.ndarray, action: np.ndarray, labels: Sequence[Any], cluster: np.ndarray
) -> str | None:
    """Runs the first test of `contradiction` on all rows, with clustered standard errors."""
    group = np.unique(cluster, return_inverse=True)[1]
    sizes, weight = np.bincount(group), 1 / (propensity.astype(np.float64) + ROUNDING / 2)
    for index in np.unique(action) if len(sizes) >= MIN_ROWS else ():
        excess = np.bincount(group, weight * (action == index)) - sizes
        if excess.sum() > _Z * np.linalg.norm(excess):
            return f"{labels[index]!r} was taken more often than they allow"
    return None


def _subgroups(features: np.ndarray | None, count: int) -> Iterator[np.ndarray]:
    """Yields flags for all rows, and then for those in which each feature is low or high."""
    yield np.ones(count, bool)
    for values in () if features is None or not count else np.nan_to_num(features.T):
        low, high = np.quantile(values, [0.25, 0.75])
        yield values <= low if low < values.max() else values < low
        yield values >= high if high > values.min() else values > high
