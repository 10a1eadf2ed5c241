"""A folder does not resume on another task that has the same name."""

import argparse
import functools
import itertools
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import bellmax
from bellmax.runs.resume import require_same_task
from bellmax.storage.folder import versions
from tests import helpers


class Vault(gymnasium.Env):
    """Its `prize` is out of reach of random play, but its `wage` shows in each step."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    wage = 1.0

    def __init__(self, prize=0):
        self.prize = prize

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.wage, True, False, {}


def closing_over(prize):
    return lambda: Vault(prize)


def reading(**values):
    options = argparse.Namespace(**values)
    return lambda: Vault(options.prize)


def record_of(env):
    fingerprint = bellmax.configure(agent="dqn", env=env).task().fingerprint()
    return {"env_fingerprint": fingerprint, "versions": versions()}


def resume(record, env, **given):
    require_same_task(bellmax.configure(agent="dqn", env=env, **given), record, Path("run"))


@pytest.mark.parametrize(
    "before, after, name",
    [
        (functools.partial(Vault), functools.partial(Vault, prize=1), "prize"),
        (functools.partial(Vault, 1), functools.partial(Vault, 2), "its arguments"),
        (closing_over({"gold": [1]}), closing_over({"gold": [2]}), "prize"),
        (closing_over(np.zeros(3)), closing_over(np.ones(3)), "prize"),
        (reading(prize=1), reading(prize=2), "options"),
        (lambda: Vault(1), lambda: Vault(2), "its code"),
    ],
)
def test_another_value_in_a_factory_is_another_task(before, after, name):
    record = record_of(before)
    resume(record, before)
    with pytest.raises(bellmax.UserError, match=f"differs in {name}.*--env_may_change"):
        resume(record, after)
    resume(record, after, env_may_change=True)


def test_a_class_that_plays_differently_is_another_task(monkeypatch):
    record = record_of(Vault)
    monkeypatch.setattr(Vault, "wage", 2.0)
    with pytest.raises(bellmax.UserError, match="its first steps"):
        resume(record, Vault)


def test_unused_options_counters_and_chance_do_not_make_another_task(monkeypatch):
    resume(record_of(reading(prize=1, steps=10)), reading(prize=1, steps=20))
    built, wages = [], itertools.count()

    def counting():
        built.append(1)
        return Vault()

    monkeypatch.setattr(Vault, "wage", property(lambda _: next(wages)))
    resume(record_of(counting), counting)


@pytest.mark.slow
def test_a_finished_run_is_not_returned_for_another_task():
    helpers.train(env=functools.partial(Vault, prize=1), steps=10)
    helpers.train(env=functools.partial(Vault, prize=1), steps=10)
    with pytest.raises(bellmax.UserError, match="another task"):
        helpers.train(env=functools.partial(Vault, prize=2), steps=10)
