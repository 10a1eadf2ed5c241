import json
import subprocess
import sys

import gymnasium
import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bellmax
from bellmax import UserError, agents
from tests import tasks
from tests.helpers import ROOT, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("api"), agent="qrdqn", eval_episodes=2)


@pytest.mark.slow
def test_run_folder_holds_config_summary_curve_and_events(run):
    config = json.loads((run.path / "config.json").read_text())
    assert (config["format_version"], config["versions"]["bellmax"]) == (2, bellmax.__version__)
    assert (run.summary["steps"], run.summary["updates"]) == (400, (400 - 50) // 4)
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")
    returns = [(m["steps"], m["return"]) for m in run.metrics if "return" in m]
    assert run.plot().axes[0].lines[0].get_xydata().tolist() == [list(pair) for pair in returns]
    events = EventAccumulator(str(run.path)).Reload().Scalars("return")
    np.testing.assert_allclose([(event.step, event.value) for event in events], returns, 1e-6)


def test_a_policy_takes_raw_observations(run):
    policy, obs = bellmax.load(run), gymnasium.make("CartPole-v1").reset(seed=0)[0]
    q, action = policy.q_values(obs), policy.act(obs.tolist())
    assert type(action) is int and action == q.argmax()
    assert policy.act(obs, mask=np.arange(2) != action) == 1 - action
    count = run.settings["agent.head.num_quantiles"]
    quantiles = policy.quantiles(obs, (np.arange(count) + 0.5) / count)
    np.testing.assert_allclose(quantiles.mean(axis=0), q, 1e-4)
    assert (np.diff(quantiles, axis=0) >= 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy.act([1, 2]), r"expected shape \(4,\)"),
        (lambda policy: policy.act([np.nan] * 4), "NaN"),
        (lambda policy: policy.act([0] * 4, mask=[0, 0]), "at least one"),
        (lambda policy: policy.quantiles([0] * 4, [50]), "from 0 to 1"),
    ],
)
def test_a_policy_refuses_bad_input(run, call, message):
    with pytest.raises(UserError, match=message):
        call(bellmax.load(run))


def test_evaluation_is_repeatable_and_checks_the_environment(run):
    first, again, other = (bellmax.evaluate(run, epsilon=1, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    with pytest.raises(UserError, match="other observations"):
        bellmax.evaluate(run, settings={"env": "Acrobot-v1"})
    with pytest.raises(UserError, match="cannot be changed"):
        bellmax.evaluate(run, settings={"agent.gamma": 0.5})


@pytest.mark.slow
def test_risk_can_be_changed_after_training():
    head = agents.Quantile(num_quantiles=8, kappa=0.01)
    agent = agents.QRDQN(
        head=head, optimizer=optax.adam(0.02), torso=bellmax.networks.MLP(sizes=[16])
    )
    settings = {"steps": 3000, "epsilon": 1, "eval_episodes": 0, "warmup_steps": 100}
    run = bellmax.train(agent, tasks.safe_or_gamble, progress=False, **settings)
    assert (bellmax.load(run).act(1), bellmax.load(run, risk="cvar").act(1)) == (1, 0)
    assert bellmax.evaluate(run, settings={"agent.risk": "cvar"})["returns"] == [0.5] * 10


def test_a_scalar_head_has_no_quantiles():
    with pytest.raises(UserError, match="no return distribution"):
        bellmax.load(train()).quantiles([0] * 4, [0.5])


@pytest.mark.slow
def test_importing_has_no_side_effects():
    program = """
import sys, bellmax
assert "jax" not in sys.modules
import bellmax.envs
assert "jax" not in sys.modules
from absl import app, flags, logging
import chex, jax
before = set(flags.FLAGS)
from bellmax import losses
from bellmax import replay
from bellmax import train
import bellmax.launch.train
assert set(flags.FLAGS) == before
assert not jax._src.xla_bridge.backends_are_initialized()
assert bellmax.configure(agent="dqn", env="CartPole-v1").seed == 0
"""
    done = subprocess.run([sys.executable, "-c", program, "-f", "kernel.json"], cwd=ROOT)
    assert done.returncode == 0
