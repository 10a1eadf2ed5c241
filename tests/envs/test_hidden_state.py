"""Environments with state outside themselves: shared, global, or kept between episodes."""

import functools
import os
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import UserError, envs
from tests import tasks
from tests.envs.scripted import Licensed, Scripted
from tests.helpers import assert_identical, train

ZEROS = np.zeros(2, int)


class Remote(Scripted):
    """Every copy talks to the one simulator, whose episodes last one step."""

    side = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Remote.side = int(self.np_random.integers(2))
        return Remote.side, {}

    def step(self, action):
        return 0, float(action == Remote.side), True, False, {}


class Market(Scripted):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.random.rand(1), {}

    def step(self, action):
        return np.random.rand(1), random.random(), random.random() < 0.2, False, {}


def same_object():
    env = Scripted()
    return lambda: env


@pytest.mark.parametrize(
    ("factory", "cause"),
    [(Licensed, "only seat"), (same_object(), "same object"), (Remote, "share state")],
)
def test_env_without_independent_copies_is_refused_before_training(factory, cause):
    Licensed.steps = 0
    with pytest.raises(bellmax.UserError, match=f"{cause}.*--num_envs=1 --eval_episodes=0"):
        train(env=factory, eval_episodes=2)
    assert not Path("run").exists() and not Licensed.steps


def test_copies_may_sample_from_one_space(caplog):
    space = spaces.Box(0, 1, (2,))
    envs.Task(lambda: tasks.Spaces(space)).check_copies(2)
    assert not caplog.text


@pytest.mark.slow
def test_single_copy_env_trains_with_one_env_and_no_evaluation():
    run = train(env=Licensed, num_envs=1, eval_episodes=0)
    assert bellmax.evaluate(run, episodes=3)["returns"] == [3, 3, 3]


@pytest.mark.slow
def test_single_copy_env_runs_with_one_worker_per_copy():
    task = envs.Task(Licensed)
    task.check_copies(2, in_workers=True)
    with task.open(num_envs=2, processes=2) as group:
        assert group.step(ZEROS).reward.tolist() == [1, 1]


def test_global_generators_follow_the_seed_and_are_left_alone(caplog):
    def rewards(seed):
        with envs.make(Market, num_envs=2, seed=seed) as group:
            return np.array([group.step(ZEROS).reward for _ in range(20)])

    np.random.seed(1)
    random.seed(1)
    first, again, other = rewards(0), rewards(0), rewards(1)
    assert (first == again).all() and len({*first.ravel(), *other.ravel()}) == 80
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert random.random() == random.Random(1).random()
    envs.Task(Market).check_copies(2)
    assert not caplog.text


def test_env_that_uses_global_generators_is_restored():
    with envs.make(Market, num_envs=2) as first, envs.make(Market, num_envs=2) as second:
        for _ in range(17):
            first.step(ZEROS)
        assert not second.restore(first.snapshot()).any()
        assert_identical(first.step(ZEROS), second.step(ZEROS))


class Unseeded(Scripted):
    def step(self, action):
        return 0, np.random.default_rng().random(), True, False, {}


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Unseeded, "is not reproducible"),
        (lambda: Scripted(reward=np.random.default_rng().random()), "another task than training"),
    ],
)
def test_unseeded_state_gives_a_warning(factory, message, caplog):
    task = envs.Task(factory)
    task.check_copies(2)
    task.open().close()
    assert message in caplog.text


def test_a_constructor_that_draws_from_a_global_generator_builds_one_world(caplog):
    task, rewards = envs.Task(lambda: Scripted(reward=np.random.rand())), set()
    task.check_copies(2)
    for seed in (0, 1):
        with task.open(num_envs=2, seed=seed) as group:
            rewards |= {*group.step(ZEROS).reward}
    assert len(rewards) == 1 and not caplog.text


@pytest.mark.parametrize(
    ("wrapper", "cure"),
    [("NormalizeObservation", "--agent.normalize."), ("NormalizeReward", "normalize_returns.")],
)
def test_a_wrapper_with_running_statistics_is_refused_unless_they_are_frozen(wrapper, cure):
    def build(is_running=True):
        env = getattr(gymnasium.wrappers, wrapper)(Market())
        env.update_running_mean = is_running
        return env

    with pytest.raises(UserError, match=cure):
        bellmax.train("dqn", build, out="run", progress=False)
    envs.Task(functools.partial(build, False)).refuse_flaws()


class Moving(Scripted):
    def __init__(self):
        super().__init__()
        os.chdir("simulator")

    def step(self, action):
        assert Path.cwd().name == "simulator"
        return super().step(action)


def test_a_simulator_keeps_its_folder_until_it_closes(tmp_path):
    (tmp_path / "simulator").mkdir()
    with envs.Task(Moving).open(num_envs=2, groups=2) as groups:
        groups.step(ZEROS)
    assert Path.cwd() == tmp_path


def test_opening_a_task_keeps_the_current_working_folder(tmp_path):
    task = envs.Task(Scripted)
    (tmp_path / "later").mkdir()
    os.chdir("later")
    with task.open():
        assert Path.cwd() == tmp_path / "later"


@pytest.mark.slow
def test_output_folder_ignores_a_simulators_chdir(tmp_path):
    (tmp_path / "simulator").mkdir()
    train("run", env=Moving, eval_episodes=1)
    bellmax.collect("run", steps=5, out="data", progress=False)
    assert (tmp_path / "run/summary.json").exists() and (tmp_path / "data").exists()
    assert not list((tmp_path / "simulator").iterdir())


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_sys_exit_is_a_failure(method):
    quitter = type("Quitter", (Scripted,), {method: lambda *_, **__: sys.exit(0)})
    with pytest.raises((bellmax.UserError, bellmax.RunError), match=r"called sys\.exit\(0\)"):
        envs.make(quitter).step(ZEROS[:1])
