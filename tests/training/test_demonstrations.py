import gymnasium
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, losses
from bellmax.spaces.steps import Batch
from bellmax.training import HostLoop
from bellmax.training.demonstrations import mix
from tests.helpers import TINY, episodes_of, train, train_and_resume


def lean(obs):
    return int(obs[2] + 0.5 * obs[3] > 0)


def always_right(obs):
    return 1


class Odd(gymnasium.Env):
    """Its observation is a Dict, and its actions have parts that do not start at 0."""

    observation_space = gymnasium.spaces.Dict(
        x=gymnasium.spaces.Discrete(3, start=1), size=gymnasium.spaces.Discrete(5)
    )
    action_space = gymnasium.spaces.MultiDiscrete([2, 3], start=[-1, 5])

    def reset(self, *, seed=None, options=None):
        return {"x": 2, "size": 3}, {"hint": 7}

    def step(self, action):
        return {"x": 2, "size": 3}, float(action[0] + action[1]), True, False, {}


def record(script, out="demos", **options):
    options = {"env": "CartPole-v1", "steps": 200} | options
    return bellmax.collect(script, out=out, progress=False, **options)


def test_the_large_margin_loss_has_known_values():
    q = [[1.0, 2.0, 5.0], [1.0, 2.0, 5.0], [1.0, 2.0, 5.0], [1.0, 4.5, 5.0]]
    mask = np.array([[1, 1, 1], [1, 1, 0], [1, 1, 1], [1, 1, 1]], bool)
    assert_allclose(losses.large_margin(q, [0, 0, 2, 2], 0.8, mask=mask), [4.8, 1.8, 0, 0.3], 1e-5)


def test_a_script_is_recorded_without_action_probabilities(cli):
    status, *_ = cli("collect", f"{__name__}:lean", "--env=CartPole-v1", "--steps=50", "--out=a")
    data = bellmax.Dataset("a")
    ((steps, _),) = episodes_of(data)
    assert status == 0
    assert [action for _, action, _ in steps] == [lean(obs) for obs, *_ in steps]
    assert "propensity" not in data.episodes.arrays


def test_a_script_sees_the_environments_own_observations_and_returns_its_own_actions():
    def script(obs, info):
        return [obs["size"] - 4, info["hint"]]

    assert record(script, env=Odd, steps=2).episodes.returns().tolist() == [6, 6]


@pytest.mark.parametrize(
    ("script", "env", "message"),
    [
        (lambda obs: 2, "CartPole-v1", "returned 2, which is not an action"),
        (lambda obs: 0.5, "CartPole-v1", "not an action"),
        (lambda obs: None, "CartPole-v1", "not an action"),
        (lambda obs: obs[9], "CartPole-v1", "failed: IndexError"),
        (lambda obs, mask: mask.argmin(), "Taxi-v4", "which the mask forbids"),
    ],
)
def test_a_faulty_script_is_named(script, env, message):
    with pytest.raises(UserError, match=message):
        record(script, env=env)


def test_demonstrations_weigh_as_much_as_an_average_step():
    own = Batch(*[np.zeros((1, 2), np.float32)] * 5, weight=np.array([[0.2, 0.4]], np.float32))
    mixed = mix(own, Batch(*[np.ones((1, 1))] * 5), np)
    assert_allclose(mixed.weight, [[0.2, 0.4, 0.3]], 1e-6)
    assert mixed.is_demo.tolist() == [[False, False, True]]


@pytest.mark.slow
def test_a_tables_actions_are_matched_by_label_and_fill_their_share():
    logs = {f"x{i}": [9.0] * 6 for i in range(4)} | {"a": [1] * 6, "r": [2.0] * 6}
    demos = bellmax.import_data(logs, obs="x*", action="a", reward="r", out="demos")
    settings = TINY | {"demos": demos, "demo_share": 0.4, "agent.n_step": 1}
    with HostLoop(bellmax.configure(settings=settings)) as loop:
        loop.advance(20)
        batch, _ = loop._batches.draw(np.random.default_rng(0), 20, 1)
    assert batch.is_demo[0].tolist() == [False] * 5 + [True] * 3
    assert batch.reward[0].tolist() == [1] * 5 + [2] * 3
    assert (batch.action[0, 5:] == 1).all() and (batch.obs[0, 5:] == 9).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", ["host", "compiled", pytest.param("offline", marks=pytest.mark.exhaustive)]
)
def test_the_margin_makes_each_loop_imitate_and_a_resume_is_exact(where):
    demos = record(always_right)  # Which no reward would teach.
    settings = TINY | {"demos": demos, "agent.demo_margin": 5, "agent.demo_weight": 100}
    settings |= {"agent.replay": "prioritized", "agent.optimizer.learning_rate": 0.01}
    if where == "offline":
        online = ("steps", "warmup_steps", "steps_per_update")
        settings = {name: value for name, value in settings.items() if name not in online}
        settings |= {"data": record(None, "logs"), "updates": 100, "checkpoint_steps": 60}
    else:
        settings |= {"loop": where, "checkpoint_steps": 250}
    run = train_and_resume(settings)
    obs = [obs for steps, _ in episodes_of(demos) for obs, *_ in steps]
    assert bellmax.load(run).predict(obs).actions.mean() == 1


@pytest.mark.slow
def test_demonstrations_may_move_but_not_change():
    record(lean).path.rename("first")
    train(demos="first", steps=100)
    record(lean, "moved")
    assert train(demos="moved", steps=150).summary["steps"] == 150
    with pytest.raises(UserError, match="does not hold the data"):
        train(demos=record(always_right, "other"), steps=200)


def test_what_cannot_use_demonstrations_is_refused():
    with pytest.raises(UserError, match="--demos need a replay"):
        bellmax.configure(agent="pqn", env="CartPole-v1", demos="demos")
    with pytest.raises(UserError, match="Give --demos"):
        bellmax.configure(settings=TINY | {"agent.demo_margin": 1})
    with pytest.raises(UserError, match="has observations of shape"):
        train(demos=record(None, env="Acrobot-v1"))
