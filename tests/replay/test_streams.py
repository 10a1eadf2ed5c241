"""Steps of several episodes that take turns, and steps with discounts of their own."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bellmax import losses
from bellmax.replay import PrioritizedReplay, Replay, Transition
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.helpers import ROOT, vector_spec


def step(obs, next_obs, reward=1.0, terminated=False, shape=(1, 1), **fields):
    obs, next_obs = np.full(shape, obs, np.float32), np.full(shape, next_obs, np.float32)
    fields = {name: np.array([value]) for name, value in fields.items()}
    ends = np.array([terminated]), np.zeros(1, bool)
    return Transition(obs, np.zeros(1, int), np.array([reward]), next_obs, *ends, **fields)


@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
def test_episodes_that_take_turns_keep_their_own_successors(kind):
    replay = kind(vector_spec(1), 10, n_step=2, gamma=0.5)
    for obs in (0, 100, 1, 101, 102):
        replay.add(step(obs, obs + 1))
    batch = replay.get(replay.slots())
    assert_array_equal(batch.next_obs[:, 0], [1, 101, 2, 103, 103])
    assert_array_equal(batch.reward, [1, 1, 1, 1.5, 1])


def test_a_stream_id_separates_episodes_whose_observations_are_equal():
    replay = Replay(vector_spec(1), 10, n_step=3, gamma=1)
    for stream, reward in ((7, 1), (7, 2), (8, 10), (8, 20)):
        replay.add(step(0, 0, reward, stream=stream))
    assert_array_equal(replay.get(replay.slots()).reward, [3, 2, 30, 20])


def test_a_missing_value_does_not_interrupt_an_episode():
    replay = Replay(vector_spec(1), 10, n_step=2, gamma=1)
    for _ in range(2):
        replay.add(step(np.nan, np.nan))
    assert_array_equal(replay.get(replay.slots()).reward, [2, 1])


@pytest.mark.parametrize(("obs", "stream"), [(100, 7), (1, 8)])
def test_stacked_frames_of_episodes_that_take_turns_are_refused(obs, stream):
    spec = Spec(fields=(Field(kind="image", shape=(2, 3, 3)),), action_sizes=(2,), frame_stack=2)
    replay, shape = Replay(spec, 10, n_step=2, gamma=1), (1, 2, 3, 3)
    replay.add(step(0, 1, shape=shape, stream=7))
    for _ in range(2):
        with pytest.raises(ValueError, match="does not continue"):
            replay.add(step(obs, 101, shape=shape, stream=stream))
    replay.add(step(1, 2, shape=shape, stream=7))
    assert_array_equal(replay.get(replay.slots()).reward, [2, 1])


def test_a_refused_step_does_not_truncate_the_episode():
    extras = {"tag": np.zeros(1)}
    replay = Replay(vector_spec(1), 10, n_step=2, gamma=1, extras=extras)
    replay.add(step(0, 1), extras=extras)
    with pytest.raises(ValueError, match="tag"):
        replay.add(step(100, 101))
    replay.add(step(1, 2), extras=extras)
    assert_array_equal(replay.get(replay.slots()).reward, [2, 1])


def test_the_examples_in_the_manual_print_what_they_say(capsys):
    page = (ROOT / "docs/reference/replay.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.S))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*# (.*)", code) != []


@pytest.mark.parametrize("n_step", [1, 3])
def test_returns_multiply_the_discounts_of_their_steps(n_step):
    rewards, discounts = [1.0, 2.0, 4.0, 8.0], [0.5, -1.0, 0.25, 0.9]
    replay = Replay(vector_spec(1), 10, n_step=n_step, sequence_steps=2, step_discounts=True)
    for t in range(4):
        replay.add(step(t, t + 1, rewards[t], terminated=t == 3, discount=discounts[t]))
    batch = replay.get(replay.slots())
    for t in range(4):
        total, factor = 0.0, 1.0
        for later in range(t, min(t + n_step, 4)):
            total, factor = total + factor * rewards[later], factor * discounts[later] * (later < 3)
        assert_allclose([batch.reward[t], batch.discount[t]], [total, factor])
    assert_allclose(batch.sequence.discount[0], discounts[:2])


def test_a_discount_that_the_buffer_would_not_store_is_refused():
    with pytest.raises(ValueError, match="step_discounts"):
        Replay(vector_spec(1), 10).add(step(0, 1, discount=0.5))


def test_lambda_returns_take_a_discount_for_each_step():
    never = np.zeros(3, bool)
    returns = losses.lambda_returns(
        [1.0, 2, 4], [0.0, 0, 8], never, never, gamma=np.array([0.5, -1, 0.25]), trace_lambda=1
    )
    assert_allclose(returns, [1 + 0.5 * (2 - 6), 2 - 6, 6])
