"""What a search is asked: the runs' flags, the space, the starting point and the seeds."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax import presets
from bellmax.config import Config, names_with_role
from bellmax.datasets import Dataset
from bellmax.errors import UserError, some
from bellmax.presets.resolve import describe_given
from bellmax.runs import resume
from bellmax.settings import flatten
from bellmax.settings.tree import UnknownSettingError
from bellmax.settings.values import to_text
from bellmax.storage.studies import Planned, Trial
from bellmax.studies import plan
from bellmax.studies.tuning import space as spaces
from bellmax.studies.tuning.usual import usual_space

_log = logging.getLogger("bellmax")


class Problem:
    """A search's question, checked. A trial is `bellmax train` with `given` and its own values.

    Args:
      given: flags of `bellmax train` for all trials.
      search: the user's own space, or nothing for the usual one.
      start: values of searched settings for trial 0.
      seeds: those that each trial trains with.
      add_usual: whether the usual space is searched beside the user's own.

    Attributes:
      space: what may be tried.
      start: the config of trial 0.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        *,
        search: Mapping[str, Any],
        start: Mapping[str, Any],
        seeds: list[int],
        add_usual: bool,
    ) -> None:
        if "seed" in given:
            raise UserError("A search takes --seeds in place of --seed. Rename the flag.")
        _refuse_unscored(presets.configure(given))
        self.space = usual_space(given) if add_usual or not search else {}
        self.space |= spaces.parse(search, given)
        if not self.space:
            raise UserError(
                "Every setting that is usually searched is fixed by a flag. Remove some, or name "
                "your own, as in --search.agent.gamma=0.9..0.999."
            )
        if stray := [name for name in start if name not in self.space]:
            raise UserError(
                f"--start.{stray[0]} is not among the searched settings ({some(list(self.space))})."
                f" Add --search.{stray[0]}, or fix it with --{stray[0]}."
            )
        self.seeds, self._start_values = seeds, dict(start)
        self.start = presets.configure({**given, **start})
        plan.refuse_nameless(self.start)
        self._env = self.start.task().name
        # An offline preset's budget follows the discount and the batch, and all need the same.
        self._given = {**given, **({"updates": self.start.updates} if self.start.data else {})}

    def start_point(self) -> dict[str, Any]:
        """The searched settings of trial 0, as far as it has them."""
        known = self._given | self._start_values | flatten(self.start)
        arguments = presets.env_arguments(self._given) | known["env_args"]
        known |= {f"env.{name}": value for name, value in arguments.items()}
        plain = (str, int, float, list, type(None))
        return {n: known[n] for n in self.space if n in known and isinstance(known[n], plain)}

    def applicable(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """A point without the settings of parts that it has not chosen.

        Raises:
          UserError: if its values do not go together.
        """
        try:
            plan.refuse_nameless(presets.configure(self._flags(point)))
        except UnknownSettingError as error:
            if error.name not in point:
                raise
            return self.applicable({n: value for n, value in point.items() if n != error.name})
        return dict(point)

    def config(self, trial: Trial) -> Config:
        return self.start if trial.number == 0 else presets.configure(self._flags(trial.values))

    def job(self, study: Path, stage: str, trial: Trial, seed: int) -> plan.Job:
        """One of a trial's runs, in the folder `stage`."""
        run = Planned.of_trial(stage, trial.number, self._env, seed)
        config = dataclasses.replace(self.config(trial), seed=seed)
        return plan.job_for(study, run, config, describe_given(self._flags(trial.values)))

    def describe(self) -> dict[str, Any]:
        """All that makes trials comparable, in the types of JSON."""
        free = (*names_with_role("hardware"), "track")
        settings = {name: value for name, value in flatten(self.start).items() if name not in free}
        for name in ("data", "demos"):  # A data set may move, but not change.
            if settings.get(name):
                settings[name] = f"the data set {Dataset(settings[name]).fingerprint[:16]}"
        return {
            "seeds": self.seeds,
            "space": {name: str(dimension) for name, dimension in self.space.items()},
            "settings": settings,
            "code": resume.own_code(self.start),
        }

    def check_against(self, saved: Mapping[str, Any], study: Path) -> None:
        """Raises unless this is the question that `describe` once gave as `saved`."""
        now = self.describe()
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
                f"{study} holds another search ({some(changes, 4)}). Repeat its command, where "
                "--trials may grow, or use another --out."
            )
        for name in resume.edited(saved["code"], now["code"]):
            _log.warning(
                "%s has been edited since this search began, and earlier trials keep their "
                "scores. To search with the new code alone, use another --out.",
                name,
            )

    def _flags(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A flag for a searched setting is only trial 0's value."""
        fixed = {name: value for name, value in self._given.items() if name not in self.space}
        return fixed | dict(values)


def _refuse_unscored(config: Config) -> None:
    if not config.env:
        raise UserError(
            "A trial's score is its return in an environment, and --data has none. Add --env. "
            "Without one, train a few agents and compare them with `bellmax ope`."
        )
    if not config.eval_episodes:
        raise UserError("A trial's score is its last evaluation. Set --eval_episodes above 0.")
