"""Runs that are killed, interrupted, extended or broken by their environment."""

import functools
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import bellmax
from bellmax import Interrupted, UserError
from bellmax.hardware import device
from bellmax.presets import PRESETS
from bellmax.settings import flatten
from bellmax.storage.folder import RunFolder
from bellmax.training import HostLoop
from tests import tasks
from tests.helpers import (
    ROOT,
    TINY,
    TINY_PPO,
    assert_identical,
    contents,
    flags,
    logged_steps,
    outcome,
    start,
    train,
)

BUSY = {"agent.replay": "prioritized", "num_envs": 3, "agent.replay.capacity_steps": 300}
PONG = {
    "env": "ALE/Pong-v5",
    "protocol.frame_size": 42,
    "protocol.episode_frames": 600,
    "agent.torso": "small",
    "steps": 600,
}
# BTR has the most sources of nondeterminism: convolutions, pooling, noise and priorities.
BTR = PONG | {"agent": "btr", "agent.torso": "impala", "agent.torso.channels": "8,8"}
BTR |= {"num_envs": 4, "steps_per_update": 8, "overlap": True}
IN_TURNS = {"env_groups": 2, "frame_store": "device"}
EXHAUSTIVE = pytest.mark.exhaustive
FIRST = [pytest.mark.accelerator(0), EXHAUSTIVE]


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(TINY | BTR | IN_TURNS, marks=pytest.mark.accelerator(0, only=True)),
        TINY | BUSY,
        pytest.param(TINY | BUSY | {"processes": 2, "env_groups": 2}, marks=EXHAUSTIVE),
        pytest.param(TINY | {"env": "LunarLander-v3", "agent": "iqn"}, marks=EXHAUSTIVE),
        pytest.param(
            TINY | BUSY | {"agent": "r2d2", "agent.ensemble": "bootstrap", "slowdown_steps": 500},
            marks=EXHAUSTIVE,
        ),
        pytest.param(TINY | PONG | BUSY | IN_TURNS, marks=FIRST),
        pytest.param(TINY_PPO | IN_TURNS, marks=[pytest.mark.accelerator(3), EXHAUSTIVE]),
        pytest.param(TINY | BUSY | {"loop": "compiled", "steps": 3000}, marks=FIRST),
    ],
    ids=["btr", "CartPole", "workers", "LunarLander", "r2d2", "Pong", "recurrent", "compiled"],
)
def test_killed_run_resumes_exactly(changes):
    if device.platform() == "tpu":
        pytest.skip("Only one process can open a TPU.")
    settings = changes | {"checkpoint_steps": 70, "eval_episodes": 1, "eval_steps": "50%"}
    settings["steps"] = 1500 if changes["steps"] == TINY["steps"] else changes["steps"]
    whole = outcome(bellmax.train(out="whole", settings=settings, progress=False))
    rng = random.Random(0)
    for share in (0.2, 0.6):
        process = start("train", *flags(settings), "--out=run")
        wait_until(lambda share=share: logged_steps("run") >= share * settings["steps"], process)
        workers = psutil.Process(process.pid).children()
        time.sleep(rng.random() / 50)
        process.kill()
        err = process.communicate()[1]
        wait_until(lambda workers=workers: all(map(is_gone, workers)))
    assert "Resumed at step" in err and process.returncode == -signal.SIGKILL
    assert_identical(outcome(bellmax.train(out="run", settings=settings, progress=False)), whole)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", pytest.param("SIGTERM", marks=EXHAUSTIVE)])
