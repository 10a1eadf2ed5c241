"""Wrappers, stacks of frames, and the arguments that an environment is given."""

import dataclasses
import functools
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import envs
from bellmax.config import Config
from bellmax.envs.seeds import derive_seed
from bellmax.replay import Replay
from bellmax.settings import flatten
from tests import tasks
from tests.envs.scripted import TWO, Scripted, first_seen, scripted
from tests.helpers import TINY, flags

ZERO = np.zeros(1, int)
COLOUR = spaces.Box(0, 255, (16, 20, 3), np.uint8)


def pay(env, times=1, plus=0):
    return gymnasium.wrappers.TransformReward(env, lambda reward: times * reward + plus)


def as_recorded(config):
    return Config.from_flat(json.loads(json.dumps(flatten(config))))


@pytest.mark.parametrize(
    "wrappers",
    [
        f"{__name__}:pay(10, plus=1),ClipReward(min_reward=0, max_reward=7)",
        [functools.partial(pay, times=3, plus=4)],
        [pay, f"{__name__}:pay(plus=6)"],
    ],
)
def test_wrappers_apply_innermost_first_and_are_recorded(wrappers):
    config = bellmax.configure(agent="dqn", env="CartPole-v1", wrappers=wrappers)
    for task in (config.task(), as_recorded(config).task()):
        with task.open() as group:
            assert group.step(ZERO).reward == 7


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--wrappers=ClipRewrd", "ClipRewrd"),
        ("--wrappers=ClipReward(low=1)", "Check --wrappers"),
        ("--wrappers=ClipReward(min_reward=x)", "must be plain values"),
        ("--wrappers=builtins:id", "must return a gymnasium.Env"),
        ("--frame_stack=0", "at least 1"),
    ],
)
def test_wrong_wrapper_gives_a_one_line_error(cli, flag, message):
    status, _, err = cli("train", *flags(TINY), flag)
    assert (status, err.count("\n")) == (2, 1) and message in err


@pytest.mark.parametrize("name", ["wrappers", "frame_stack"])
def test_the_compiled_loop_refuses_what_it_would_ignore(name):
    given = {"wrappers": "FlattenObservation", "frame_stack": 2}
    with pytest.raises(bellmax.UserError, match="--loop=host"):
        bellmax.configure(agent="pqn", env="CartPole-v1", loop="compiled", **{name: given[name]})


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (3,)),
        spaces.Discrete(5),
        COLOUR,
        spaces.Box(0, 255, (16, 20), np.uint8),
        spaces.Dict(view=COLOUR, speed=spaces.Box(-1, 1, (2,))),
    ],
    ids=str,
)
def test_frame_stacks_match_gymnasium_and_the_replay_buffer(space):
    theirs = gymnasium.wrappers.FrameStackObservation(tasks.Spaces(space), 3, padding_type="zero")
    expected = []
    for episode in range(2):
        expected.append(theirs.reset(seed=derive_seed(0, 0, episode))[0])
        expected += [theirs.step(0)[0] for _ in range(6)]
    with envs.Task(lambda: tasks.Spaces(space), frame_stack=3).open() as ours:
        replay, steps = Replay(ours.spec, 20), [ours.step(ZERO) for _ in expected]
    for step, obs in zip(steps, expected, strict=True):
        replay.add(step)
        assert (step.obs[0] == ours.spec.pack(obs)).all()
    batch = replay.get(replay.slots())
    assert (batch.obs == np.concatenate([step.obs for step in steps])).all()
    assert (batch.next_obs == np.concatenate([step.next_obs for step in steps])).all()


def test_a_mask_in_the_observation_is_not_stacked():
    space = spaces.Dict(action_mask=spaces.MultiBinary(2), place=TWO)
    factory = scripted(space, obs={"action_mask": [0, 1], "place": 1})
    obs, mask = first_seen(factory, frame_stack=3)
    assert (obs.tolist(), mask) == ([0, 1, 0, 0, 1], [False, True])


@pytest.mark.slow
def test_a_wrapped_run_repeats_from_its_flagfile_and_is_evaluated_wrapped(cli):
    wrappers = f"--wrappers={__name__}:pay(times=2, plus=1),FlattenObservation"
    assert cli("train", *flags(TINY), wrappers, "--frame_stack=2", "--out=run")[0] == 0
    status, _, err = cli("train", "--flagfile=run/flags.txt", "--out=run")
    assert status == 0 and "is finished" in err
    result = bellmax.evaluate("run", episodes=2)
    assert result["mean_return"] == 3 * result["mean_length"]


@dataclasses.dataclass
class Rules:
    size: int


def configured(**args):
    return bellmax.configure(agent="dqn", env=Scripted, env_args=args)


def test_python_arguments_arrive_unchanged():
    args = {"goal": (1, 2), "prices": np.ones(3), "rules": Rules(3), "log": [], "rate": len}
    received = []
    config = bellmax.configure(
        agent="dqn", env=lambda **given: received.append(given) or Scripted(), env_args=args
    )
    config.task().open().close()
    assert all(given[name] is args[name] for given in received for name in args)


@pytest.mark.parametrize(
    "value",
    [(1, (2, [3])), {1: "a", (0, 1): None}, {2, 3}, Path("maps/a"), np.eye(2, dtype=np.int8)],
    ids=repr,
)
def test_a_record_gives_arguments_back_in_their_own_types(value):
    assert repr(as_recorded(configured(value=value)).env_args["value"]) == repr(value)


def test_an_object_is_recorded_as_text_and_asked_for_again():
    assert flatten(configured(rules=Rules(3))) != flatten(configured(rules=Rules(4)))
    with pytest.raises(bellmax.UserError, match=r"Rules\(size=3\).*Give env_args again"):
        as_recorded(configured(rules=Rules(3))).task()
