"""Proposes trials with Optuna's tree-structured Parzen estimator (TPE). Importing needs Optuna.

The trials in `tune.json` are the only state. Each proposal adds them to a new Optuna study in
memory, so a search that was killed continues as an uninterrupted one would.
"""

import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import TrialState

from bellmax.envs.seeds import derive_seed
from bellmax.storage.studies import Trial
from bellmax.studies.tuning.space import Choice, Range, Space

_STARTUP_TRIALS = 8  # These are drawn at random, before TPE has anything to fit.
_TPE_DRAWS = 3  # If all of these have been tried before, random draws follow.
_DRAWS = 200


def proposals(space: Space, trials: Sequence[Trial], seed: int) -> Iterator[dict[str, Any]]:
    """Yields candidate points for the next trial, the most promising first."""
    domain = {name: _distribution(dimension) for name, dimension in space.items()}
    seed = derive_seed(seed, len(trials))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_STARTUP_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for trial in trials:
        params = {name: space[name].encode(value) for name, value in trial.point.items()}
        # The starting point may lie outside the space, and then says nothing about it.
        if len(params) == len(space) and None not in params.values() and not trial.retry:
            result = _result(trial)
            study.add_trial(optuna.create_trial(params=params, distributions=domain, **result))
    for draw in range(_DRAWS):
        if draw == _TPE_DRAWS:
            study.sampler = optuna.samplers.RandomSampler(seed)
        drawn = study.ask(domain).params
        yield {name: dimension.decode(drawn[name]) for name, dimension in space.items()}


def _distribution(dimension: Range | Choice) -> distributions.BaseDistribution:
    """Returns the distribution of the numbers that `dimension.decode` takes."""
    if isinstance(dimension, Choice) and dimension.is_ordered:
        return distributions.IntDistribution(0, len(dimension.values) - 1)
    if isinstance(dimension, Choice):
        return distributions.CategoricalDistribution(range(len(dimension.values)))
    if dimension.integer:
        return distributions.IntDistribution(int(dimension.low), int(dimension.high), dimension.log)
    return distributions.FloatDistribution(dimension.low, dimension.high, dimension.log)


def _result(trial: Trial) -> dict[str, Any]:
    """Translates a trial's state and score for Optuna."""
    if trial.state == "running":
        return {"state": TrialState.RUNNING}
    if trial.state == "finished":
        return {"state": TrialState.COMPLETE, "value": trial.score}
    if trial.state == "failed":  # Optuna ignores failed trials, but ranks this below all others.
        return {"state": TrialState.PRUNED}
    steps, returns = zip(*(curve[-1] for curve in trial.curves if curve), strict=True)
    values = {sum(steps): statistics.fmean(returns)}
    return {"state": TrialState.PRUNED, "intermediate_values": values}
