import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bellmax.replay import PrioritizedReplay, Replay, Transition
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.storage.checkpoints import Checkpoints
from tests.helpers import assert_identical, vector_spec

RNG = np.random.default_rng


def stack_spec(stack):
    field = Field(kind="image", shape=(stack, 2, 2), dtype="uint8", channels_first=True)
    return Spec(fields=(field,), action_sizes=(3,), frame_stack=stack, masked=True)


def play(seed, num_envs, stack, ends=None):
    """Yields random transitions without end, and stacks their frames as an actor does."""
    rng = RNG(seed)

    def push(frames):
        frame = rng.integers(1, 256, (num_envs, 1, 2, 2), np.uint8)
        return np.concatenate([frames[:, 1:], frame], axis=1), rng.random((num_envs, 3)) < 0.5

    blank = np.zeros((num_envs, stack, 2, 2), np.uint8)
    obs, mask = push(blank)
    while True:
        next_obs, next_mask = push(obs)
        # 1 terminates, 2 truncates, 3 does both, and 4 loses a life while the game goes on.
        end = next(ends) if ends else rng.choice(5, num_envs, p=[0.6, 0.1, 0.15, 0.05, 0.1])
        terminated, truncated, done = np.isin(end, (1, 3, 4)), np.isin(end, (2, 3)), end % 4 > 0
        action, reward = rng.integers(3, size=num_envs), rng.integers(-9, 9, num_envs)
        yield Transition(
            obs, action, reward, next_obs, terminated, truncated, done, mask, next_mask
        )
        first_obs, first_mask = push(blank)
        obs = np.where(done[:, None, None, None], first_obs, next_obs)
        mask = np.where(done[:, None], first_mask, next_mask)


def assert_equals_list_model(replay, steps, kept_rows, n):
    batch, index = replay.get(replay.slots()), 0
    for time in range(max(0, len(steps) - kept_rows), len(steps)):
        for env in range(replay.num_envs):
            reward, discount = 0, 1
            for last in steps[time : time + n]:
                reward += discount * last.reward[env]
                discount *= 0 if last.terminated[env] else 0.5
                if last.terminated[env] or last.truncated[env]:
                    break
            first = steps[time]
            assert batch.obs[index].tobytes() == first.obs[env].tobytes()
            assert batch.mask[index].tolist() == first.mask[env].tolist()
            assert batch.action[index] == first.action[env]
            assert (batch.reward[index], batch.discount[index]) == (reward, discount)
            if discount:
                assert batch.next_obs[index].tobytes() == last.next_obs[env].tobytes()
                assert batch.next_mask[index].tolist() == last.next_mask[env].tolist()
            index += 1
    assert index == len(replay)