def test_signal_saves_the_current_step(name):
    handler, env = signal.getsignal(signal.SIGINT), functools.partial(tasks.Faulty, name, 223)
    with pytest.raises(Interrupted, match=f"{name} and saved at step 223"):
        train(env=env)
    assert signal.getsignal(signal.SIGINT) is handler
    assert bellmax.Run("run").summary["status"] == "interrupted"
    Path("repaired").touch()
    assert_identical(outcome(train(env=env)), outcome(train("whole", env=env)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_live_run_locks_its_folder_and_saves_when_its_job_is_terminated():
    settings = TINY | {"steps": 10**8, "processes": 1}
    process = start("train", *flags(settings), "--out=run")
    wait_until(lambda: logged_steps("run"), process)
    with pytest.raises(UserError, match="Another process"):
        train("run", settings)
    job = [*psutil.Process(process.pid).children(), process]
    for member in job:
        member.terminate()
    err = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert "saved at step" in err and "Traceback" not in err
    wait_until(lambda: all(map(is_gone, job[:-1])))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_stuck_worker_does_not_outlive_its_parent():
    settings = TINY | {"env": "tests.tasks:Faulty", "env_args": '{"fault": "hang"}', "processes": 1}
    process = start("train", *flags(settings))
    wait_until(Path("hanging").exists, process)
    children = psutil.Process(process.pid).children()  # The worker, and loky's resource trackers.
    process.kill()
    process.communicate(timeout=30)  # The worker holds standard error open while it lives.
    wait_until(lambda: all(map(is_gone, children)))


@pytest.mark.slow
@pytest.mark.parametrize("no_curves", [None])  # This overrides the fixture.
def test_a_finished_run_is_not_trained_again(monkeypatch, no_curves):
    before = contents(train().path)
    monkeypatch.setattr(HostLoop, "__init__", None)
    after = contents(train().path)
    assert before == after


@pytest.mark.slow
@pytest.mark.accelerator(1)
def test_a_larger_budget_extends_a_run_and_stretches_no_schedule():
    settings = {"agent.explore.floor": 0.1, "agent.explore.schedule.decay_steps": "200%"}
    settings |= {"warmup_steps": 0}
    assert train("run", settings).metrics[-1]["epsilon"] == pytest.approx(0.55)
    longer = train("run", settings, steps=800)
    epsilons = {record["steps"]: record["epsilon"] for record in longer.metrics}
    assert (epsilons[600], epsilons[800]) == pytest.approx((0.325, 0.1))
    whole = train("whole", settings, steps=800, schedule_steps=400)
    assert_identical(outcome(longer), outcome(whole))


@pytest.mark.slow
def test_extended_run_warns_that_the_learning_rate_has_decayed(cli):
    command = ["train", *flags(TINY | {"agent.optimizer.decay_steps": "100%"}), "--out=run"]
    assert "learning rate" not in cli(*command)[2]
    assert "learning rate stays at 2%" in cli(*command, "--steps=500")[2]


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"agent.n_step": 33, "seed": 4}, r"--agent.n_step: \d+ -> 33\n  --seed: 0 -> 4"),
        ({"steps": 300}, "--steps: 400 -> 300"),
        ({"agent": "iqn"}, "--agent: dqn -> iqn\nUse another"),
    ],
)
def test_other_changes_are_refused_with_the_difference(changes, shown):
    before = contents(train().path)
    with pytest.raises(UserError, match=shown):
        train("run", changes)
    assert contents("run") == before


def test_locked_folder_is_refused():
    with RunFolder("run").locked(), pytest.raises(UserError, match="Another process"):
        train()
    assert not Path("run").exists()


def test_someone_elses_files_are_not_overwritten():
    Path("run").mkdir()
    Path("run/config.json").write_text("{}")
    with pytest.raises(UserError, match="not a Bellmax run"):
        train()
    assert {path.name: path.read_text() for path in Path("run").iterdir()} == {"config.json": "{}"}


@pytest.mark.slow
def test_unrestorable_environment_starts_a_new_episode(caplog):
    settings = {"env": tasks.Unseeded, "agent.n_step": 3, "agent.gamma": 0.5}
    for steps in (101, 200, 300):
        run = train("run", settings, steps=steps)
    assert "begin a new episode" in caplog.text
    assert {record["return"] for record in run.metrics if "return" in record} == {7}
    saved = RunFolder(run).checkpoints.scan(required=True)
    replay = bellmax.replay.Replay(bellmax.envs.Task(tasks.Unseeded).spec, 300, n_step=3, gamma=0.5)
    replay.restore(saved.load("loop")["replay"])
    saved.load_table("replay", replay)
    batch = replay.get(replay.slots())
    alive = batch.discount > 0
    assert len(replay) == 300
    assert (batch.next_obs[alive, 0] == batch.obs[alive, 0]).all()
    assert (batch.next_obs[alive, 1] - batch.obs[alive, 1] == -np.log2(batch.discount[alive])).all()


@pytest.mark.slow
def test_rollout_is_truncated_where_its_environment_restarts():
    for steps in (9, 12):
        run = bellmax.train(out="run", **TINY_PPO | {"env": tasks.Unseeded, "steps": steps})
    saved = outcome(run)["loop"]["rollout"]["steps"]
    assert saved["truncated"][:, 0].tolist() == saved["done"][:, 0].tolist() == [0, 0, 1, 0]
    assert saved["obs"][:, 0, 1].tolist() == [0, 1, 2, 0]


