"""Off-policy evaluation: is a policy better than the one that made the logs?"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bellmax.agents import Agent
from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.offline.evaluation import candidates, page
from bellmax.offline.evaluation.candidates import Candidate, Saved
from bellmax.offline.evaluation.estimation.judge import Estimate, Judge
from bellmax.offline.evaluation.estimation.logs import LONGEST_HORIZON, Choices, Logs, Question
from bellmax.offline.evaluation.estimation.verdict import rank
from bellmax.offline.evaluation.folds import cross_fitted
from bellmax.runs.progress import Progress
from bellmax.settings import Settings, override, setting
from bellmax.spec import Spec

CAVEAT = (
    "Hidden confounding cannot be detected: if the logged actions depended on anything that the "
    "observations lack, every estimate here may be wrong."
)
_MOST_STEPS = 500_000


class OpeOptions(Settings):
    """What is estimated. Each field is also a flag of `bellmax ope`."""

    gamma: float | None = setting(
        None, "The discount; none takes the run's, or 0.99.", at_least=0, at_most=1
    )
    horizon_steps: int | None = setting(
        None,
        "The steps that a return covers; none takes the logs' time limit, if they have one.",
        at_least=1,
        at_most=LONGEST_HORIZON,
    )
    seed: int = setting(0, "The seed of the fitted models.", at_least=0)
    folds: int | None = setting(
        None,
        "Trains this many copies of each run, so that all episodes judge.",
        at_least=2,
        at_most=20,
    )


def ope(
    run: Any = None,
    *,
    data: str | os.PathLike[str] | None = None,
    gamma: float | None = None,
    horizon_steps: int | None = None,
    seed: int = 0,
    folds: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Estimates from logs alone whether policies beat the one that made them, and ranks them.

    The estimate is by fitted Q evaluation (Le et al., 2019, https://arxiv.org/abs/1903.08738). It
    assumes that the logged actions depended on nothing that the observations lack.

    ```python
    bellmax.ope({"learned": "runs/cql", "rule": lambda row: "call" if row["age"] > 50 else "mail"})
    ```

    Args:
      run: a candidate, a list of them, or a dict by name. A candidate is a run, an export, a
        `Policy`, a function of a row, a model with `predict`, or `"proposed"` for the actions that
        `data` proposes, which is the default.
      data: the logs; by default those that the runs learned from. Episodes that any of them has
        learned from are left out.
      gamma: the discount of all values; by default the runs', or 0.99.
      horizon_steps: the steps that they cover; by default the logs' time limit, if they have one.
      seed: the seed of the fitted models.
      folds: trains this many copies of each run, each without one share of the episodes, so that
        all of them judge. The copies are kept in the run's folder.
      out: an `.html` file, for a page with the results and their plots.
      progress: whether to name each copy on standard error.

    Returns:
      Plain values by name, for the best candidate. `verdict` is "better", "worse" or "cannot tell",
      and `reason` says why. `policy_value` and `logged_value` are mean discounted returns, with the
      95% intervals `interval` and `logged_interval`. `candidates` lists every one's results, best
      first. docs/ope.md explains the others.

    Raises:
      UserError: if the data does not fit a policy, or no episode is left to judge.
    """
    given = {"gamma": gamma, "horizon_steps": horizon_steps, "seed": seed, "folds": folds}
    options = override(OpeOptions(), given)
    path = None if out is None else page.checked_path(out)
    opened = candidates.by_name(run)
    runs = {name: one for name, one in opened.items() if isinstance(one, Saved)}
    if options.folds and not runs:
        raise UserError("--folds trains copies of a run, and no run is named. Leave it out.")
    dataset = Dataset(data or _own_data(runs))
    gamma = _own_gamma(runs) if options.gamma is None else options.gamma
    judged = {
        name: _candidate(name, one, dataset, options, Progress(shown=progress))
        for name, one in opened.items()
    }
    unseen = np.all([one.unseen for one in judged.values()], axis=0)
    episodes = dataset.episodes.where(unseen).at_most(_MOST_STEPS)
    if not episodes.index["opens"].any():
        raise UserError(
            f"No whole episode of {dataset.path} was held out from training. Add --folds=5, train "
            "with a larger --holdout, or give other --data."
        )
    # Held-out episodes are a random part of all. Those that came later than others are not.
    fingerprints = {one.trained.header["config"].get("fingerprint") for one in runs.values()}
    is_random = fingerprints <= {dataset.fingerprint}
    whole = dataset.episodes.where(dataset.episodes.index["opens"] & (unseen | is_random))
    question, logs = Question.of(whole, gamma, options.horizon_steps), Logs.of(episodes)
    judge = Judge(logs, question, whole.returns(gamma, question.horizon), options.seed)
    warnings = list(dataset.origin.get("warnings", []))
    estimates = _estimates(judged, logs, judge, dataset.spec, warnings)
    result = rank(
        estimates, judge.logged, judge.estimate(judge.likeliest()), episodes=len(episodes)
    )
    if result["verdict"] == "cannot tell" and runs and is_random and not options.folds:
        result["reason"] += f" With --folds=5, all {len(dataset.episodes):,} episodes would judge."
    known = np.isfinite(logs.propensity)
    result |= {
        "propensities": "given" if known.all() else "partly " * bool(known.any()) + "estimated",
        "logged_action_shares": _shares(logs.action, dataset.spec),
        "model": "table" if logs.is_table else "smooth",
        "gamma": gamma,
        "horizon_steps": question.horizon,
        "episodes": len(episodes),
        "folds": options.folds,
        "warnings": warnings,
        "caveat": CAVEAT,
    }
    if path:
        page.write(path, result, str(dataset.path))
    return result


