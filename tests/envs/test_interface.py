"""What an environment returns is checked against its spaces and Gymnasium's API."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import UserError, envs
from bellmax.envs.spaces import spec_of
from bellmax.spaces.spec import Spec
from tests.envs.scripted import TWO, Scripted, first_seen, scripted

BYTES = spaces.Box(0, 255, (16, 20, 3), np.uint8)
ZERO = np.zeros(1, int)


@pytest.mark.parametrize(
    ("space", "obs", "message"),
    [
        (BYTES, np.full(BYTES.shape, 0.5), "whole numbers from 0 to 255"),
        (BYTES, np.full(BYTES.shape, np.nan), "whole numbers from 0 to 255"),
        (BYTES, np.full(BYTES.shape, 256), "whole numbers from 0 to 255"),
        (BYTES, np.full(BYTES.shape, -1), "whole numbers from 0 to 255"),
        (BYTES, np.zeros((20, 16, 3), np.uint8), r"expected shape \(16, 20, 3\)"),
        (spaces.Box(0, 1, (2, 3)), np.zeros((3, 2)), r"expected shape \(2, 3\)"),
        (spaces.Dict(view=BYTES), {"view": np.full(BYTES.shape, 0.5)}, "whole numbers"),
        (TWO, 0.5, "fraction"),
        (TWO, 2, "outside"),
    ],
)
def test_values_that_do_not_fit_their_space_are_refused(space, obs, message):
    with pytest.raises(bellmax.UserError, match=f"malformed observation.*{message}"):
        envs.make(scripted(space, obs=obs))


def test_an_image_of_bytes_may_hold_floats_but_no_fractions():
    assert (first_seen(scripted(BYTES, obs=np.full(BYTES.shape, 200.0)))[0] == 200).all()
    with pytest.raises(bellmax.UserError, match="whole numbers"):
        first_seen(scripted(BYTES, obs=np.full(BYTES.shape, 200.5)))


@pytest.mark.parametrize("reward", [np.array([2.0]), np.array([[2]]), [2], np.float32(2), 2])
def test_a_reward_may_be_the_one_number_of_an_array(reward):
    with envs.make(scripted(reward=reward)) as group:
        assert group.step(ZERO).reward.tolist() == [2]


@pytest.mark.parametrize("reward", [np.ones(2), None, {"a": 1}])
def test_reward_that_is_not_one_number_is_refused(reward):
    with pytest.raises(bellmax.UserError, match="Give one number"):
        envs.make(scripted(reward=reward))


@pytest.mark.parametrize(
    "actions",
    [
        spaces.MultiBinary([2, 2]),
        spaces.MultiDiscrete([2, 3], np.int8, start=[-1, 4]),
        spaces.Discrete(3, dtype=np.uint8),
        spaces.Tuple([TWO, spaces.Tuple([spaces.MultiBinary(2)])]),
    ],
    ids=str,
)
def test_actions_have_their_spaces_type(actions):
    spec = Spec.from_json(spec_of(TWO, actions).to_json())
    batch = spec.action_array(np.arange(spec.num_actions))
    for index in range(spec.num_actions):
        for action in (spec.action(index), batch[index]):
            assert actions.contains(action)
            assert getattr(action, "dtype", None) == actions.dtype or actions.dtype is None


def test_info_none_is_accepted_with_a_warning(caplog):
    with envs.make(scripted(info=None)) as group:
        assert group.step(ZERO).reward == 1
    assert caplog.text.count("info=None") == 1


class FourValues(Scripted):
    def step(self, action):
        return 0, 1.0, True, {}


class NoSeed(Scripted):
    def reset(self):
        return 0


class NoInfo(Scripted):
    def reset(self, *, seed=None, options=None):
        return 0


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    "env", [FourValues, NoSeed, NoInfo, type("Env", (), {"__module__": "gym"})]
)
def test_the_old_gym_api_is_named(env, limit):
    with pytest.raises(bellmax.UserError, match="old Gym API"):
        first_seen(env, max_episode_steps=limit)


def test_a_crash_is_not_taken_for_the_old_api():
    crashing = gymnasium.wrappers.TransformReward
    group = envs.make(lambda: crashing(Scripted(), lambda reward: 1 / 0))
    with group, pytest.raises(bellmax.RunError, match=r"crashed in step \(ZeroDivisionError"):
        group.step(ZERO)


def test_feature_lost_in_float32_is_refused():
    def clock(start):
        env = Scripted()
        space = spaces.Box(0, np.inf, (1,), np.float64)
        return gymnasium.wrappers.TransformObservation(
            env, lambda _: np.array([start + env.time]), space
        )

    envs.Task(lambda: clock(1e5)).refuse_flaws()
    with pytest.raises(UserError, match=r"varies by 2 around 1.7e\+09, which is lost in float32"):
        envs.Task(lambda: clock(1.7e9)).refuse_flaws()


def test_wrapper_that_hides_a_mask_is_refused_unless_masks_are_off():
    space = spaces.Dict(place=TWO, action_mask=spaces.MultiBinary(2))
    env = scripted(space, obs={"place": 0, "action_mask": np.int8([1, 0])})
    wrappers = ["FlattenObservation"]
    with pytest.raises(bellmax.UserError, match="A wrapper hides the action mask"):
        first_seen(env, wrappers=wrappers)
    assert first_seen(env, wrappers=wrappers, masks=False)[1] is None


def test_a_mask_under_another_name_is_refused_until_it_is_named():
    space = spaces.Dict(place=TWO, legal_actions=spaces.MultiBinary(2))
    env = scripted(space, obs={"place": 0, "legal_actions": np.int8([1, 0])})
    with pytest.raises(bellmax.UserError, match="--masks=legal_actions"):
        first_seen(env)
    assert np.ravel(first_seen(env, masks="legal_actions")[1]).tolist() == [True, False]
