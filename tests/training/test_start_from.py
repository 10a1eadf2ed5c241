import json
import shutil
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import bellmax
from bellmax import UserError
from bellmax.agents import states
from bellmax.settings import flatten
from bellmax.training import CompiledLoop, HostLoop, OfflineLoop
from tests.helpers import ROOT, TINY, TINY_PPO, assert_identical, flags, outcome, train

pytestmark = pytest.mark.slow

SMALL = {k: v for k, v in TINY.items() if not k.startswith(("agent", "env"))}


def wider():
    """CartPole with a fifth feature."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float32)
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda obs: np.append(obs, obs[0]), space
    )


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return train(tmp_path_factory.mktemp("source") / "run", seed=7, eval_episodes=1)


@pytest.mark.parametrize("kind", [HostLoop, CompiledLoop, OfflineLoop])
def test_each_loop_begins_with_the_weights_and_keeps_their_scaling(source, kind):
    settings = SMALL | {"loop": "compiled"} if kind is CompiledLoop else SMALL
    if kind is OfflineLoop:
        data = bellmax.collect(env="CartPole-v1", steps=200, out="data", progress=False)
        settings = {"data": data, "updates": 20, "batch_size": 8}
    trained = outcome(source)["weights"]
    with kind(bellmax.configure(start_from=source, settings=settings)) as loop:
        first = states.to_plain(loop.state)
        assert_identical(first["weights"], trained)
        assert_identical(first["target_params"], trained["params"])
        loop.advance(100)
        later = states.to_plain(loop.state.weights)
    assert_identical(later["scaler"], trained["scaler"])
    assert (later["params"]["actions"]["kernel"] != trained["params"]["actions"]["kernel"]).any()


def test_fine_tuning_acts_by_the_source_policy_from_the_first_step(source):
    config = bellmax.configure(start_from=source, settings=SMALL | {"agent.explore.floor": 0})
    with HostLoop(config) as loop:
        loop.advance(40)
        batch = loop.replay.get(loop.replay.slots())
    assert batch.action.tolist() == bellmax.load(source).predict(batch.obs).actions.tolist()


def test_layers_that_do_not_fit_start_afresh_and_are_listed(source, cli):
    settings = SMALL | {"steps": 10, "env": f"{__name__}:wider", "start_from": source.path}
    status, _, said = cli("train", "--out=run", *flags(settings))
    assert status == 0
    assert "took 2 of 3 layers. These do not fit, and start afresh: Dense_0." in said
    old, new = (outcome(run)["weights"]["params"] for run in (source, "run"))
    assert_identical([new["actions"], new["value"]], [old["actions"], old["value"]])
    assert new["Dense_0"]["kernel"].shape == (5, 16)
    assert not np.array_equal(new["Dense_0"]["bias"], old["Dense_0"]["bias"])


def test_the_network_and_the_task_are_the_sources_unless_given(source):
    def settings(**given):
        return flatten(bellmax.configure(start_from=source, settings=given))

    same = settings()
    assert (same["agent"], same["env"], same["agent.torso.sizes"]) == ("dqn", "CartPole-v1", [16])
    assert (same["steps"], same["seed"], same["agent.explore.schedule"]) == (50_000, 0, "constant")
    other = settings(agent="qrdqn", env="Acrobot-v1")
    assert (other["agent.head"], other["agent.torso.sizes"]) == ("quantile", [16])
    assert (other["agent.normalize"], other["agent.gamma"]) == (True, 0.995)
    assert settings(**{"agent.gamma": 0.5})["agent.gamma"] == 0.5
    assert settings(**{"env.sutton_barto_reward": "true"})["env_args"]["sutton_barto_reward"]
    assert settings(**{"agent.explore.schedule.start": 0.3})["agent.explore.schedule"] == "linear"


@pytest.mark.parametrize("loop", ["host", pytest.param("compiled", marks=pytest.mark.exhaustive)])
def test_a_run_resumes_once_its_source_is_gone(source, loop, cli):
    shutil.copytree(source.path, "source")
    command = ["train", "--start_from=source", f"--loop={loop}", *flags(SMALL)]
    command += ["--schedule_steps=400", "--log_steps=20"]
    assert cli(*command, "--out=whole")[0] == 0
    assert cli(*command, "--out=run", "--steps=20")[0] == 0  # Before the scaling would be fitted.
    shutil.rmtree("source")
    assert cli(*command, "--out=run")[0] == 0
    assert_identical(outcome("run"), outcome("whole"))


def first_weights(**settings):
    with HostLoop(bellmax.configure(settings=settings)) as loop:
        return jax.device_get(loop.state.weights.params)


def test_source_can_be_a_best_checkpoint_or_an_export(source):
    best = bellmax.load(source, checkpoint="best")
    expected = jax.device_get(best.weights.params)
    assert_identical(first_weights(start_from=source, start_checkpoint="best", **SMALL), expected)
    assert_identical(first_weights(start_from=bellmax.export(best, out="x"), **SMALL), expected)


@pytest.mark.exhaustive
def test_source_can_be_a_recurrent_agent():
    recurrent = bellmax.train(out="ppo", settings=TINY_PPO, progress=False)
    expected = jax.device_get(bellmax.load(recurrent).weights.params)
    assert_identical(first_weights(start_from=recurrent), expected)


def test_unusable_source_is_refused(source):
    for settings, message in (
        ({"start_from": "nowhere"}, "nowhere does not exist"),
        ({"start_from": "nowhere", **TINY}, "nowhere does not exist"),
        ({"start_from": source, "agent.torso.sizes": 5}, "No layer of .* fits"),
        ({"start_from": bellmax.load(source)}, "takes a run's folder"),
        ({"start_checkpoint": "best", **TINY}, "only with --start_from"),
    ):
        with pytest.raises(UserError, match=message):
            bellmax.train(out="run", settings=settings, progress=False)


def test_a_change_that_cannot_be_converted_gets_a_warning(source, caplog):
    settings = SMALL | {"agent.gamma": 0.5, "agent.reward_scale": 3}
    bellmax.train(start_from=source, settings=settings, dry_run=True, progress=False)
    assert "was trained with --agent.gamma=0.995, so" in caplog.text


def test_going_online_keeps_the_logs_in_each_batch_and_resumes_without_the_source(cli):
    bellmax.collect(env="CartPole-v1", steps=100, out="logs", progress=False)
    settings = {"updates": 2, "batch_size": 8, "agent.torso.sizes": 16}
    bellmax.train("dqn", data="logs", out="offline", settings=settings, progress=False)
    command = ["train", "--start_from=offline", "--env=CartPole-v1", "--out=run", *flags(SMALL)]
    assert "7 of each batch's 8 steps come from the 100 in logs" in cli(*command, "--steps=60")[2]
    assert bellmax.Run("run").settings["agent.optimizer.learning_rate"] == 2e-3 / 50
    assert bellmax.configure(start_from="offline").data == "logs"
    assert not bellmax.configure(start_from="offline", env="CartPole-v1", demos="none").demos
    shutil.move("logs", "moved")
    with pytest.raises(UserError, match="Name those logs with --demos"):
        bellmax.configure(start_from="offline", env="CartPole-v1")
    shutil.rmtree("offline")
    status, _, said = cli(*command, "--steps=80", "--demos=moved")
    assert status == 0 and "Note" not in said


def test_each_seed_starts_from_the_same_seed_of_the_source():
    train("many", seeds=[0, 1], steps=10)
    runs = bellmax.train(start_from="many", out="run", seeds=[1], settings=SMALL | {"steps": 10})
    assert_identical(outcome(runs[0])["weights"], outcome("many/seed-1")["weights"])
    with pytest.raises(UserError, match="no seed-2"):
        bellmax.train(start_from="many", out="other", seeds=[1, 2], settings=SMALL)
    assert not Path("other").exists()


def inherited(source_settings, **given):
    """The settings of a run that starts from one with `source_settings`, which is not trained."""
    Path("source").mkdir(exist_ok=True)
    settings = flatten(bellmax.configure(settings=source_settings))
    record = {"format_version": 1, "versions": {"bellmax": "0"}, "settings": settings}
    Path("source/config.json").write_text(json.dumps(record))
    return flatten(bellmax.configure(start_from="source", settings=given))


@pytest.mark.parametrize(
    ("before", "after", "name", "value"),
    [
        ("dqn", "bootdqn", "agent.ensemble", "bootstrap"),
        ("dqn", "r2d2", "agent.memory", "gru"),
        ("dqn", "rainbow", "agent.noise", 0.5),
        ("dqn", "btr", "agent.noise", 0.5),
        ("dqn", "pqn", "agent.torso.layer_norm", True),
        ("r2d2", "dqn", "agent.memory", None),
        ("rainbow", "dqn", "agent.head", "scalar"),
    ],
)
def test_another_agent_keeps_what_defines_it(before, after, name, value):
    settings = inherited(TINY | {"agent": before, "agent.gamma": 0.5}, agent=after)
    assert settings[name] == value
    assert (settings["agent.torso.sizes"], settings["agent.gamma"]) == ([16], 0.5)


def test_settings_that_the_source_agent_lacks_come_from_the_preset():
    clone = {"agent": "bc", "data": ROOT / "tests/data/dataset-format-1"}
    settings = inherited(clone, agent="dqn", env=f"{__name__}:wider", demos="none")
    assert (settings["agent.normalize_returns"], settings["agent.renormalize"]) == (100, True)


@pytest.mark.parametrize(
    "changes",
    [
        {"agent": "recurrent_ppo", "agent.shared": True, "agent.negative_scale": 0.5},
        {
            "agent": "iqn",
            "agent.risk": "cvar",
            "agent.risk_in_target": False,
            "agent.double": False,
        },
    ],
)
def test_the_same_agent_keeps_its_network_and_objective(changes):
    settings = inherited({"env": "CartPole-v1"} | changes)
    assert {name: settings[name] for name in changes} == changes


@pytest.mark.parametrize(
    "agent",
    ["recurrent_ppo"]
    + [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("r2d2", "rainbow", "bootdqn")],
)
def test_another_agent_takes_the_torso_of_a_clone(clone, agent):
    torso = outcome(clone)["weights"]["params"]["Dense_0"]["kernel"]
    with HostLoop(bellmax.configure(agent=agent, env="CartPole-v1", start_from=clone)) as loop:
        kernels = jax.tree.leaves(loop.state.weights.params)
    assert any(np.array_equal(kernel, torso) for kernel in kernels)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    data = bellmax.collect(env="CartPole-v1", steps=100, out=folder / "data", progress=False)
    settings = {"updates": 1, "agent.torso.sizes": (8, 8)}
    return bellmax.train("bc", data=data, out=folder / "run", settings=settings, progress=False)


@pytest.mark.exhaustive
def test_an_agent_without_a_value_stream_says_that_it_leaves_the_sources_behind(caplog):
    source = train("source", steps=100)
    bellmax.train("pqn", start_from=source, steps=64, eval_episodes=0, out="next", progress=False)
    assert "--agent.dueling=true" in caplog.text
