"""The checks of an environment. Each returns a description of what it found, or raises."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bellmax import presets
from bellmax.envs import Task
from bellmax.envs.statistics import EpisodeStatistics
from bellmax.errors import UserError
from bellmax.hardware import device
from bellmax.spaces.acting import uniform_actions

_STEPS, _COPIES = 300, 2


def trials(given: Mapping[str, Any]) -> Iterator[tuple[str, Callable[[], str]]]:
    device.current()
    task = presets.configure(given).task()
    yield "spaces", functools.partial(_spaces, task)
    yield "random play", functools.partial(_play, task)
    if task.has_device_form:
        yield "jit and vmap", functools.partial(_compile, task)


def _spaces(task: Task) -> str:
    spec = task.spec
    kinds = ", ".join(f"{field.kind} {field.shape or ''}".strip() for field in spec.fields)
    masks = ", with masks" if spec.masked else ""
    return f"{kinds}; {spec.num_actions:,} actions{masks}"


def _play(task: Task) -> str:
    """Plays at random, and restores fresh copies to the same state, as a resume does."""
    rng, statistics = np.random.default_rng(0), EpisodeStatistics(_COPIES)
    if not task.allows_copies:
        task.check_copies(_COPIES)
    with task.open(num_envs=_COPIES) as envs, task.open(num_envs=_COPIES) as fresh:
        for step in range(1, _STEPS + 1):
            draws = rng.random(_COPIES)
            statistics.add(envs.step(uniform_actions(draws, task.spec.choices, envs.mask)))
            if step % (_STEPS // 3) == 0 and fresh.restore(envs.snapshot()).any():
                raise UserError(
                    "The same seed and actions gave a different episode, so a resume would not be "
                    "exact. Call super().reset(seed=seed), and draw from self.np_random alone."
                )
    played = f"{_STEPS * _COPIES} steps and {statistics.episodes} episodes"
    return f"{played}, which their seeds reproduce"


def _compile(task: Task) -> str:
    envs, key = task.on_device(num_envs=_COPIES), jax.random.key(0)
    jax.jit(lambda: envs.step(envs.reset(key), jax.numpy.zeros(_COPIES, int), key))()
    return "it runs with --loop=compiled"
