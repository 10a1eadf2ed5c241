"""Each fault, in each loop that can meet it, early and late. Nothing that was learned is lost."""

import contextlib
import errno
import functools
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import bellmax
from bellmax import RunError, UserError, errors
from bellmax.envs.device.classic import CartPole
from bellmax.runs import recorder
from bellmax.storage import files
from bellmax.storage.folder import RunFolder
from bellmax.training import CompiledLoop, HostLoop, OfflineLoop
from bellmax.training.metrics import UpdateMetrics, add, zero_sums
from bellmax.training.schedule import UpdateSchedule
from tests.helpers import TINY, TINY_PPO, assert_identical, flags, outcome

pytestmark = pytest.mark.slow

EXHAUSTIVE = pytest.mark.exhaustive
# One fault comes before the first periodic checkpoint, and the other after it.
SETTINGS = TINY | {"steps": 300, "checkpoint_steps": 200}
EVALUATED = {"eval_episodes": 1, "eval_steps": 100}
EARLY_AND_LATE = [pytest.param(100, marks=EXHAUSTIVE), 300]
LOOPS = [
    "host",
    pytest.param("offline", marks=EXHAUSTIVE),
    pytest.param("compiled", marks=EXHAUSTIVE),
]


def is_broken():
    return not os.access("repaired", os.F_OK)


class Failing(gymnasium.Wrapper):
    """CartPole, with a fault at its `at`-th step until the file `repaired` exists."""

    def __init__(self, fault, at):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault, self.left = fault, at

    def reset(self, **options):
        if self.fault == "reset" and self.left <= 0 and is_broken():
            raise OSError("the simulator is gone")
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.left -= 1
        if self.left == 0 and is_broken():
            obs, reward = misbehave(self.fault, obs, reward)
            truncated = self.fault == "reset"
        return obs, reward, terminated, truncated, info


def misbehave(fault, obs, reward):
    match fault:
        case "raise":
            raise OSError("the simulator is gone")
        case "exit":
            sys.exit(0)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "second Ctrl-C":
            raise KeyboardInterrupt
    return obs * np.nan if fault == "observation" else obs, np.nan if fault == "reward" else reward


class Armed(gymnasium.Wrapper):
    """CartPole. A copy that is built while the file `armed` exists has the fault that it names."""

    def __init__(self):
        self.fault = Path("armed").read_text() if Path("armed").exists() else None
        if self.fault == "build":
            raise OSError("no licence is free")
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return *misbehave(self.fault, obs, reward), *rest


class Brittle(CartPole):
    """Pays NaN at the `at`-th step of its first episode, which it makes that long."""

    max_episode_steps = 1000

    def __init__(self, at):
        self.at = at

    def reset(self, key):
        return super().reset(key), 0

    def step(self, state, action, key):
        pole, time = state
        pole, reward, _ = super().step(pole, action, key)
        is_bad = (time + 1 == self.at) & is_broken()
        return (jnp.clip(pole, -2, 2), time + 1), jnp.where(is_bad, jnp.nan, reward), False

    def observe(self, state):
        return super().observe(state[0])


@pytest.fixture(autouse=True)
def fresh_warnings(monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())


@pytest.fixture(scope="module")
def settings_for(tmp_path_factory):
    @functools.cache
    def settings(loop):
        if loop != "offline":
            return SETTINGS | {"loop": loop}
        out = tmp_path_factory.mktemp("faults") / "data"
        bellmax.collect(env="CartPole-v1", steps=200, out=out, progress=False)
        online = ("steps", "warmup_steps", "steps_per_update")
        kept = {name: value for name, value in SETTINGS.items() if name not in online}
        return kept | {"data": str(out), "updates": 300, "validation": 0, "holdout": 0}

    return settings


