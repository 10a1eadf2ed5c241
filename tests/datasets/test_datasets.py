"""The data set format, and every source but tables."""

import gzip
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bellmax
from bellmax import UserError
from bellmax.training import HostLoop
from tests import tasks
from tests.helpers import ROOT, TINY, episodes_of, train

D4RL = {
    "observations": np.arange(6.0)[:, None],
    "actions": np.array([0, 2, 3, 0, 0, 2]),
    "rewards": np.array([1, 2, 4, 8, 16, 32.0]),
    "terminals": np.array([0, 1, 0, 0, 0, 0]),
    "timeouts": np.array([0, 0, 0, 1, 0, 0]),
}


def test_d4rl_arrays_import_with_and_without_next_observations():
    np.savez("logs.npz", **D4RL)
    assert episodes_of(bellmax.import_data("logs.npz", out="a", last_row="state")) == [
        ([((0,), 0, 1), ((1,), 2, 2)], ()),
        ([((2,), 3, 4)], (3,)),
        ([((4,), 0, 16)], (5,)),
    ]
    data = bellmax.import_data(D4RL | {"next_observations": D4RL["observations"] + 1}, out="b")
    assert episodes_of(data)[1:] == [
        ([((2,), 3, 4), ((3,), 0, 8)], (4,)),
        ([((4,), 0, 16), ((5,), 2, 32)], (6,)),
    ]
    batch = data.episodes.windows(np.arange(6), n_step=3, gamma=0.5)
    found = sorted(zip(batch.obs[:, 0], batch.reward, batch.discount, strict=True))
    assert found == [(0, 2, 0), (1, 2, 0), (2, 8, 0.25), (3, 8, 0.5), (4, 32, 0.25), (5, 32, 0.5)]
    assert sorted(batch.next_obs[batch.discount > 0, 0]) == [4, 4, 6, 6]
    assert sorted(data.episodes.returns(0.5)) == [2, 8, 32]
    assert sorted(data.episodes.returns_to_go(0.5)) == [2, 2, 8, 8, 32, 32]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.array([{}] * 6)}, "pickled objects"),
        ({"rewards": np.ones(5)}, "rewards has 5 rows"),
        ({"actions": np.ones((6, 2))}, "one index"),
        ({"observations": np.full(6, np.inf)}, "infinity"),
        ({"action_masks": np.eye(4)[[0] * 6]}, "Row 1, column 'actions': '2' is masked"),
    ],
)
def test_bad_arrays_are_refused(changes, message):
    np.savez("logs.npz", **D4RL | changes)
    with pytest.raises(UserError, match=message):
        bellmax.import_data("logs.npz", out="data")


@pytest.mark.filterwarnings("ignore")
def test_a_minari_data_set_keeps_its_episodes(monkeypatch):
    minari = pytest.importorskip("minari")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    env, expected = minari.DataCollector(gymnasium.make("Blackjack-v1")), []
    for seed in range(5):
        (obs, _), steps, done = env.reset(seed=seed), [], False
        while not done:
            after, reward, done, _, _ = env.step(action := int(obs[0] < 17))
            steps, obs = [*steps, (obs, action, reward)], after
        expected.append((steps, ()))
    env.create_dataset("cards/test-v0")
    assert episodes_of(bellmax.import_data("cards/test-v0", out="data")) == sorted(expected)


def write_shard(values):
    """A frame of 2 ends its episode. Unwritten rows hold rubbish."""
    column = np.array([*values, 99, 99])
    arrays = {
        "$store$_observation": np.uint8(column)[:, None, None] * np.ones((1, 2), np.uint8),
        "$store$_action": np.int32(column),
        "$store$_reward": np.float32(-column),
        "$store$_terminal": np.uint8((column == 2) | (column == 99)),
        "add_count": np.array(len(values)),
    }
    Path("shards").mkdir()
    Path("shards/episode_end_indices_ckpt.0.gz").write_text("never opened")
    for name, array in arrays.items():
        with gzip.open(f"shards/{name}_ckpt.0.gz", "wb") as file:
            np.save(file, array)


def test_shards_too_large_for_the_disk_are_refused_with_a_share_that_fits(monkeypatch):
    write_shard([0, 0, 0, 1, 2] * 200)  # A row takes 10 bytes.
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5_000))
    with pytest.raises(UserError, match=r"1e-05 GB of disk, and 5e-06 GB is free.*--share=0.45"):
        bellmax.import_data("shards", out="data")
    assert [path.name for path in Path().iterdir()] == ["shards"]
    data = bellmax.import_data("shards", out="data", share=0.45)
    assert len(data.episodes) == pytest.approx(90, abs=20)
    assert len(data) == 2 * len(data.episodes) == data.origin["rows_used"]


def test_arrays_too_large_for_the_disk_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50))
    with pytest.raises(UserError, match=r"GB of disk.*--share"):
        bellmax.import_data(D4RL, out="data", last_row="state")


@pytest.mark.parametrize("padding", [3, 0])
def test_dqn_replay_shards_become_episodes_of_frame_stacks(padding):
    """An episode of two steps, and one that the shard cuts."""
    write_shard([0] * padding + [1, 2] + [0] * padding + [3, 4, 5])

    def stack(*frames):
        return tuple(np.repeat(frames, 2))

    first = [([(stack(0, 0, 0, 1), 1, -1), (stack(0, 0, 1, 2), 2, -2)], ())]
    second = ([(stack(0, 0, 0, 3), 3, -3), (stack(0, 0, 3, 4), 4, -4)], stack(0, 3, 4, 5))
    # Without padding, nothing shows that the shard's first rows begin their episode.
    assert episodes_of(bellmax.import_data("shards", out="data")) == [*first[:padding], second]


