"""Choosing the next point to try, with Optuna's tree-structured Parzen estimator (TPE).

The trials in `tune.json` are the only state. Each proposal tells them to a fresh study in memory,
so a search that was killed goes on as an unbroken one would.
"""

import contextlib
import statistics
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from bellmax.envs.seeds import derive_seed
from bellmax.settings import dependencies
from bellmax.storage.studies import Trial
from bellmax.studies.tuning.space import Choice, Range, Space

_RANDOM_TRIALS = 8  # So many are drawn at random before there is a model.
_MODEL_DRAWS = 3  # If all of these have been tried before, random draws follow.
_DRAWS = 200


def require_optuna() -> Any:
    return dependencies.require("optuna", extra="tune", needed_by="Tuning")


def proposals(space: Space, trials: Sequence[Trial], seed: int) -> Iterator[dict[str, Any]]:
    """Points for the next trial, the most promising first."""
    optuna = require_optuna()
    distributions = {name: _distribution(dimension) for name, dimension in space.items()}
    seed = derive_seed(seed, len(trials))
    with _quietly():
        model = optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        study = optuna.create_study(direction="maximize", sampler=model)
        for trial in trials:
            places = {name: space[name].place_of(value) for name, value in trial.point.items()}
            # The starting point may lie outside the space, and then says nothing about it.
            if len(places) == len(space) and None not in places.values() and not trial.retry:
                told = {"params": places, "distributions": distributions, **_outcome(trial)}
                study.add_trial(optuna.trial.create_trial(**told))
    for draw in range(_DRAWS):
        if draw == _MODEL_DRAWS:
            study.sampler = optuna.samplers.RandomSampler(seed)
        with _quietly():
            places = study.ask(distributions).params
        yield {name: dimension.value_at(places[name]) for name, dimension in space.items()}


def _distribution(dimension: Range | Choice) -> Any:
    """Over a dimension's places."""
    kinds = require_optuna().distributions
    if isinstance(dimension, Choice) and dimension.is_ordered:
        return kinds.IntDistribution(0, len(dimension.values) - 1)
    if isinstance(dimension, Choice):
        return kinds.CategoricalDistribution(range(len(dimension.values)))
    if dimension.whole:
        return kinds.IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return kinds.FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _outcome(trial: Trial) -> dict[str, Any]:
    states = require_optuna().trial.TrialState
    if trial.state == "running":
        return {"state": states.RUNNING}
    if trial.state == "finished":
        return {"state": states.COMPLETE, "value": trial.score}
    if trial.state == "failed":  # Optuna ignores failures, but ranks this below all others.
        return {"state": states.PRUNED}
    latest = [curve[-1] for curve in trial.curves if curve]
    steps, returns = zip(*latest, strict=True)
    return {"state": states.PRUNED, "intermediate_values": {sum(steps): statistics.fmean(returns)}}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    optuna = require_optuna()
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
