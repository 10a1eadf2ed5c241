"""Seeding by Gymnasium's convention, and state that environments carry between episodes."""

import gymnasium
import numpy as np
import pytest

import bellmax
from bellmax import envs
from bellmax.envs.base import abandoned
from bellmax.envs.seeds import derive_seed
from bellmax.envs.single import restoring
from bellmax.storage import files
from tests.envs.carrying import (
    Curriculum,
    Days,
    FreshGenerator,
    OwnGenerator,
    SavedCurriculum,
    SavedDays,
)
from tests.helpers import TINY, train, train_and_resume


def rewards(group, steps):
    return np.array([group.step(np.zeros(group.num_envs, int)).reward for _ in range(steps)])


def stored(group):
    return files.decode(files.encode(group.snapshot()))


@pytest.mark.parametrize("factory", [Days, SavedDays, OwnGenerator])
def test_episodes_are_those_of_a_plain_loop_that_seeds_once(factory):
    env, expected = factory(), []
    for episode in range(20):
        env.reset(seed=None if episode else derive_seed(0, 0, 0))
        expected += [env.step(0)[1] for _ in range(3)]
    with envs.make(factory) as group:
        assert rewards(group, 60).ravel().tolist() == expected


def test_np_random_gives_each_episode_what_its_own_seed_would():
    with envs.make(Curriculum) as group:
        for episode in range(5):
            expected = Curriculum().reset(seed=derive_seed(0, 0, episode))[0]
            assert group.obs[0] == np.float32(expected)
            rewards(group, 3)


def test_an_environment_that_needs_a_seed_for_each_episode_still_repeats():
    with envs.make(FreshGenerator) as first, envs.make(FreshGenerator) as second:
        played = rewards(first, 30)
        assert (played == rewards(second, 30)).all() and len(np.unique(played)) == 10


def test_an_environment_can_ask_for_a_seed_in_every_episode():
    asking = type("Asking", (Days,), {"metadata": {"seed_every_episode": True}})
    with envs.make(asking) as group:
        assert not rewards(group, 30).any()


@pytest.mark.parametrize("steps", [0, 2, 100, 3_001])
@pytest.mark.parametrize(
    "factory", [Days, SavedDays, OwnGenerator, FreshGenerator, Curriculum, SavedCurriculum]
)
def test_a_restored_environment_goes_on_as_the_original_does(factory, steps):
    with envs.make(factory, num_envs=2) as original, envs.make(factory, num_envs=2) as restored:
        for _ in range(2):  # The second time, the restored copies have played other steps.
            rewards(original, steps)
            assert not restored.restore(stored(original)).any()
            assert (rewards(restored, 200) == rewards(original, 200)).all()


@pytest.mark.parametrize("factory", [Curriculum, SavedCurriculum])
def test_a_lost_episode_does_not_send_a_curriculum_back(factory):
    with envs.make(factory) as original, envs.make(factory) as restored:
        rewards(original, 1_600)
        assert restored.restore(list(map(abandoned, stored(original)))).all()
        assert rewards(restored, 1) == 1_600 // 150


def test_a_replay_that_would_take_too_long_is_given_up(monkeypatch, caplog):
    monkeypatch.setattr(restoring, "_MOST_SECONDS", 0)
    monkeypatch.setattr(restoring, "_NOTICE_SECONDS", 0)
    with envs.make(Curriculum) as original, envs.make(Curriculum) as restored:
        rewards(original, 3_000)
        assert restored.restore(stored(original)).all()
    assert "which is too long" in caplog.text


def test_a_wrappers_state_reaches_a_new_copy():
    class Counting(gymnasium.RewardWrapper):
        count = 0

        def reward(self, reward):
            self.count += 1
            return self.count

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    task = envs.Task(SavedDays, wrappers=[Counting])
    with task.open() as original:
        rewards(original, 10)
        with task.open(carried=stored(original)[0]["carried"]) as new:
            assert rewards(new, 1) == 10


def test_a_state_that_cannot_be_stored_is_refused_before_training():
    unstorable = type("Unstorable", (SavedDays,), {"state_dict": lambda self: {"seen": {1, 2}}})
    with pytest.raises(bellmax.UserError, match=r"state_dict.*cannot hold this set"):
        train(env=unstorable)


@pytest.mark.slow
def test_evaluation_plays_every_recorded_day_however_many_copies_train():
    run = train(env=Days, num_envs=4, eval_episodes=8)
    assert run.summary["evaluation"]["mean_return"] == 3 * np.arange(8).mean()


@pytest.mark.slow
@pytest.mark.parametrize("processes", [0, 1])
def test_evaluation_and_resuming_keep_a_curriculums_level(processes, caplog):
    settings = {"env": SavedCurriculum, "num_envs": 1, "steps": 330, "checkpoint_steps": 200}
    run = train_and_resume(TINY | settings | {"eval_episodes": 2, "processes": processes})
    assert run.summary["evaluation"]["mean_return"] == 3 * (330 // 150)
    assert bellmax.evaluate(run, episodes=2)["returns"] == [6, 6]
    assert "state_dict" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "warnings"), [(120, 0), (330, 2)])
def test_a_curriculum_that_has_moved_on_unsaved_gets_a_warning(steps, warnings, caplog):
    run = train(env=Curriculum, num_envs=1, steps=steps, eval_episodes=2)
    bellmax.evaluate(run)
    assert caplog.text.count("does not repeat training's last episode") == warnings
