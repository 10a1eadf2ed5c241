"""The environments of bsuite (Osband et al., 2020), from the optional package of that name."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.seeds import derive_seed
from bellmax.errors import UserError, suggest
from bellmax.settings import dependencies

PREFIX = "bsuite/"


class Experiment(gymnasium.Env):
    """One setting of an experiment, with flat observations and a seed for each episode.

    bsuite treats every ending as a termination, even a time limit. The last `info` holds what the
    episode added to each of bsuite's counters, such as `total_regret` and `raw_return`.

    Args:
      bsuite_id: such as `deep_sea/5`.
    """

    metadata = {"render_modes": [], "seed_every_episode": True}  # noqa: RUF012

    def __init__(self, bsuite_id: str) -> None:
        settings = _sweep().SETTINGS[bsuite_id]
        self._env = importlib.import_module("bsuite").load(bsuite_id.split("/")[0], settings)
        # Reward noise comes from a wrapper with a generator of its own.
        layers = self._env, getattr(self._env, "raw_env", None)
        self._generators = [vars(layer).get("_rng") for layer in layers if layer]
        size = math.prod(self._env.observation_spec().shape)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        for number, generator in enumerate(self._generators):
            if generator and seed is not None:
                generator.seed(derive_seed(seed, number))
        self._counters = self._env.bsuite_info()
        return self._env.reset().observation.ravel(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        step = self._env.step(action)
        is_last = step.last()
        info = self._episode_totals() if is_last else {}
        return step.observation.ravel(), float(step.reward), is_last, False, info

    def _episode_totals(self) -> dict[str, float]:
        """Returns this episode's counts, rounded so that they do not depend on earlier episodes."""
        return {
            name: round(float(total - self._counters[name]), 6)
            for name, total in self._env.bsuite_info().items()
            if name != "best_episode"  # A maximum, not a sum.
        }


def factory(name: str) -> Callable[[], Experiment]:
    """Returns the factory of the environment `bsuite/EXPERIMENT/SETTING`."""
    return functools.partial(Experiment, _checked_id(name))


def episode_budget(name: str) -> int:
    """Returns the number of episodes that bsuite scores on this environment."""
    return _sweep().EPISODES[_checked_id(name)]


def _checked_id(name: str) -> str:
    bsuite_id, known = name.removeprefix(PREFIX), _sweep().SETTINGS
    if bsuite_id in known:
        return bsuite_id
    experiment = bsuite_id.split("/")[0]
    if count := sum(other.startswith(f"{experiment}/") for other in known):
        hint = f"Give a setting from {PREFIX}{experiment}/0 to {PREFIX}{experiment}/{count - 1}."
    else:
        names = sorted({other.split("/")[0] for other in known})
        hint = suggest(experiment, names) or f"The experiments are {', '.join(names)}."
    raise UserError(f"There is no environment {name!r}. {hint}")


def _sweep() -> Any:
    return dependencies.require("bsuite.sweep", extra="bsuite", needed_by="This environment")
