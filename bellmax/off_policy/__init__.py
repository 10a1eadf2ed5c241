"""Off-policy evaluation: is a policy better than the one that made the logs?"""

import math
import os
from typing import Any

from bellmax.datasets import Dataset, Episodes
from bellmax.errors import UserError
from bellmax.off_policy import candidates
from bellmax.off_policy.fits import Question
from bellmax.off_policy.logs import Logs
from bellmax.off_policy.verdict import judge
from bellmax.runs.reading import Trained
from bellmax.settings import Settings, override, setting

CAVEAT = (
    "Hidden confounding cannot be detected: if the logged actions depended on anything that the "
    "observations lack, every estimate here may be wrong."
)
_MOST_STEPS = 200_000
_LONGEST_HORIZON = 100_000


class OpeOptions(Settings):
    """What is estimated. Each field is also a flag of `bellmax ope`."""

    gamma: float | None = setting(
        None, "The discount; none takes the run's, or 0.99.", at_least=0, at_most=1
    )
    horizon_steps: int | None = setting(
        None,
        "The steps that a return covers; none takes the logs' time limit, if they have one.",
        at_least=1,
        at_most=_LONGEST_HORIZON,
    )
    seed: int = setting(0, "The seed of the bootstrap.", at_least=0)


def ope(
    run: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | None = None,
    gamma: float | None = None,
    horizon_steps: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Estimates from logs alone whether a run's greedy policy beats the one that made them.

    The estimate is by fitted Q evaluation (Le et al., 2019, https://arxiv.org/abs/1903.08738),
    with a bootstrap over episodes. It assumes that the logged actions depended on nothing that
    the observations lack.

    Args:
      run: the run folder. Without one, the actions that `data` proposes are judged.
      data: the logs; by default those that the run learned from. Of these, only the held-out
        episodes are used. Any other data set is used whole.
      gamma: the discount of both values; by default the run's, or 0.99.
      horizon_steps: the steps that both cover; by default the logs' time limit, if they have one.
      seed: the seed of the bootstrap.

    Returns:
      Plain values by name. `verdict` is "better", "worse" or "cannot tell", and `reason` says why.
      `policy_value` and `logged_value` are mean discounted returns, with the 95% intervals
      `interval` and `logged_interval`. docs/offline.md explains the others.

    Raises:
      UserError: if the policy is recurrent, the data does not fit it, or no episode is held out.
    """
    options = override(OpeOptions(), {"gamma": gamma, "horizon_steps": horizon_steps, "seed": seed})
    trained = None if run is None else Trained.open(run)
    if not (data := data or (trained and trained.config().data)):
        cause = f"{run} did not learn from a data set." if trained else "No run is named."
        raise UserError(f"{cause} Name the logs with --data.")
    dataset = Dataset(data)
    candidate = candidates.of_run(trained, dataset) if trained else candidates.of_proposals(dataset)
    everything, held_out = dataset.episodes, candidate.unseen.at_most(_MOST_STEPS)
    if not held_out.index["opens"].any():
        raise UserError(
            f"No whole episode of {data} was held out from training. Train with a larger "
            "--holdout, or give other --data."
        )
    whole = everything.where(everything.index["opens"])
    question = _question(
        whole, candidate.gamma if options.gamma is None else options.gamma, options.horizon_steps
    )
    returns = whole.returns(question.gamma, question.horizon)
    return judge(Logs.of(held_out, candidate.choose), question, returns, options.seed) | {
        "gamma": question.gamma,
        "horizon_steps": question.horizon,
        "episodes": len(held_out),
        "warnings": dataset.origin.get("warnings", []),
        "caveat": CAVEAT,
    }


def _question(episodes: Episodes, gamma: float, horizon: int | None) -> Question:
    """Logs have a time limit if several episodes stop at their greatest length."""
    lengths = episodes.index["length"]
    longest = int(lengths.max())
    ends = episodes.index["terminated"][lengths == longest]
    limited = len(ends) >= max(2, len(lengths) / 50) or (len(ends) > 1 and not ends.any())
    if horizon is None:
        horizon = longest if limited else min(10 * longest, _LONGEST_HORIZON)
        if gamma < 1:  # What lies further off is less than a ten-thousandth.
            horizon = min(horizon, math.ceil(math.log(1e-4) / math.log(max(gamma, 1e-9))))
    return Question(
        gamma, horizon, longest if limited and ends.all() and horizon <= longest else None
    )