@pytest.fixture(scope="module")
def weights_at(settings_for):
    """Gives the parameters of a run without a fault, by its loop and its number of updates."""

    @functools.cache
    def history(name):
        kind = {"host": HostLoop, "offline": OfflineLoop, "compiled": CompiledLoop}[name]
        found = {}
        with kind(bellmax.configure(settings=settings_for(name))) as loop:
            for steps in (99, 100, 179, 200, 249, 299, 300):
                loop.advance(steps)
                found[steps] = jax.tree.map(np.array, loop.state.weights.params)
        return found

    return lambda loop, steps: history(loop)[steps]


def run(settings, out="run", **options):
    return bellmax.train(out=out, settings=settings, progress=False, **options)


def params(checkpoint="last"):
    return jax.device_get(bellmax.load("run", checkpoint=checkpoint).weights.params)


def saved():
    return RunFolder("run").require_with("weights").header


def assert_carries_on(settings, status="failed"):
    assert bellmax.Run("run").summary["status"] == status
    Path("repaired").touch()
    summary = run(settings).summary
    assert (summary["status"], summary["steps"]) == ("finished", 300) and "error" not in summary
    assert not Path("run/checkpoints/rescued").exists()


# The copy that Bellmax probes before training takes fewer steps than these.
@pytest.mark.parametrize("at", [pytest.param(180, marks=EXHAUSTIVE), 300])
@pytest.mark.parametrize(
    ("fault", "processes", "message"),
    [
        ("raise", 0, r"crashed in step \(OSError: the simulator is gone"),
        ("exit", 0, r"called sys.exit\(0\)"),
        ("reset", 0, "crashed in reset"),
        ("reward", 0, r"non-finite reward \(nan\)"),
        ("observation", 0, "non-finite observation"),
        pytest.param("die", 1, "worker of environment 0 was killed", marks=EXHAUSTIVE),
    ],
)
def test_a_training_environment_fails(fault, processes, message, at, weights_at, caplog):
    settings = SETTINGS | {"env": functools.partial(Failing, fault, at), "processes": processes}
    settings["preset"] = "dqn/cartpole"
    children = multiprocessing.active_children()
    with pytest.raises(RunError, match=f"Step {at}: .*{message}.*saved at step {at - 1}"):
        run(settings)
    assert multiprocessing.active_children() == children
    assert_identical(params(), weights_at("host", at - 1))
    assert f"weights of step {at - 1}" in caplog.text
    assert_carries_on(settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "base",
    [
        TINY_PPO | {"env_groups": 2},
        TINY | {"num_envs": 3, "env_groups": 2, "frame_store": "device", "overlap": True},
    ],
    ids=["rollouts", "overlap"],
)
def test_one_of_several_environments_fails(base):
    settings = base | {"env": functools.partial(Failing, "raise", 61), "steps": 300}
    with pytest.raises(RunError, match="saved at step 180"):
        run(settings)
    assert saved()["updates"] == bellmax.Run("run").summary["updates"] > 0
    assert_carries_on(settings)


@pytest.mark.exhaustive
@pytest.mark.parametrize("at", [100, 250])
def test_a_compiled_environment_returns_nan(at):
    settings = SETTINGS | {"env": functools.partial(Brittle, at), "loop": "compiled"}
    settings |= {"log_steps": 200}
    with pytest.raises(RunError, match=f"non-finite reward. The weights of step {at - 1} are"):
        run(settings)
    assert saved()["updates"] == (at - 1 - 50) // 4 and bellmax.load("run")
    assert_carries_on(settings)


def poison(monkeypatch, kind, at):
    """Makes the weights NaN after step `at - 1`, in every loop of this `kind`."""
    advance = kind.advance

    def poisoned(loop, until_steps, **options):
        if loop.steps < at <= until_steps and is_broken():
            advance(loop, at - 1)
            weights = loop.state.weights
            broken = weights._replace(params=jax.tree.map(lambda x: x * np.nan, weights.params))
            state = loop.state._replace(weights=broken)
            if kind is CompiledLoop:
                loop._shard.write(0, "state", state)
            else:
                loop._updater.set_state(state)
        advance(loop, until_steps, **options)

    monkeypatch.setattr(kind, "advance", poisoned)


