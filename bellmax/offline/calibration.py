"""From a network's action values to what held-out logs show them to be worth.

A network's lead of one action over another is largely noise that it has fitted, and a penalty
distorts it further. So each held-out step gets a doubly robust estimate of the true value and lead,
and those are regressed on the network's own (Chernozhukov et al., 2018,
https://arxiv.org/abs/1712.04802).
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Choices

FEWEST_UNITS = 20
_KNOTS = (2, 3, 5)


class Claims(NamedTuple):
    """What a policy says of B rows, [B] each. Where no second action is allowed, `second` is -1."""

    action: np.ndarray
    second: np.ndarray
    value: np.ndarray
    lead: np.ndarray

    @classmethod
    def of(
        cls, action: np.ndarray, scores: np.ndarray, q: np.ndarray | None, allowed: np.ndarray
    ) -> "Claims":
        """From the policy's `scores` and action values `q`, and the `allowed` actions, [B, A]."""
        each, others = np.arange(len(action)), np.where(allowed, scores, -np.inf)
        others[each, action] = -np.inf
        second = np.where(allowed.sum(axis=1) > 1, others.argmax(axis=1), -1)
        q = np.full(scores.shape, np.nan) if q is None else q
        value = q[each, action]
        return cls(action, second, value, np.where(second >= 0, value - q[each, second], np.nan))


class Calibrated(NamedTuple):
    """For B rows, [B] each: the value, the lead, and the 95% interval of such rows' mean lead."""

    value: np.ndarray
    lead: np.ndarray
    lead_low: np.ndarray
    lead_high: np.ndarray


def calibrate(
    estimator: Estimator, held_out: Claims, memory: np.ndarray | None, new: Claims
) -> Calibrated:
    """Calibrates `new` claims by the policy's claims in the estimator's `held_out` states."""
    logs, count = estimator.logs, len(estimator.logs)
    terms = estimator.terms(Choices(held_out.action, memory))
    targets = terms.values[:count] + terms.errors
    is_one_step = estimator.question.horizon == 1

    def doubly_robust(action: np.ndarray, ratio: np.ndarray) -> np.ndarray:
        guess = terms.values[:count]
        if is_one_step:
            guess = estimator.models.outcomes[np.arange(count), action[:count]]
        return guess + ratio * (targets - guess)

    ratio = estimator.ratios(held_out.second)
    first = doubly_robust(held_out.action, terms.ratio)
    lead = first - doubly_robust(held_out.second, ratio)
    counts = logs.time[:count] < estimator.question.horizon
    value, _ = _regress(held_out.value[:count], first, logs.unit[:count], counts, new.value)
    counts &= held_out.second[:count] >= 0
    lead, margin = _regress(held_out.lead[:count], lead, logs.unit[:count], counts, new.lead)
    # Where the logs never took one of the two actions, its outcome could be any.
    shares = counts / max(counts.sum(), 1)
    unsupported = estimator.unsupported(held_out.action, terms.ratio, shares)
    unsupported += estimator.unsupported(held_out.second, ratio, shares)
    margin += min(unsupported, 1) * np.ptp(targets)
    return Calibrated(value, lead, lead - margin, lead + margin)


def _regress(
    x: np.ndarray, y: np.ndarray, unit: np.ndarray, which: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A piecewise linear fit of `y` on `x`, at `new`, and its 95% margin with errors by `unit`.

    The Bayesian information criterion chooses the number of pieces.
    """
    x, y, unit = x[which], y[which], np.unique(unit[which], return_inverse=True)[1]
    if (units := len(np.unique(unit))) < FEWEST_UNITS:
        return np.full(len(new), np.nan), np.full(len(new), np.nan)
    fits = []
    for count in _KNOTS:
        knots = np.unique(np.quantile(x, np.linspace(0.02, 0.98, count)))
        design = _hats(x, knots)
        solver = np.linalg.pinv(design)
        leverage = np.einsum("nk,kn->n", design, solver).clip(max=0.99)
        errors = (y - design @ (solver @ y)) / (1 - leverage)
        criterion = len(x) * np.log(np.square(errors).sum() + 1e-300) + len(knots) * np.log(len(x))
        fits.append((criterion, knots, solver, errors))
    _, knots, solver, errors = min(fits, key=lambda fit: fit[0])
    influence = np.array([np.bincount(unit, row * errors) for row in solver])
    design = _hats(new, knots)
    variance = np.einsum("nk,kl,nl->n", design, influence @ influence.T, design)
    return design @ (solver @ y), special.stdtrit(units - 1, 0.975) * np.sqrt(variance)


def _hats(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The basis of linear interpolation between the `knots`, which is flat beyond them, [n, K]."""
    basis = np.column_stack([np.interp(x, knots, row) for row in np.eye(len(knots))])
    return np.where(np.isnan(x)[:, None], np.nan, basis)
