"""Training on data sets."""

import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents
from bellmax.networks import MLP
from bellmax.replay import Prioritized, Uniform
from bellmax.training import OfflineLoop
from tests import tasks
from tests.helpers import assert_identical, flags, outcome, start
from tests.runs.test_resume import wait_until

SMALL = {"agent.torso.sizes": 16, "log_steps": "50%", "agent.optimizer.learning_rate": 0.02}


def learn(agent, data, updates=600, out="run", changes=None, **named):
    settings = SMALL | named | (changes or {})
    return bellmax.train(
        agent, data=data, updates=updates, out=out, settings=settings, progress=False
    )


def bandit(actions=(0, 1), scale=1, out="data"):
    table = {
        "x": [1] * 100,
        "a": [actions[0]] * 90 + [actions[1]] * 10,
        "r": [0] * 90 + [scale] * 10,
    }
    return bellmax.import_data(table, obs="x", action="a", reward="r", out=out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replay", "alpha", "expected"),
    [
        (Uniform(), 0.1, (0.0564, 0.4926)),
        pytest.param(Uniform(), 0.5, (0.1518, -0.3664), marks=pytest.mark.exhaustive),
        (Prioritized(beta=1, beta_steps=None), 0.1, (0.0564, 0.4926)),
    ],
)
def test_the_offline_bandit_from_a_data_set(replay, alpha, expected):
    agent = agents.CQL(
        torso=MLP(sizes=[]),
        optimizer=agents.Adam(learning_rate=0.02, decay_steps="90%", decay_to=0.005),
        head=agents.Scalar(kappa=None),
        regularizer=agents.Conservative(alpha=alpha),
        replay=replay,
    )
    loop = OfflineLoop(bellmax.configure(agent=agent, data=bandit(), holdout=0, updates=2000))
    loop.advance(2000)
    assert_allclose(
        bellmax.Policy(loop.learner, loop.state.weights).q_values([1]), expected, atol=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [pytest.param(1e-4, marks=pytest.mark.exhaustive), 1e5])
def test_the_defaults_find_the_rare_better_action_at_any_reward_scale(scale):
    assert bellmax.load(learn("cql", bandit(("a", "b"), scale))).act({"x": 1}) == "b"


@pytest.mark.slow
def test_cloning_learns_the_logged_frequencies():
    policy = bellmax.load(learn("bc", bandit((3, 7)), holdout=0))
    assert (policy.actions, policy.act([1])) == ([3, 7], 3)
    assert_allclose(policy.probabilities([1]), [0.9, 0.1], atol=0.015)


@pytest.mark.slow
@pytest.mark.accelerator(1)
@pytest.mark.exhaustive
def test_the_chain_with_gamma_1_evaluated_online():
    data = bellmax.collect(env=tasks.chain, steps=500, out="data", progress=False)
    run = learn("dqn", data, 2000, changes={"agent.gamma": 1}, env=tasks.chain, eval_steps="100%")
    values = [bellmax.load(run).q_values(state) for state in range(4)]
    assert_allclose(values, [(0.5, 1), (0.95, 1), (0.2, 1), (0, 1)], atol=0.02)
    assert (run.summary["updates"], run.summary["evaluation"]["mean_return"]) == (2000, 1)


@pytest.mark.slow
def test_a_table_with_gapped_actions_plays_in_an_environment():
    table = {"state": [0, 1], "a": [0, 2], "r": [0, 3]}
    data = bellmax.import_data(table, obs="*", categorical="state", action="a", reward="r", out="d")
    run = learn("bc", data, 200, holdout=0)
    assert bellmax.evaluate(run, settings={"env": tasks.masked})["mean_return"] == 3
    with pytest.raises(UserError, match="Name one with --env"):
        bellmax.evaluate(run)
    with pytest.raises(UserError, match="observations of shape"):
        bellmax.evaluate(run, settings={"env": "CartPole-v1"})


@pytest.mark.slow
def test_scaling_is_fitted_to_the_training_episodes_alone():
    table = {"x": [1, 1000], "a": [0, 1], "r": [1, 1000]}
    data = bellmax.import_data(table, obs="x", action="a", reward="r", out="data")
    (seen,), _ = (part.returns() for part in data.split(0.5))
    run = learn("cql", data, 20, holdout=0.5)
    assert_allclose(bellmax.load(run).weights.scaler.scale, [1 / seen])
    assert run.settings["agent.reward_scale"] == pytest.approx(35 / seen)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_killed_run_resumes_exactly():
    data = bellmax.collect(env="CartPole-v1", steps=300, out="data", progress=False)
    changes = {"agent.replay": "prioritized", "checkpoint_steps": 70, "log_steps": 50}
    whole = learn("cql", data, 3010, "whole", changes)
    process = start(
        "train",
        "--agent=cql",
        "--data=data",
        "--updates=3010",
        *flags(SMALL | changes),
        "--out=run",
    )
    wait_until(lambda: Path("run/checkpoints/b/manifest.json").exists(), process)
    process.kill()
    process.communicate()
    assert bellmax.Run("run").metrics[-1]["updates"] < 3010
    shutil.move("data", "moved")
    assert_identical(outcome(learn("cql", "moved", 3010, "run", changes)), outcome(whole))


def test_the_data_may_move_but_not_change():
    learn("cql", bandit(), 20)
    shutil.move("data", "moved")
    assert learn("cql", "moved", 30).summary["updates"] == 30
    with pytest.raises(UserError, match="does not hold the data"):
        learn("cql", bandit(scale=2, out="other"), 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --agent=cql --data=data --steps=5", "Give --updates"),
        ("train --agent=cql --data=data --agent.explore.floor=0.1", "nothing is collected"),
        ("train --agent=cql --data=data --epsilon=0.1", "nothing is collected"),
        ("train --agent=cql --data=data --env=CartPole-v1", "observations of shape"),
        ("train --agent=cql --data=absent", "There is no data set"),
        ("train --agent=cql --data=.", "such as data"),
        ("train --agent=cql --data=data/obs.npy", "bellmax data import"),
        ("train --agent=cql --data=data --out=data", "holds a data set"),
        ("train --agent=pqn --data=data", "learns from its own actions"),
        ("train --agent=bc --data=data --agent.reward_scale=2", "ignores rewards"),
        ("train --agent=bc --env=CartPole-v1", "Give one with --data"),
        ("train --agent=dqn --env=CartPole-v1 --updates=5", "only with --data"),
        ("train --preset=cql/cartpole --data=data", "learns online"),
        ("collect --env=CartPole-v1 --out=new", "--steps or --episodes"),
        ("collect --steps=5 --out=new", "Name a run"),
        ("collect --env=CartPole-v1 --steps=5", "--out=FOLDER"),
        ("collect --env=CartPole-v1 --steps=5 --out=data", "already holds"),
        ("data improt", "Did you mean import?"),
        ("data import absent.csv --out=new", "There is no file"),
        ("ope", "Name the run"),
        ("export data --out=new", "is not a Bellmax run"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, arguments, message):
    bandit()
    status, out, err = cli(*arguments.split())
    assert (status, out, err.splitlines()[-1].startswith("Error")) == (2, "", True)
    assert message in err
    assert [path.name for path in Path().iterdir()] == ["data"]