def _own_data(runs: Mapping[str, Saved]) -> str:
    records = [one.trained.header["config"] for one in runs.values()]
    paths = {
        r.get("fingerprint"): r["settings"]["data"] for r in records if r["settings"].get("data")
    }
    if len(paths) == 1:
        return paths.popitem()[1]
    cause = f"{next(iter(runs))} did not learn from a data set." if runs else "No run is named."
    cause = "The runs learned from different data." if paths else cause
    raise UserError(f"{cause} Name the logs with --data.")


def _own_gamma(runs: Mapping[str, Saved]) -> float:
    gammas = {one.trained.config().agent.gamma for one in runs.values()} or {Agent.gamma}
    if len(gammas) > 1:
        raise UserError("The runs have different discounts. Say which counts, with --gamma.")
    return gammas.pop()


def _candidate(
    name: str, opened: Any, dataset: Dataset, options: OpeOptions, progress: Progress
) -> Candidate:
    if isinstance(opened, str):
        return candidates.of_proposals(dataset)
    if not isinstance(opened, Saved):
        return candidates.of_rule(opened, name, dataset, options.seed)
    if options.folds:
        return cross_fitted(opened, dataset, options.folds, progress)
    return candidates.of_run(opened, dataset)


def _estimates(
    judged: Mapping[str, Candidate], logs: Logs, judge: Judge, spec: Spec, warnings: list[str]
) -> dict[str, Estimate]:
    """Adds the candidates' own to the `warnings`."""
    estimates, chosen, judges = {}, {}, {}
    for name, candidate in judged.items():
        chosen[name] = choices = candidate.choose(logs)
        warnings += [f"{name}: {text}" for text in (*candidate.warnings, *_barred(choices, logs))]
        judges[name] = judge if choices.memory is None else judge.with_memory(choices.memory)
        estimate = judges[name].estimate(choices)
        facts = estimate.facts | {"action_shares": _shares(choices.action[: len(logs)], spec)}
        estimates[name] = replace(estimate, error_factor=candidate.error_factor, facts=facts)
    if len(estimates) == 1 or not any(one.refusal for one in estimates.values()):
        return estimates
    return {
        name: replace(one, halfway_gain=judges[name].halfway_gain(chosen[name]))
        for name, one in estimates.items()
    }


def _barred(choices: Choices, logs: Logs) -> Iterator[str]:
    if logs.mask is not None:
        is_allowed = logs.mask[np.arange(len(logs.rows)), choices.action]
        if count := (~is_allowed & (choices.action >= 0)).sum():
            yield f"In {count:,} row(s), it takes an action that the mask forbids."


def _shares(actions: np.ndarray, spec: Spec) -> dict[str, float]:
    """Of the steps that take each action, by its label."""
    indices, counts = np.unique(actions, return_counts=True)
    labels = [str(spec.action(i)) if i >= 0 else "(not in the logs)" for i in indices.tolist()]
    return dict(zip(labels, (counts / len(actions)).tolist(), strict=True))
