import functools
import itertools
import multiprocessing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import bellmax
from bellmax import envs
from bellmax.envs.seeds import derive_seed
from bellmax.envs.spaces import spec_of
from bellmax.networks import Scaler, unpack
from bellmax.replay import Replay
from tests import tasks
from tests.helpers import assert_identical, train, vector_spec

TWO = spaces.Discrete(2)
IMAGE = spaces.Box(0, 255, (24, 28, 3), np.uint8)


def features(space, obs):
    spec = spec_of(space, TWO)
    return unpack(spec, spec.pack(obs)[None])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-5, 5, (2, 3)),
        spaces.Box(-5, 5, (), np.float64),
        spaces.Box(0, 255, (7, 7, 3), np.uint8),
        spaces.Discrete(19, start=2),
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [7, 0]]),
        spaces.MultiBinary([2, 2]),
        spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Dict(a=TWO, b=spaces.MultiBinary(3))]),
        gymnasium.make("Blackjack-v1").observation_space,
    ],
    ids=str,
)
def test_features_equal_gymnasiums_flattening(space):
    space.seed(0)
    for _ in range(5):
        obs = space.sample()
        np.testing.assert_allclose(features(space, obs)[1][0], spaces.flatten(space, obs), 1e-6)


def test_one_hot_features_respect_start_and_size():
    assert features(spaces.Discrete(19, start=2), 20)[1].argmax() == 18
    blackjack = gymnasium.make("Blackjack-v1").observation_space
    assert features(blackjack, (20, 3, 0))[1].shape == (1, 45)


def test_the_order_of_dict_keys_does_not_matter():
    box = spaces.Box(0, 1, (1,))
    assert spec_of(spaces.Dict(b=TWO, a=box), TWO) == spec_of(spaces.Dict(a=box, b=TWO), TWO)


def test_image_beside_other_fields_stays_bytes():
    space = spaces.Dict(view=IMAGE, speed=spaces.Box(-9, 9, (2,)), gear=spaces.Discrete(3))
    obs = {"view": IMAGE.sample(), "speed": np.float32([-1.5, 7]), "gear": 2}
    (image,), vector = features(space, obs)
    assert spec_of(space, TWO).pack(obs).nbytes == 24 * 28 * 3 + 12
    np.testing.assert_allclose(image[0], obs["view"] / 255, 1e-6)
    assert vector.tolist() == [[-1.5, 7, 0, 0, 1]]


@pytest.mark.parametrize("shape", [(3, 24, 28), (24, 28, 3), (24, 28)])
def test_images_arrive_channels_last(shape):
    space = spaces.Box(0, 255, shape, np.uint8)
    assert features(space, space.sample())[0][0].shape[1:3] == (24, 28)


