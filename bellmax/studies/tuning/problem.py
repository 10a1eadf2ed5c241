"""The definition of a search: its fixed flags, search space, starting point and seeds."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bellmax import presets
from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.errors import UserError, some
from bellmax.presets.resolve import describe_given
from bellmax.runs import resume
from bellmax.settings import flatten, override
from bellmax.settings.tree import walk
from bellmax.settings.values import parse_seeds, to_text
from bellmax.storage.studies import Planned, SearchRecord, Trial, read_search
from bellmax.studies.jobs import Job, configure, make_job
from bellmax.studies.tuning.default_space import default_space
from bellmax.studies.tuning.space import parse_space

_UNITS = "agent.in_reward_units"

_log = logging.getLogger("bellmax")


class Problem:
    """The checked arguments of `tune`. A trial is `bellmax train` with `given` and its own values.

    Attributes:
      space: the range or the choices of each searched hyperparameter.
      start: the config of trial 0.
    """

    def __init__(
        self,
        study: Path,
        given: Mapping[str, Any],
        search: Mapping[str, Any],
        start: Mapping[str, Any],
        seeds: str | Iterable[int],
        confirm_seeds: str | Iterable[int],
        add_usual: bool,
    ) -> None:
        self.study, self.seeds = study, parse_seeds(seeds)
        self.confirm_seeds = _parse_confirm_seeds(confirm_seeds, self.seeds)
        _check_flags(given)
        self.space = default_space(given) if add_usual or not search else {}
        self._around_preset = self.space.keys() - search.keys()
        self.space |= parse_space(search, given)
        if not self.space:
            raise UserError(
                "Your flags fix every hyperparameter of the default search space. Remove some, or "
                "name a space of your own, as in --search.agent.gamma=0.9..0.999."
            )
        if stray := [name for name in start if name not in self.space]:
            raise UserError(
                f"--start.{stray[0]} is not among the searched settings ({some(list(self.space))})."
                f" Add --search.{stray[0]}, or fix it with --{stray[0]}."
            )
        self._start_flags = {**given, **start}
        self.start, _ = configure(self._start_flags, {})
        # A flag for a searched hyperparameter gives only trial 0's value.
        self._fixed = {name: value for name, value in given.items() if name not in self.space}
        if self.start.data:  # An offline preset's budget would vary with gamma and the batch size.
            self._fixed["updates"] = self.start.updates

    def start_point(self) -> dict[str, Any]:
        """Returns trial 0's values of those searched hyperparameters that its agent has."""
        known = self._start_flags | flatten(self.start)
        arguments = presets.env_arguments(self._start_flags) | known["env_args"]
        known |= {f"env.{name}": value for name, value in arguments.items()}
        plain = (str, int, float, list, type(None))
        return {n: known[n] for n in self.space if n in known and isinstance(known[n], plain)}

    def new_trial(self, number: int, point: dict[str, Any]) -> Trial:
        """Makes the trial at a point. It has failed already if its values do not go together."""
        try:
            _, skipped = configure(self._fixed, point)
        except UserError as error:
            return Trial(number, point, point, state="failed", error=str(error))
        return Trial(number, point, {n: value for n, value in point.items() if n not in skipped})

    def config(self, trial: Trial) -> Config:
        config = self.start if trial.number == 0 else presets.configure(self._fixed | trial.values)
        if not isinstance(listed := flatten(config).get(_UNITS), list):
            return config
        # The default space lies around the preset's values, so it is in their units.
        return override(
            config, {_UNITS: [n for n in listed if f"agent.{n}" not in self._around_preset]}
        )

    def jobs(self, trial: Trial, stage: str, seeds: Iterable[int]) -> list[Job]:
        """Returns a trial's job for each seed, in the subfolder `stage`."""
        config, given = self.config(trial), describe_given(self._fixed | trial.values)
        runs = [Planned.of_trial(stage, trial.number, seed) for seed in seeds]
        return [make_job(self.study, run, config, given) for run in runs]

    def read_record(self) -> SearchRecord:
        """Reads the search so far. Raises UserError if the folder holds a different search."""
        now = self._describe()
        if not (record := read_search(self.study)):
            return SearchRecord(now, [])
        saved = record.problem
        pairs = {"seeds": (saved["seeds"], now["seeds"])}
        for name in saved["settings"].keys() & now["settings"].keys():
            pairs[name] = saved["settings"][name], now["settings"][name]
        for name in saved["space"] | now["space"]:
            pairs[f"search.{name}"] = saved["space"].get(name), now["space"].get(name)
        changes = [
            f"--{name}: {to_text(old)} -> {to_text(new)}"
            for name, (old, new) in sorted(pairs.items())
            if old != new
        ]
        if changes:
            raise UserError(
                f"{self.study} holds another search ({some(changes, 4)}). Repeat its command, "
                "where --trials may grow, or use another --out."
            )
        for name in resume.edited(saved["code"], now["code"]):
            _log.warning(
                f"{name} has been edited since this search began, and earlier trials keep their "
                "scores. To search with the new code alone, use another --out."
            )
        return record

    def _describe(self) -> dict[str, Any]:
        """Describes, as JSON values, everything that must stay the same for trials to compare."""
        settings = {
            name: value
            for name, field, value in walk(self.start)
            if field.role not in ("reporting", "hardware") or name.startswith("eval_")
        }
        for name in ("data", "demos"):  # A data set may move, but not change.
            if settings.get(name):
                settings[name] = f"the data set {Dataset(settings[name]).fingerprint[:16]}"
        return {
            "seeds": self.seeds,
            "space": {name: str(dimension) for name, dimension in self.space.items()},
            "settings": settings,
            "code": resume.own_code(self.start),
        }


def _parse_confirm_seeds(seeds: str | Iterable[int], used: list[int]) -> list[int]:
    try:
        fresh = parse_seeds(seeds)
    except UserError as error:
        raise UserError(str(error).replace("--seeds", "--confirm_seeds")) from None
    if shared := sorted({*fresh} & {*used}):
        raise UserError(
            f"Seed {shared[0]} is in both --seeds and --confirm_seeds, so it would not be fresh. "
            "Change one of them."
        )
    return fresh


def _check_flags(given: Mapping[str, Any]) -> None:
    """Raises UserError for flags with which trials could not be scored."""
    if "seed" in given:
        raise UserError("A search takes --seeds in place of --seed. Rename the flag.")
    config = presets.configure(given)
    if not config.env:
        raise UserError(
            "A trial's score is its return in an environment, and --data has none. Add --env. "
            "Without one, train a few agents and compare them with `bellmax ope`."
        )
    if not config.eval_episodes:
        raise UserError("A trial's score is its last evaluation. Set --eval_episodes above 0.")
    config.task()  # Checks that the environment exists.