def transitions(batch):
    after = batch.next_obs.reshape(len(batch.obs), -1) * (batch.discount > 0)[:, None]
    columns = (batch.obs.reshape(len(after), -1), batch.action, batch.reward, batch.discount, after)
    return sorted(np.column_stack(columns).tolist())


@pytest.mark.slow
def test_a_runs_replay_buffer_becomes_a_data_set():
    changes = {
        "num_envs": 3,
        "agent.replay.capacity_steps": 90,
        "agent.n_step": 1,
        "max_episode_steps": 12,
    }
    data = bellmax.import_data(train(changes=changes), out="data")
    with HostLoop(bellmax.configure(settings=TINY | changes)) as loop:
        loop.advance(TINY["steps"])
        expected = loop.replay.get(loop.replay.slots())
    assert transitions(data.episodes.windows(np.arange(90), gamma=0.995)) == transitions(expected)
    assert (len(data), data.episodes.index["opens"].sum()) == (90, len(data.episodes) - 3)


@pytest.mark.slow
def test_a_compiled_runs_replay_buffer_holds_the_environments_transitions():
    run = train(
        changes={"loop": "compiled", "agent.replay.capacity_steps": 90, "checkpoint_steps": 70}
    )
    data, env = bellmax.import_data(run, out="data"), gymnasium.make("CartPole-v1").unwrapped
    batch = data.episodes.windows(np.arange(90))
    assert len(data) == len(np.unique(batch.obs, axis=0)) == 90
    for obs, action, _, discount, after in zip(*batch[:5], strict=True):
        env.reset()
        env.state = obs
        expected, _, terminated, _, _ = env.step(action)
        assert terminated == (discount == 0)
        assert terminated or np.allclose(after, expected, atol=1e-5)


@pytest.mark.slow
def test_collected_propensities_are_the_probabilities_of_the_actions():
    run = train()
    policy, data = (
        bellmax.load(run),
        bellmax.collect(run, steps=1000, epsilon=0.4, out="data", progress=False),
    )
    episodes = data.episodes
    rows = episodes.locate(np.arange(len(data))).row
    greedy = [policy.act(obs) for obs in episodes.obs(rows)] == episodes.arrays["action"][rows]
    assert_allclose(episodes.arrays["propensity"][rows], np.where(greedy, 0.8, 0.2))
    assert (len(data), greedy.mean()) == (1000, pytest.approx(0.8, abs=0.04))


def test_random_play_keeps_to_the_masks():
    data = bellmax.collect(env=tasks.masked, episodes=50, out="data", progress=False)
    batch = data.episodes.windows(ranks := np.arange(len(data)))
    probabilities = data.episodes.arrays["propensity"][data.episodes.locate(ranks).row]
    assert batch.mask[ranks, batch.action].all()
    assert_allclose(probabilities, 1 / batch.mask.sum(axis=1))
    assert_array_equal(batch.next_mask[batch.discount > 0], [[1, 0, 1]] * 50)


def test_collected_atari_stacks_slide_and_each_frame_is_stored_once():
    settings = {"protocol": "sticky", "protocol.episode_frames": 160}
    data = bellmax.collect(
        env="ALE/Pong-v5", steps=60, settings=settings, out="data", progress=False
    )
    batch = data.episodes.windows(np.arange(60))
    assert_array_equal(batch.obs[:, 1:], batch.next_obs[:, :-1])
    assert (batch.obs[:, -1].any(axis=(1, 2)).all(), (~batch.obs[:, 2].any(axis=(1, 2))).sum()) == (
        True,
        2,
    )
    assert data.episodes.arrays["obs"].shape == (60 + 2 * 4, 84, 84)


def test_the_split_is_by_whole_episodes():
    data = bellmax.collect(env="CartPole-v1", episodes=20, out="data", progress=False)
    training, held_out = data.split(0.25)
    starts = [set(part.index["start"]) for part in (training, held_out)]
    assert (len(starts[0]), len(starts[1]), starts[0] & starts[1]) == (15, 5, set())
    assert training.steps + held_out.steps == len(data)


def test_inspect_reports_counts_warnings_and_a_plot(cli):
    bellmax.import_data(D4RL, out="data", last_row="state")
    found = json.loads(cli("data", "inspect", "data", "--json")[1])
    assert (found["transitions"], found["episodes"], found["mean_return"]) == (4, 3, 23 / 3)
    assert (found["actions"], found["action_counts"]) == ([0, 2, 3], [2, 1, 1])
    assert Path(found["plot"]).read_bytes().startswith(b"\x89PNG")
    assert "Warning: 2 of 3 episodes are cut off" in cli("data", "inspect", "data")[1]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("obs.npy", lambda data: data[:-2], "is damaged"),
        ("reward.npy", lambda data: data[:-1] + b"\x01", "fails its checksum"),
        ("dataset.json", lambda data: data[:50], "is damaged"),
        ("dataset.json", lambda data: data.replace(b'version": 1', b'version": 9'), "Upgrade"),
    ],
)
def test_damage_is_noticed(name, change, message):
    path = bellmax.import_data(D4RL, out="data", last_row="state").path / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=message):
        bellmax.inspect_data("data")


def test_the_first_formats_open_and_keep_their_fingerprint():
    for name in ("dataset", "policy"):
        shutil.copytree(ROOT / f"tests/data/{name}-format-1", name)
    table = {
        "x": [0.5, None, 2],
        "city": ["NA", "b", "b"],
        "a": ["up", "down", "up"],
        "r": [1, 0, 2],
    }
    fresh = bellmax.import_data(table, obs="x,city", action="a", reward="r", out="fresh")
    assert bellmax.inspect_data("dataset")["fingerprint"] == fresh.fingerprint
    assert [bellmax.load("policy").act({"x": x, "city": "b"}) for x in (None, 2)] == ["down", "up"]
