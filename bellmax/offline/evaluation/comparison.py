"""Comparing the candidates with the logs and the baselines, which gives the results of `ope`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.datasets import Dataset, Episodes
from bellmax.offline.evaluation import decision_tree
from bellmax.offline.evaluation.candidates import Candidate, action_label
from bellmax.offline.evaluation.estimation import verdict
from bellmax.offline.evaluation.estimation.estimator import Estimate, Estimator
from bellmax.offline.evaluation.estimation.logs import Choices
from bellmax.offline.evaluation.estimation.models import rare_probability
from bellmax.spaces.spec import Spec


def compare(
    candidates: Mapping[str, Candidate], estimator: Estimator, whole: Episodes, dataset: Dataset
) -> dict[str, Any]:
    """Estimates and ranks the candidates. The logging policy's value comes from `whole`."""
    logs, spec, count = estimator.logs, dataset.spec, len(estimator.episodes)
    warnings, estimates, chosen = list(dataset.origin.get("warnings", [])), {}, {}
    for name, candidate in candidates.items():
        chosen[name] = choices = candidate.choose(logs.rows)
        warnings += [f"{name}: {text}" for text in candidate.warnings]
        if logs.mask is not None:
            is_allowed = logs.mask[np.arange(len(logs.rows)), choices.action]
            if rows := (~is_allowed & (choices.action >= 0)).sum():
                warnings += [
                    f"{name}: In {rows:,} row(s), it takes an action that the mask forbids."
                ]
        estimate = estimator.estimate(choices)
        facts = estimate.facts | {"action_shares": _shares(choices.action[: len(logs)], spec)}
        estimates[name] = dataclasses.replace(
            estimate, error_factor=candidate.error_factor, facts=facts
        )
    logged, (simple, ranking) = estimator.logged(whole), _baselines(estimator)
    result = verdict.rank(estimates, logged, simple, episodes=count)

    # If the same episodes chose the best action, its interval gets a Bonferroni correction.
    level = 1 - (1 - verdict.LEVEL) / (1 if estimator.has_others else len(ranking))
    single = verdict.results(simple["single_action"], logged, level, count)
    model = verdict.results(simple["simple_model"], logged, verdict.LEVEL, count)
    likeliest = verdict.results(simple["likeliest"], logged, verdict.LEVEL, count)
    is_given = np.isfinite(logs.propensity)
    estimated = "partly estimated" if is_given.any() else "estimated"
    single |= {"name": f"always {ranking[0]}", "ranking": ranking}
    model["name"] = "a simple model for each action"
    return result | {
        "baselines": {"single_action": single, "simple_model": model},
        "likeliest_value": None if likeliest["refused"] else likeliest["policy_value"],
        "likeliest_interval": None if likeliest["refused"] else likeliest["interval"],
        "tree": decision_tree.describe(dataset, logs, chosen[result["name"]].action),
        "propensities": "given" if is_given.all() else estimated,
        "logged_action_shares": _shares(logs.action, spec),
        "model": "table" if logs.is_table else "smooth",
        "gamma": estimator.question.gamma,
        "horizon_steps": estimator.question.horizon,
        "episodes": count,
        "clusters": logs.num_units if "clusters" in whole.extras else None,
        "warnings": warnings,
    }


def _baselines(estimator: Estimator) -> tuple[dict[str, Estimate], list[str]]:
    """Estimates three simple policies, and ranks the actions by their mean predicted outcome."""
    logs, spec = estimator.logs, estimator.episodes.spec
    outcomes, propensities = estimator.models.outcomes, estimator.models.propensities
    allowed = np.ones(outcomes.shape, bool) if logs.mask is None else logs.mask
    means = outcomes[: len(logs)].mean(axis=0)
    is_taken = propensities >= rare_probability(logs.num_actions) / 10

    def greedy(scores: np.ndarray, among: np.ndarray) -> Estimate:
        return estimator.estimate(Choices(np.where(among, scores, -np.inf).argmax(axis=1)))

    baselines = {
        "likeliest": greedy(propensities, allowed),
        "single_action": greedy(means, allowed),
        "simple_model": greedy(outcomes, allowed & is_taken),
    }
    return baselines, [action_label(spec, index) for index in np.argsort(-means, kind="stable")]


def _shares(actions: np.ndarray, spec: Spec) -> dict[str, float]:
    """Returns the share of the steps that take each action, by its label."""
    indices, counts = np.unique(actions, return_counts=True)
    labels = [action_label(spec, index) for index in indices]
    return dict(zip(labels, (counts / len(actions)).tolist(), strict=True))
