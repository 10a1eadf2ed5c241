import json

import ale_py
import gymnasium
import numpy as np
import pytest

import bellmax
from bellmax import envs
from bellmax.envs import atari
from bellmax.envs.atari_scores import GAMES
from bellmax.envs.groups import join_steps
from bellmax.envs.statistics import EpisodeStatistics
from bellmax.replay import PrioritizedReplay, Replay
from tests.envs.cases import with_exhaustive
from tests.helpers import assert_identical

gymnasium.register_envs(ale_py)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    with_exhaustive(
        ["dqn/atari-paper"],
        [
            "qrdqn/atari",
            "mellowmax/atari",
            "cql/atari",
            "miqn/atari",
            "dqn/atari-100k",
            "rainbow/atari-100k",
        ],
    ),
)
def test_agents_learn_from_pongs_pixels(preset):
    small = {"steps": 48, "warmup_steps": 40, "batch_size": 2, "log_steps": 48}
    config = bellmax.configure(preset=preset, env="ALE/Pong-v5", steps_per_update=4, **small)
    assert config.protocol == (envs.NoopStarts() if "-" in preset else envs.Sticky())
    with bellmax.training.HostLoop(config) as loop:
        before = np.array(loop.state.weights.params["Conv_0"]["kernel"])
        ((state, metrics),) = loop
    assert metrics["updates"] == 2 and metrics["loss"] > 0
    assert (state.weights.params["Conv_0"]["kernel"] != before).any()


def test_the_57_games_have_ids_and_reference_scores():
    assert len(GAMES) == 57
    assert all(gymnasium.spec(name).kwargs["game"] == game for name, game in GAMES.items())
    normalized = [envs.human_normalized("ALE/Pong-v5", score) for score in (-20.7, 14.6)]
    assert normalized == pytest.approx([0, 1])
    assert envs.human_normalized("ALE/Adventure-v5", 1) is None


@pytest.mark.slow
def test_render_shows_the_game_that_the_agent_plays():
    def paddle(row):
        return np.flatnonzero(row[10:-10]).tolist()

    rng, wide = np.random.default_rng(0), envs.Sticky(frame_size=160)
    with envs.Task("ALE/Breakout-v5", protocol=wide).open(num_envs=2, render=True) as games:
        for _ in range(300):
            games.step(rng.integers(4, size=2))
        own, other = (paddle(obs[-1, 145]) for obs in games.obs)
        assert paddle(games.render()[191, :, 0]) == own != other
        assert [games.action_name(i) for i in range(4)] == ["NOOP", "FIRE", "RIGHT", "LEFT"]


@pytest.mark.slow
def test_data_keeps_its_protocol_and_its_game(caplog):
    rules = {"protocol": "noop", "protocol.frame_size": 24}
    data = bellmax.collect(env="ALE/Breakout-v5", steps=500, settings=rules, out="data")
    settings = {"updates": 1, "batch_size": 2, "data_share": 0.3, "agent.torso.sizes": 4}
    run = bellmax.train("bc", data=data, holdout=0, settings=settings)
    assert 0 < json.loads((run.path / "config.json").read_text())["data_steps"]["training"] < 300
    other = {"env": "ALE/Pong-v5", "eval_episode_steps": 5}
    result = bellmax.evaluate(run, episodes=1, settings=other)
    assert (result["protocol"], result["cut_episodes"]) == ("noop", 1)
    assert "human_normalized" not in result and "came from ALE/Breakout-v5" in caplog.text
    online = bellmax.configure(preset="cql/atari-1pct", data=data, env="ALE/Breakout-v5")
    assert online.protocol == envs.NoopStarts(frame_size=24)


def test_replay_buffer_stores_about_one_frame_per_step():
    spec = envs.Task("ALE/Pong-v5").spec
    assert 84 * 84 < Replay.step_bytes(spec) < PrioritizedReplay.step_bytes(spec) < 7100
    assert Replay(spec, 100).row_bytes == Replay.step_bytes(spec)


@pytest.mark.slow
def test_replay_buffer_rebuilds_the_stacks_that_the_actor_saw():
    task = envs.Task("ALE/Breakout-v5", protocol=envs.NoopStarts(episode_frames=560))
    with task.open(num_envs=2) as games:
        replay, rng = Replay(games.spec, 1000, num_envs=2), np.random.default_rng(0)
        steps = [games.step(rng.integers(4, size=2)) for _ in range(300)]
    for step in steps:
        replay.add(step)
    seen = join_steps(steps, np.concatenate([step.obs for step in steps]))
    batch = replay.get(replay.slots())
    assert seen.truncated.any() and (seen.terminated & ~seen.done).any()
    assert (batch.obs == seen.obs).all()
    assert (batch.next_obs == seen.next_obs)[~seen.terminated].all()