@pytest.mark.parametrize("at", [pytest.param(100, marks=EXHAUSTIVE), 250])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_loss_diverges(loop, at, settings_for, weights_at, monkeypatch):
    settings, expected = settings_for(loop), weights_at(loop, at - 1)
    poison(monkeypatch, {"host": HostLoop, "offline": OfflineLoop}.get(loop, CompiledLoop), at)
    with pytest.raises(RunError, match=f"loss became NaN.*weights of step {at - 1} are saved"):
        run(settings)
    assert_identical(params(), expected)
    assert_carries_on(settings)
    assert_identical(params(), weights_at(loop, 300))


@pytest.mark.parametrize("at", EARLY_AND_LATE)
@pytest.mark.parametrize(
    ("loop", "fault"),
    [
        *(("host", fault) for fault in ("raise", "exit", "reward", "build")),
        pytest.param("offline", "raise", marks=EXHAUSTIVE),
        pytest.param("offline", "build", marks=EXHAUSTIVE),
        pytest.param("compiled", "build", marks=EXHAUSTIVE),
    ],
)
def test_an_evaluation_fails(loop, fault, at, settings_for, weights_at):
    def arm(record):
        if record["steps"] == at:
            Path("armed").write_text(fault)
            if loop == "compiled":  # Its environment is written in JAX.
                patch.setattr("bellmax.envs.Task.open", None)

    settings = settings_for(loop) | EVALUATED
    if loop != "compiled":
        settings |= {"env": Armed} | ({"preset": "dqn/cartpole"} if loop == "host" else {})
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(RunError, match=f"In evaluation: .*saved at step {at}"),
    ):
        run(settings, callback=arm)
    assert_identical(params(), weights_at(loop, at))
    if best := bellmax.Run("run").summary["best"]:
        assert_identical(params("best"), weights_at(loop, best["steps"]))
    assert bool(best) == (at > 100)
    Path("armed").unlink()
    assert_carries_on(settings)
    assert_identical(params(), weights_at(loop, 300))
    assert [r["steps"] for r in bellmax.Run("run").metrics if "eval/return" in r] == [100, 200, 300]


@pytest.mark.parametrize(("at", "code", "status"), [(100, 0, "stopped"), (200, 3, "failed")])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_callback_exits(loop, at, code, status, settings_for, weights_at, caplog):
    settings = settings_for(loop) | {"checkpoint_steps": 150}
    with pytest.raises(SystemExit) as raised:
        run(settings, callback=lambda record: record["steps"] == at and sys.exit(code))
    assert raised.value.code == code and f"saved at step {at}" in caplog.text
    assert_identical(params(), weights_at(loop, at))
    assert_carries_on(settings, status)


@contextlib.contextmanager
def filling_disk(at, fits):
    """Yields a callback. From step `at` on, only files whose names `fits` accepts are written."""
    write = files.write

    def write_if_it_fits(path, data):
        if not fits(path.name):
            with files.writing(path):
                raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with pytest.MonkeyPatch.context() as patch:
        yield lambda r: r["steps"] == at and patch.setattr(files, "write", write_if_it_fits)


@pytest.mark.parametrize("at", [pytest.param(200, marks=EXHAUSTIVE), 300])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_disk_has_room_only_for_the_weights(loop, at, settings_for, weights_at):
    with (
        filling_disk(at, lambda name: "weights" in name or "manifest" in name) as callback,
        pytest.raises(RunError, match=f"No space left.*weights of step {at} are saved"),
    ):
        run(settings_for(loop), callback=callback)
    assert_identical(params(), weights_at(loop, at))
    assert_carries_on(settings_for(loop))


