"""Scoring rows with a policy, and calibrating its values against held-out logs.

A network's lead of one action over another is largely fitted noise, and a conservative penalty
distorts it further. So each held-out step gets a doubly robust estimate of the true value and lead,
and those are regressed on the network's (Chernozhukov et al., 2018,
https://arxiv.org/abs/1712.04802).
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from bellmax.datasets import Bridge, Dataset, Episodes, layout
from bellmax.offline.evaluation import is_random_split
from bellmax.offline.evaluation.estimation.estimator import MIN_UNITS, Estimator
from bellmax.offline.evaluation.estimation.logs import Choices, Question
from bellmax.policies.logged import predict_at
from bellmax.policies.policy import Policy

# The value, the lead, and the 95% interval of the mean lead of similar rows.
RESULTS: tuple[str, ...] = ("value", "lead", "lead_low", "lead_high")
_KNOTS = (2, 3, 5)


class Scores(NamedTuple):
    """A policy's uncalibrated output for B rows, [B] each. A `second` action of -1 means none."""

    action: np.ndarray
    second: np.ndarray
    value: np.ndarray
    lead: np.ndarray


def score_rows(
    policy: Policy, obs: np.ndarray, allowed: np.ndarray, order: np.ndarray, lengths: np.ndarray
) -> Scores:
    """Scores packed observations, which in this `order` form episodes of these `lengths`."""
    index = layout.episode_index(lengths.cumsum() - lengths, lengths)
    arrays = {"obs": obs[order], "mask": allowed[order], "reward": np.zeros(len(obs))}
    episodes = Episodes(dataclasses.replace(policy.learner.spec, masked=True), arrays, index)
    return _score(policy, episodes, order.argsort())[0]


def _score(
    policy: Policy, episodes: Episodes, rows: np.ndarray
) -> tuple[Scores, np.ndarray | None]:
    """Returns the policy's scores and its RNN state at these `rows` of `episodes`."""
    wanted = ["indices", "scores", "memory"] + (["q_values"] if policy.has_values else [])
    bridge = Bridge(episodes.spec, episodes.spec, "The table")
    found, mask = predict_at(policy, episodes, rows, bridge, wanted), episodes.mask(rows)
    each, action = np.arange(len(rows)), found["indices"]
    allowed = np.ones(found["scores"].shape, bool) if mask is None else mask
    others = np.where(allowed, found["scores"], -np.inf)
    others[each, action] = -np.inf
    second = np.where(allowed.sum(axis=1) > 1, others.argmax(axis=1), -1)
    q = np.full(others.shape, np.nan) if found.get("q_values") is None else found["q_values"]
    lead = np.where(second >= 0, q[each, action] - q[each, second], np.nan)
    return Scores(action, second, q[each, action], lead), found["memory"]


def calibrate(
    policy: Policy, record: Mapping[str, Any], dataset: Dataset, new: Scores
) -> dict[str, np.ndarray]:
    """Returns the `RESULTS` for a run's `new` scores, or nothing if it cannot."""
    if np.isnan(new.value).all():
        return {}
    is_held_out = dataset.held_out_by(record["settings"])
    held_out = dataset.episodes.where(is_held_out)
    if held_out.num_independent_units < MIN_UNITS:
        message = "Too few episodes are held out to estimate values. Use a larger --holdout."
        logging.getLogger("bellmax").warning(message)
        return {}
    question = Question.of(dataset.episodes, policy.learner.agent.gamma, None)
    others = dataset.episodes.where(~is_held_out & is_random_split(record, dataset))
    estimator = Estimator(held_out, question, 0, others)
    logs, count = estimator.logs, len(estimator.logs)
    old, memory = _score(policy, held_out, logs.rows)
    terms = estimator.terms(Choices(old.action, memory), estimator.models.ratios(old.action))
    targets = terms.values[:count] + terms.errors

    def doubly_robust(action: np.ndarray, ratio: np.ndarray) -> np.ndarray:
        predicted = terms.values[:count]
        if question.horizon == 1:
            predicted = estimator.models.outcomes[np.arange(count), action[:count]]
        return predicted + ratio * (targets - predicted)

    ratio = estimator.models.ratios(old.second)
    first = doubly_robust(old.action, terms.ratio)
    lead = first - doubly_robust(old.second, ratio)
    used = logs.time[:count] < question.horizon
    value, _ = _regress(old.value[:count], first, logs.unit[:count], used, new.value)
    used &= old.second[:count] >= 0
    lead, margin = _regress(old.lead[:count], lead, logs.unit[:count], used, new.lead)
    # Where the logs never took one of the two actions, its outcome could be anything.
    shares = used / max(used.sum(), 1)
    unsupported = estimator.unsupported(old.action, terms.ratio, shares)
    unsupported += estimator.unsupported(old.second, ratio, shares)
    margin += min(unsupported, 1) * np.ptp(targets)
    return dict(zip(RESULTS, (value, lead, lead - margin, lead + margin), strict=True))


def _regress(
    x: np.ndarray, y: np.ndarray, unit: np.ndarray, which: np.ndarray, new: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fits `y` as piecewise linear in `x`, and returns the fit at `new` with its 95% margin.

    Errors are clustered by `unit`. The Bayesian information criterion chooses the knots.
    """
    x, y, unit = x[which], y[which], np.unique(unit[which], return_inverse=True)[1]
    if (units := len(np.unique(unit))) < MIN_UNITS:
        return np.full(len(new), np.nan), np.full(len(new), np.nan)
    fits = []
    for count in _KNOTS:
        knots = np.unique(np.quantile(x, np.linspace(0.02, 0.98, count)))
        design = _linear_basis(x, knots)
        solver = np.linalg.pinv(design)
        leverage = np.einsum("nk,kn->n", design, solver).clip(max=0.99)
        errors = (y - design @ (solver @ y)) / (1 - leverage)
        criterion = len(x) * np.log(np.square(errors).sum() + 1e-300) + len(knots) * np.log(len(x))
        fits.append((criterion, knots, solver, errors))
    _, knots, solver, errors = min(fits, key=lambda fit: fit[0])
    influence = np.array([np.bincount(unit, row * errors) for row in solver])
    design = _linear_basis(new, knots)
    variance = np.einsum("nk,kl,nl->n", design, influence @ influence.T, design)
    return design @ (solver @ y), special.stdtrit(units - 1, 0.975) * np.sqrt(variance)


def _linear_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Returns the basis of linear interpolation between `knots`, flat beyond them, [n, K]."""
    basis = np.column_stack([np.interp(x, knots, row) for row in np.eye(len(knots))])
    return np.where(np.isnan(x)[:, None], np.nan, basis)
