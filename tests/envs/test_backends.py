"""New kinds of environment and new suites plug in through one registration each."""

import numpy as np
import pytest
from gymnasium import spaces

from bellmax import envs
from bellmax.envs import lookup, task
from bellmax.envs.backend import Backend
from bellmax.envs.groups import join_steps
from bellmax.envs.spaces import spec_of
from bellmax.spaces.steps import Transition
from tests import device_tasks
from tests.helpers import assert_identical, train


class Bandits(envs.Envs):
    """A batched simulator, in which action 1 pays 1 and every episode lasts one step."""

    spec = spec_of(spaces.Box(0, 1, (4,)), spaces.Discrete(2))

    def __init__(self, num_envs=1):
        self.num_envs, self.obs = num_envs, np.ones((num_envs, 4), np.float32)

    def step(self, actions):
        done = np.ones(self.num_envs, bool)
        return Transition(self.obs, actions, actions.astype(float), self.obs, done, ~done, done)

    def snapshot(self):
        return [{}] * self.num_envs

    def restore(self, snapshots):
        return np.zeros(self.num_envs, bool)

    def close(self):
        pass


class BanditBackend(Backend):
    @staticmethod
    def accepts(recipe):
        return recipe.source is Bandits

    def open(self, copies):
        return Bandits(len(copies.indices))


@pytest.mark.slow
def test_registered_backend_trains_and_evaluates_in_the_host_loop(monkeypatch):
    monkeypatch.setattr(task, "BACKENDS", [BanditBackend, *task.BACKENDS])
    changes = {"agent.optimizer.learning_rate": 0.01}
    run = train(env=Bandits, changes=changes, num_envs=4, env_groups=2, eval_episodes=4)
    assert run.summary["evaluation"]["mean_return"] == 1


def test_registered_suite_gives_a_jax_environment(monkeypatch):
    monkeypatch.setitem(lookup.SUITES, "mine/", lambda name: device_tasks.Track)
    found = envs.Task("mine/Track")
    assert found.has_device_form and found.spec == envs.Task(device_tasks.Track).spec


def test_groups_play_the_same_episodes_as_one_group():
    taxi = envs.Task("Taxi-v4", max_episode_steps=5)
    options = {"num_envs": 3, "first": 2, "metrics": lambda obs, info: {"state": obs}}
    with taxi.open(**options) as whole, taxi.open(groups=2, **options) as split:
        assert [part for _, part in split.groups] == [slice(0, 1), slice(1, 3)]
        for _ in range(12):
            actions = whole.mask.argmax(axis=1)
            split.send(actions)
            assert_identical(whole.step(actions), split.receive())
        assert_identical(whole.snapshot(), split.snapshot())


def test_streams_of_different_groups_keep_different_ids():
    step = Bandits(2).step(np.zeros(2, int))
    first, second = (step._replace(stream=np.array(ids)) for ids in ([0, 1], [1, 7]))
    before = join_steps([first, first], step.obs).stream
    after = join_steps([second, first], step.obs).stream
    assert len(set(before)) == 4
    assert after[0] == before[1] and after[1] not in before and (after[2:] == before[2:]).all()