def test_a_summary_names_no_best_that_was_not_saved(cli):
    with (
        filling_disk(100, lambda name: "summary" in name) as callback,
        pytest.raises(RunError, match="saved at step 0"),
    ):
        run(SETTINGS | EVALUATED, callback=callback)
    assert bellmax.Run("run").summary["best"] is None
    for command in (["eval", "run"], ["export", "run", "--out=policy"]):
        status, _, err = cli(*command)
        assert status == 2 and "step 0, before any update" in err
    with pytest.raises(UserError, match="before any update"):
        bellmax.load("run")


def test_eval_names_the_step_of_an_older_checkpoint(cli):
    with filling_disk(300, lambda name: False) as callback, pytest.raises(RunError):
        run(SETTINGS, callback=callback)
    status, _, err = cli("eval", "run", "--episodes=1")
    assert status == 0 and err.count("weights of step 200. run reached step 300") == 1


def test_a_second_interrupt_keeps_the_weights(weights_at):
    settings = SETTINGS | {"env": functools.partial(Failing, "second Ctrl-C", 250)}
    settings["preset"] = "dqn/cartpole"
    with pytest.raises(KeyboardInterrupt):
        run(settings)
    assert_identical(params(), weights_at("host", 249))
    assert_carries_on(settings, "interrupted")


def test_a_deleted_folder_is_written_again():
    whole = outcome(run(SETTINGS, "whole"))
    run(SETTINGS, callback=lambda record: record["steps"] == 250 and shutil.rmtree("run"))
    assert_identical(outcome("run"), whole)
    assert {path.name for path in Path("run").iterdir()} >= {"config.json", "metrics.jsonl"}


def test_a_lost_folder_is_not_called_saved():
    def replace_with_a_file(record):
        if record["steps"] == 250:
            shutil.rmtree("run")
            Path("run").touch()

    with pytest.raises(RunError, match="Nothing is saved"):
        run(SETTINGS, callback=replace_with_a_file)


@pytest.mark.parametrize("name", ["metrics.jsonl", "summary.json", "events.out.tfevents.bellmax"])
def test_a_file_that_cannot_be_written_does_not_stop_training(name, weights_at, caplog):
    def block(record):
        if record["steps"] == 100:
            Path("run", name).unlink(missing_ok=True)
            Path("run", name).mkdir()

    trained = run(SETTINGS, callback=block)
    assert trained.summary["status"] == "finished" and len(trained.metrics) == 6
    assert caplog.text.count("The run goes on") == 1
    assert_identical(params(), weights_at("host", 300))


@pytest.mark.parametrize("no_curves", [None])  # This overrides the fixture.
def test_the_curve_needs_no_latex_and_may_fail(no_curves, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    with matplotlib.rc_context({"text.usetex": True}):
        assert (run(SETTINGS).path / "curve.png").exists()
    monkeypatch.setattr(recorder.curve, "draw", None)
    assert run(SETTINGS, "other").summary["status"] == "finished"
    assert "Skipped the learning curve" in caplog.text


def unreliable_metrics(obs, info):
    if obs[0] > 0:
        return {"missing": info["missing"]}
    return {"one": 1, "bad": np.nan}


def test_a_metrics_function_that_fails_does_not_stop_training(cli):
    metrics = f"--metrics={__name__}:unreliable_metrics"
    status, _, err = cli("train", "--out=run", *flags(SETTINGS), metrics)
    assert status == 0 and err.count("The run goes on") == 2
    names = {name for record in bellmax.Run("run").metrics for name in record}
    assert {name for name in names if name.startswith("user/")} == {"user/one"}


def test_an_updates_metric_other_than_the_loss_may_be_nan():
    names = []
    sums = np.array(add(zero_sums(), {"loss": jnp.float32(2), "kl": jnp.float32(np.nan)}, names))
    assert UpdateMetrics(UpdateSchedule(0, 1.0, 1), names).drain(sums, 1) == {"loss": 2}