def test_scores_are_raw_and_cover_every_life():
    """Ms Pac-Man has three lives, and a pellet is worth ten points."""
    protocol = envs.NoopStarts(noop_max=0)
    with envs.Task("ALE/MsPacman-v5", protocol=protocol).open() as game:
        statistics, lives, ended = EpisodeStatistics(1), 0, []
        while not ended:
            step = game.step(np.array([3]))
            lives += step.terminated[0]
            ended = statistics.add(step)
    reference = gymnasium.make("ALE/MsPacman-v5", repeat_action_probability=0, obs_type="ram")
    reference.reset(seed=0)
    score, over = 0, False
    while not over:
        _, reward, over, *_ = reference.step(3)
        score += reward
    assert (lives, ended[0][1]) == (3, score)
    assert score >= 30


@pytest.mark.slow
def test_a_sticky_game_continues_exactly_across_reseeding(monkeypatch):
    monkeypatch.setattr(atari, "RESEED_STEPS", 200)
    actions = np.random.default_rng(0).integers(4, size=(800, 2))
    task = envs.Task("ALE/Breakout-v5")
    with task.open(num_envs=2) as first, task.open(num_envs=2) as second:
        for action in actions[:500]:
            first.step(action)
        saved = first.snapshot()
        assert all(game["seeding"] for game in saved)
        assert len(saved[0]["actions"]) != len(saved[1]["actions"])
        assert not second.restore(saved).any()
        for action in actions[500:]:
            assert_identical(first.step(action), second.step(action))


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("PongNoFrameskip-v4", envs.NoopStarts()),
        ("ale_py:Pong-v4", envs.NoopStarts()),
        ("Pong-v0", envs.Sticky()),
    ],
)
def test_older_ids_get_a_protocol_and_the_atari_preset(name, protocol):
    config = bellmax.configure(agent="dqn", env=name)
    assert config.protocol == protocol and config.task().has_protocol
    assert config.agent == bellmax.configure(agent="dqn", env="ALE/Pong-v5").agent
    assert envs.human_normalized(name, 14.6) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"env": lambda: gymnasium.wrappers.TimeLimit(gymnasium.make("ALE/Pong-v5"), 9)},
        {"env": "Pong-v4", "env.frameskip": 2},
        {"env": "Pong-v4", "wrappers": "ClipReward(-1, 1)"},
        {"env": "Pong-v4", "protocol": None},
    ],
)
def test_game_without_a_protocol_warns(settings, caplog):
    config = bellmax.configure(agent="dqn", settings=settings)
    with config.task().open() as game:
        assert config.protocol is None and game.spec.obs_shape == (210, 160, 3)
    assert "without Bellmax's protocol" in caplog.text


@pytest.mark.slow
def test_data_from_an_older_id_is_evaluated_as_it_was_collected():
    for out, settings in (("stacks", {}), ("screens", {"protocol": None})):
        data = bellmax.collect(env="Pong-v4", steps=3, settings=settings, out=out, progress=False)
        assert data.spec.obs_shape == ((210, 160, 3) if settings else (4, 84, 84))
        assert bellmax.configure(agent="bc", data=data, env="Pong-v4").task().spec == data.spec


@pytest.mark.slow
def test_mode_difficulty_and_ram_equal_gymnasiums():
    args = {"mode": 4, "difficulty": 1, "obs_type": "ram"}
    theirs = gymnasium.make("ALE/Breakout-v5", repeat_action_probability=0, **args)
    task = envs.Task("ALE/Breakout-v5", args=args, protocol=envs.Sticky(sticky_chance=0))
    with task.open() as ours:
        assert (ours.obs[0] == theirs.reset(seed=0)[0]).all()
        for action in np.random.default_rng(0).integers(4, size=100):
            step, (obs, reward, *_) = ours.step(action[None]), theirs.step(action)
            assert (step.next_obs[0] == obs).all() and step.reward == reward
    with pytest.raises(bellmax.UserError, match=r"--env\.mode must be one of 0, 4, 8"):
        envs.Task("ALE/Breakout-v5", args={"mode": 1}).open()


@pytest.mark.slow
def test_game_mode_is_preprocessed_like_the_default_game():
    protocol = envs.NoopStarts(noop_max=0, episode_frames=600)
    usual, explicit = (
        envs.Task("ALE/Breakout-v5", args=args, protocol=protocol) for args in ({}, {"mode": 0})
    )
    with usual.open() as theirs, explicit.open() as ours:
        for action in np.random.default_rng(0).integers(4, size=(320, 1)):
            step, expected = ours.step(action), theirs.step(action)
            np.testing.assert_allclose(ours.obs.astype(int), theirs.obs, atol=1)
            for name in ("reward", "terminated", "truncated", "done"):
                assert getattr(step, name) == getattr(expected, name)
        with explicit.open() as restored:
            assert not restored.restore(ours.snapshot()).any()
            assert_identical(restored.step(action), ours.step(action))