@pytest.mark.slow
@given(
    st.integers(0, 999), st.integers(1, 3), st.integers(1, 4), st.integers(1, 5), st.integers(1, 12)
)
@example(0, 1, 4, 3, 10)
@example(0, 3, 4, 3, 10)
def test_every_transition_equals_that_of_a_list_model(seed, num_envs, stack, n, capacity):
    replay = PrioritizedReplay(stack_spec(stack), capacity, num_envs=num_envs, n_step=n, gamma=0.5)
    source, steps = play(seed, num_envs, stack), []
    for time in range(37):
        steps.append(next(source))
        replay.add(steps[-1])
        assert_equals_list_model(replay, steps, -(-capacity // num_envs), n)
        if time % (seed % 17 + 1) == 0:
            for sample in (Replay.sample, PrioritizedReplay.sample):
                slots, batch = sample(replay, 150, RNG(seed), batches=2)
                assert set(slots.ravel()) == set(replay.slots())
                assert batch.next_obs[1].tobytes() == replay.get(slots[1]).next_obs.tobytes()


def test_stacks_of_short_episodes():
    ends = iter(np.array([1, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1])[:, None])
    source, replay = play(0, 1, 4, ends), Replay(stack_spec(4), 100, gamma=0.5)
    steps = [next(source) for _ in range(11)]
    for step in steps:
        replay.add(step)
    assert (len(replay), (replay.get(replay.slots()).discount == 0).sum()) == (11, 3)
    assert_equals_list_model(replay, steps, 100, 1)


def step(obs=0, reward=0, next_obs=0, terminated=False, truncated=False):
    return Transition([[obs]], [0], [reward], [[next_obs]], [terminated], [truncated])


@pytest.mark.parametrize(("end", "target"), [("truncated", 4), ("terminated", 2)])
def test_an_n_step_return_stops_at_the_end_of_its_episode(end, target):
    replay = Replay(vector_spec(1), 10, n_step=3, gamma=0.5)
    for item in (step(reward=1), step(reward=2, next_obs=8, **{end: True}), step(50, 100, 50)):
        replay.add(item)
    batch = replay.get(replay.slots())
    assert batch.reward[0] + batch.discount[0] * batch.next_obs[0, 0] == target


def test_rewards_are_shaped_before_they_are_summed():
    replay = Replay(vector_spec(1), 10, n_step=2, gamma=1, shape_reward=np.sign)
    replay.add(step(reward=5))
    replay.add(step(reward=7))
    assert replay.get(replay.slots()).reward.tolist() == [2, 1]


def test_priorities_and_importance_weights():
    replay = PrioritizedReplay(vector_spec(1), 10, alpha=1)
    replay.add(step(reward=3), priority=1)
    replay.add(step(reward=6), priority=3)
    slots, batch = replay.sample(4, RNG(0), beta=1)
    assert slots.tolist() == [0, 1, 1, 1]
    assert (batch.weight * batch.reward)[:2].mean() == pytest.approx(2.5)
    assert replay.sample(4, RNG(0), beta=0.5)[1].weight[1] == pytest.approx(3**-0.5)


def test_new_steps_enter_at_the_largest_priority_so_far():
    replay = PrioritizedReplay(vector_spec(1), 10)
    replay.add(step())
    replay.update_priorities([0], [-5])
    replay.update_priorities([0], [0])
    replay.add(step())
    np.testing.assert_allclose(replay.priorities([0, 1]), [0.001**0.6, 5.001**0.6])


def test_a_late_priority_update_does_not_bring_back_an_evicted_step():
    replay = PrioritizedReplay(vector_spec(1), 2)
    for _ in range(3):
        replay.add(step())
    replay.update_priorities([0], [100])
    assert set(replay.sample(50, RNG(0))[0]) == {1, 2}


def test_a_bad_priority_stores_nothing():
    replay = PrioritizedReplay(vector_spec(1), 2)
    with pytest.raises(ValueError, match="finite"):
        replay.add(step(), priority=np.nan)
    assert len(replay) == 0


@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
def test_a_cleared_buffer_is_like_a_new_one(kind):
    replay, source = kind(stack_spec(4), 10, n_step=3, gamma=0.5), play(1, 1, 4)
    for _ in range(30):
        replay.add(next(source))
    replay.clear()
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1, RNG(0))
    source = play(2, 1, 4)
    steps = [next(source) for _ in range(6)]
    for item in steps:
        replay.add(item)
    assert_equals_list_model(replay, steps, 10, 3)
    assert set(replay.sample(99, RNG(0))[0]) == set(range(6))


@pytest.mark.slow
@given(st.integers(0, 999), st.lists(st.integers(0, 25), min_size=1, max_size=6), st.booleans())
def test_a_buffer_saved_in_pieces_is_restored_exactly(tmp_path_factory, seed, gaps, merge):
    def new():
        return PrioritizedReplay(stack_spec(3), 30, num_envs=2, n_step=3, gamma=0.5)

    folder, replay, source = tmp_path_factory.mktemp("saves"), new(), play(seed, 2, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bellmax.storage.checkpoints._PIECE_BYTES", 7 * replay.row_bytes)
        patch.setattr("bellmax.storage.checkpoints._SMALL_PIECE_BYTES", 10**6 * merge)
        patch.setattr("os.fsync", lambda _: None)
        for gap in gaps:
            for _ in range(gap):
                replay.add(next(source))
                replay.update_priorities(replay.slots()[-1:], [gap])
            replay.truncate(np.array([gap % 2, 0]))
            store = Checkpoints(folder)
            store.scan(required=False)
            header = {"steps": 0, "config": {"settings": {}}}
            store.save(header, {"rest": replay.snapshot()}, {"replay": replay})
            saved, copy = Checkpoints(folder).scan(required=True), new()
            copy.restore(saved.load("rest"))
            saved.load_table("replay", copy)
            assert_identical(copy.get(copy.slots()), replay.get(replay.slots()))
            assert_identical(copy.snapshot(), replay.snapshot())
            replay = copy