def test_a_run_in_format_1_opens_and_continues():
    out = shutil.copytree(ROOT / "tests/data/run-format-1", "run")
    expected = np.loadtxt(ROOT / "tests/data/run-format-1-q.txt")
    np.testing.assert_allclose(bellmax.load(out).q_values([0.1, 0, -0.1, 0.5]), expected, 1e-4)
    before = bellmax.Run(out)
    records, settings = before.metrics, before.settings
    run = bellmax.train(out=out, settings=settings | {"steps": 450}, progress=False)
    assert run.metrics[: len(records)] == records
    assert (run.summary["steps"], run.summary["updates"]) == (450, 100)


@pytest.fixture
def new_defaults(monkeypatch):
    """Returns a function that changes a value, a part and its setting in the preset of `TINY`."""

    def change():
        changes = {"agent.gamma": 0.5, "agent.target": "polyak", "agent.target.rate": 0.5}
        preset = PRESETS["dqn/cartpole"]
        settings = {k: v for k, v in preset.settings.items() if k != "agent.target.period_steps"}
        monkeypatch.setitem(PRESETS, "dqn/cartpole", preset._replace(settings=settings | changes))

    return change


def test_the_original_command_resumes_after_its_preset_has_changed(new_defaults, caplog):
    whole = outcome(train("whole", steps=200, schedule_steps=100))
    train(steps=100)
    new_defaults()
    assert_identical(outcome(train(steps=200)), whole)
    assert "keeps the settings" in caplog.text and "--agent.gamma=0.995" in caplog.text
    with pytest.raises(UserError, match=r"--agent.gamma: 0.995 -> 0.5"):
        train(steps=200, changes={"agent.gamma": 0.5})
    assert bellmax.configure(settings=TINY).agent.gamma == 0.5


def test_a_setting_that_was_given_must_be_given_again():
    train(steps=20, changes={"agent.gamma": 0.9})
    with pytest.raises(UserError, match=r"--agent.gamma: 0.9 -> 0.995"):
        train(steps=20)


def test_a_run_in_format_1_resumes_without_the_flags_that_its_preset_gave(new_defaults):
    out = shutil.copytree(ROOT / "tests/data/run-format-1", "run")
    saved = bellmax.Run(out).settings
    today = flatten(bellmax.configure(agent="dqn", env="CartPole-v1"))
    command = {k: v for k, v in saved.items() if today.get(k) != v or k in ("agent", "env")}
    new_defaults()
    run = bellmax.train(out=out, settings=command | {"steps": 450}, progress=False)
    assert run.summary["steps"] == 450
    assert {name: run.settings[name] for name in saved} == saved | {"steps": 450}


def test_a_sweep_knows_its_runs_after_their_preset_has_changed(new_defaults):
    settings = {k: v for k, v in (TINY | {"steps": 20}).items() if k not in ("agent", "env")}
    sweep = functools.partial(bellmax.sweep, "dqn", "CartPole-v1", out="study", dry_run=True)
    (planned,) = sweep(settings=settings)
    train(planned["path"], steps=20)
    new_defaults()
    assert sweep(settings=settings)[0]["status"] == "finished"


@pytest.mark.slow
def test_reporting_and_processes_may_change_without_changing_training():
    train(steps=200, schedule_steps=400)
    changes = {"log_steps": 30, "eval_steps": 100, "eval_episodes": 1, "processes": 1}
    changes |= {"checkpoint_steps": 150, "checkpoint_seconds": 99}
    run = train(changes=changes)
    assert changes.items() <= run.settings.items() and run.summary["evaluation"]["steps"] == 400
    assert_identical(outcome(run)["weights"], outcome(train("whole"))["weights"])


@pytest.mark.parametrize(
    "change", [{"agent.torso.dtype": "bfloat16"}, {"agent.torso.init_scale": 2}, {"overlap": True}]
)
def test_a_run_in_format_1_refuses_a_change_to_a_setting_that_it_predates(change):
    out = shutil.copytree(ROOT / "tests/data/run-format-1", "run")
    with pytest.raises(UserError, match=f"--{next(iter(change))}: "):
        bellmax.train(out=out, settings=bellmax.Run(out).settings | change | {"steps": 450})
