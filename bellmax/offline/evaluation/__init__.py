"""Off-policy evaluation: is a policy better than the one that made the logs?"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.agents import Agent
from bellmax.datasets import Dataset
from bellmax.errors import UserError
from bellmax.offline.evaluation import candidates, comparison, page
from bellmax.offline.evaluation.candidates import Saved
from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Question
from bellmax.offline.evaluation.folds import cross_fitted
from bellmax.runs.progress import Progress
from bellmax.settings import Settings, override, setting
from bellmax.spaces.limits import LONGEST_HORIZON

CAVEAT = (
    "Hidden confounding cannot be detected: if the logged actions depended on anything that the "
    "observations lack, every estimate here may be wrong."
)


class OpeOptions(Settings):
    """What is estimated. Each field is also a flag of `bellmax ope`."""

    gamma: float | None = setting(
        None, "The discount factor; none takes the run's, or 0.99.", at_least=0, at_most=1
    )
    horizon_steps: int | None = setting(
        None,
        "The number of steps in a return; none takes the logs' time limit, if they have one.",
        at_least=1,
        at_most=LONGEST_HORIZON,
    )
    seed: int = setting(0, "The seed of the fitted models.", at_least=0)
    folds: int | None = setting(
        None,
        "Trains this many copies of each run, so that all episodes are held out once.",
        at_least=2,
        at_most=20,
    )
    new_episodes: bool = setting(
        False, "Declares that no run has learned from --data, even if episodes look the same."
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
    new_episodes: bool = False,
) -> dict[str, Any]:
    """Estimates from logs alone whether policies beat the one that made them, and ranks them.

    The estimate is cross-fitted and doubly robust (Jiang and Li, 2016,
    https://arxiv.org/abs/1511.03722). It assumes that the logged actions depended on nothing that
    the observations lack.

    ```python
    bellmax.ope({"learned": "runs/cql", "rule": lambda row: "call" if row["age"] > 50 else "mail"})
    ```

    Args:
      run: a candidate, a list of them, or a dict by name. A candidate is a run, an export, a
        `Policy`, a function of a row, a model with `predict`, or `"proposed"` for the actions that
        `data` proposes, which is the default.
      data: the logs; by default those that the runs learned from. Episodes that any of them has
        learned from are left out.
      gamma: the discount factor of all values; by default the runs', or 0.99.
      horizon_steps: the number of steps in a return; by default the logs' time limit, if any.
      seed: the seed of the fitted models.
      folds: trains this many copies of each run, each without one fold of the episodes, so that
        every episode can be evaluated on. The copies are kept in the run's folder.
      out: an `.html` file, for a page with the results and their plots.
      progress: whether to name each copy on standard error.
      new_episodes: declares that no run has learned from any episode of `data`. It is needed only
        where the episode ids cannot tell.

    Returns:
      A dict of results for the best candidate. `verdict` is "better", "worse" or "cannot tell",
      and `reason` says why. `policy_value` and `logged_value` are mean discounted returns, with the
      95% intervals `interval` and `logged_interval`. `candidates` lists every one's results, best
      first, and `baselines` those of the best single action and of a simple model. docs/ope.md
      explains the others.

    Raises:
      UserError: if the data does not fit a policy, or no episode is left to evaluate on.
    """
    given = {"gamma": gamma, "horizon_steps": horizon_steps, "seed": seed, "folds": folds}
    options = override(OpeOptions(), given | {"new_episodes": new_episodes})
    path = None if out is None else page.checked_path(out)
    opened = candidates.by_name(run)
    runs = {name: one for name, one in opened.items() if isinstance(one, Saved)}
    if options.folds and not runs:
        raise UserError("--folds trains copies of a run, and no run is named. Leave it out.")
    dataset = Dataset(data or _training_data(runs))
    gamma = _training_gamma(runs) if options.gamma is None else options.gamma
    evaluated = {}
    for name, one in opened.items():
        if name not in runs:
            evaluated[name] = candidates.of_own(one, name, dataset, options.seed)
        elif options.folds:
            evaluated[name] = cross_fitted(one, dataset, options.folds, Progress(shown=progress))
        else:
            evaluated[name] = candidates.of_run(one, dataset, are_new=options.new_episodes)
    unseen = np.all([one.unseen for one in evaluated.values()], axis=0)
    if not dataset.episodes.index["opens"][unseen].any():
        raise UserError(
            f"No whole episode of {dataset.path} was held out from training. Add --folds=5, train "
            "with a larger --holdout, or give other --data."
        )
    # Only a random split lets the training episodes stand in for the held-out ones.
    is_random = all(is_random_split(one.record, dataset) for one in runs.values())
    whole = dataset.episodes.where(dataset.episodes.index["opens"] & (unseen | is_random))
    question = Question.of(whole, gamma, options.horizon_steps)
    others = dataset.episodes.where(~unseen & is_random)
    estimator = Estimator(dataset.episodes.where(unseen), question, options.seed, others)
    result = comparison.compare(evaluated, estimator, whole, dataset)
    if result["verdict"] == "cannot tell" and runs and is_random and not options.folds:
        result["reason"] += f" With --folds=5, all {len(dataset.episodes):,} episodes would count."
    result |= {"folds": options.folds, "caveat": CAVEAT}
    if path:
        page.write(path, result, str(dataset.path))
    return result


def is_random_split(record: Mapping[str, Any], dataset: Dataset) -> bool:
    """Returns whether a run learned from `dataset` and held out a random part of it."""
    is_own = record.get("fingerprint") == dataset.fingerprint
    return is_own and record["settings"].get("holdout_by") != "time"


def _training_data(runs: Mapping[str, Saved]) -> str:
    offline = [one.record for one in runs.values() if one.record["settings"].get("data")]
    paths = {record.get("fingerprint"): record["settings"]["data"] for record in offline}
    if len(paths) == 1:
        return paths.popitem()[1]
    cause = f"{next(iter(runs))} did not learn from a data set." if runs else "No run is named."
    cause = "The runs learned from different data." if paths else cause
    raise UserError(f"{cause} Name the logs with --data.")


def _training_gamma(runs: Mapping[str, Saved]) -> float:
    gammas = {one.trained.config().agent.gamma for one in runs.values()} or {Agent.gamma}
    if len(gammas) > 1:
        raise UserError("The runs have different discount factors. Choose one with --gamma.")
    return gammas.pop()