def test_scaler_standardises_features_and_zeroes_constant_ones():
    obs = np.random.default_rng(0).uniform(-1, 1, (500, 3)) * [1000, 1e-3, 0] + [5, 0, 7]
    spec, obs = vector_spec(), obs.astype(np.float32)
    scaled = unpack(spec, obs, Scaler.fit(spec, obs))[1]
    np.testing.assert_allclose(scaled.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(scaled.std(axis=0), [1, 1, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("actions", "expected"),
    [
        (spaces.Discrete(3, start=-1), {(-1,), (0,), (1,)}),
        (spaces.MultiDiscrete([2, 2], start=[5, 0]), {(5, 0), (5, 1), (6, 0), (6, 1)}),
        (spaces.MultiBinary(2), {(0, 0), (0, 1), (1, 0), (1, 1)}),
    ],
)
def test_action_indices_cover_the_space(actions, expected):
    spec = spec_of(TWO, actions)
    assert {tuple(np.ravel(spec.action(i))) for i in range(spec.num_actions)} == expected


@pytest.mark.slow
def test_a_structured_task_trains_and_acts_on_raw_observations():
    space = spaces.Dict(view=IMAGE, mission=spaces.Text(9), gear=spaces.Discrete(3, start=4))
    changes = {"agent.gamma": 0, "agent.n_step": 1, "agent.optimizer.learning_rate": 0.01}
    changes["env"] = lambda: tasks.Spaces(space, spaces.Discrete(3, start=-1))
    with pytest.raises(bellmax.UserError, match="'mission' is not a Box") as refusal:
        train(changes=changes)
    run = train(changes=changes, wrappers=str(refusal.value).split('"')[1])  # Its own advice.
    assert bellmax.load(run).act(space.sample()) == 1


def test_steps_equal_gymnasiums():
    with envs.make("CartPole-v1", seed=3) as ours:
        theirs, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
        for episode in range(3):
            obs, terminated = theirs.reset(seed=derive_seed(3, 0, episode))[0], False
            while not terminated:
                step = ours.step(rng.integers(2, size=1))
                assert step.obs[0].tolist() == obs.tolist()
                obs, reward, terminated, *_ = theirs.step(step.action[0])
                assert step.next_obs[0].tolist() == obs.tolist()
                assert (step.reward[0], step.terminated[0]) == (reward, terminated)


@pytest.mark.parametrize("truncates", [False, True])
def test_no_transition_spans_episodes(truncates):
    make = functools.partial(tasks.Counter, itertools.cycle([2, 3, 5]), truncates=truncates)
    with envs.make(make, num_envs=3) as group:
        replay = Replay(group.spec, 1000, num_envs=3, n_step=2, gamma=0.5)
        for _ in range(30):
            replay.add(group.step(np.zeros(3, int)))
    batch = replay.get(replay.slots())
    (length, time), taken = batch.obs.T, np.minimum(2, batch.obs[:, 0] - batch.obs[:, 1])
    assert len(replay) == 90 and set(length) == {2, 3, 5} and (time < length).all()
    assert (batch.reward == 2 - 0.5 ** (taken - 1)).all()
    alive = truncates | (time + taken < length)
    assert (batch.discount == alive * 0.5**taken).all()
    assert (batch.next_obs == np.stack([length, time + taken], axis=1))[alive].all()


def test_neighbouring_seeds_share_no_environment():
    with envs.make("CartPole-v1", num_envs=2) as a, envs.make("CartPole-v1", seed=1) as b:
        assert len({row.tobytes() for row in (*a.obs, *b.obs)}) == 3


@pytest.mark.slow
def test_workers_match_serial_envs_and_exit_on_close():
    before = multiprocessing.active_children()
    task = envs.Task("Taxi-v4", max_episode_steps=9)

    def metrics(obs, info):
        print("An environment may print.")
        return {"state": obs}

    options = {"num_envs": 3, "metrics": metrics}
    with task.open(**options) as here, task.open(processes=2, **options) as there:
        for time in range(30):
            actions = (here.mask * np.roll(np.arange(1, 7), time)).argmax(axis=1)
            assert_identical(here.step(actions), there.step(actions))
    assert multiprocessing.active_children() == before


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3", "Taxi-v4", "FrozenLake-v1"])
def test_a_snapshot_continues_exactly(name):
    actions = np.random.default_rng(0).integers(2, size=(460, 2))
    with envs.make(name, num_envs=2) as first, envs.make(name, num_envs=2) as second:
        for action in actions[:230]:
            first.step(action)
        assert not second.restore(first.snapshot()).any()
        for action in actions[230:]:
            assert_identical(first.step(action), second.step(action))


def test_env_is_found_by_module_id_or_factory(tmp_path):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\nfrom tests.tasks import chain\ngymnasium.register('MyChain-v0', chain)\n"
    )
    assert envs.Task("my_envs:MyChain-v0").spec == envs.Task("my_envs:chain").spec
    with pytest.raises(bellmax.UserError, match="Did you mean MyChain-v0"):
        envs.Task("my_envs:MyChian-v0")


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Pendulum-v1", "needs discrete actions"),
        ("LunarLander-v2", "Did you mean LunarLander-v3"),
        (lambda: tasks.Spaces(spaces.Text(3)), "Text are not supported"),
        (lambda: 3, "must return a gymnasium.Env"),
        (tasks.chain(), "function that builds one"),
    ],
)
def test_unusable_environments_are_refused(env, message):
    with pytest.raises(bellmax.UserError, match=message):
        envs.make(env)


@pytest.mark.slow
def test_workers_never_open_an_accelerator(monkeypatch):
    task = envs.Task("tests.device_tasks:Chain")
    assert task.spec.num_actions == 2
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # A worker that tried would fail here.
    with task.open(processes=1) as worker:
        assert worker.step(np.zeros(1, int)).terminated.all()
