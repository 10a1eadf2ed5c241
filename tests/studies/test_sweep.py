import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

import bellmax
from bellmax.runs.progress import Progress
from bellmax.storage import studies
from bellmax.storage.folder import RunFolder
from bellmax.studies.pool import LocalRun
from tests.helpers import (
    ROOT,
    TINY,
    assert_identical,
    contents,
    flags,
    logged_steps,
    outcome,
    start,
)

COMMON = {name: value for name, value in TINY.items() if name not in ("agent", "env")}
SWEEP = ["sweep", "--envs=CartPole-v1", "--out=study", *flags(COMMON)]


def test_a_dry_run_lists_every_combination_and_writes_nothing(cli):
    status, out, _ = cli(
        *(*SWEEP, "--agents=dqn,iqn", "--envs=CartPole-v1,Acrobot-v1", "--seeds=0-1,5"),
        *("--variant.long=--agent.n_step=9", "--variant.../up=--agent=c51 --noagent.double"),
        *("--grid.agent.torso.sizes=4,4;8", "--dry_run", "--json"),
    )
    runs = json.loads(out)
    assert (status, len(runs), {run["status"] for run in runs}) == (0, 5 * 2 * 2 * 3, {"new"})
    assert {run["method"] for run in runs} == {
        f"{method} torso.sizes={sizes}"
        for method in ("dqn", "iqn", "dqn+long", "iqn+long", "../up")
        for sizes in ("4,4", "8")
    }
    paths = {Path(run["path"]).resolve() for run in runs}
    assert len(paths) == len(runs) and {path.parents[2] for path in paths} == {Path.cwd() / "study"}
    assert not list(Path().iterdir())


def test_a_grid_applies_to_the_methods_that_have_its_setting():
    variants = {"mine": {"agent.loss": "examples.loss:log_cosh"}, "fixed": {"agent.n_step": 2}}
    grid = {"agent.loss.width": ["1e-1", 2], "agent.n_step": [1]}
    runs = bellmax.sweep("iqn", "CartPole-v1", variants=variants, grid=grid, out="s", dry_run=True)
    assert [run["method"] for run in runs] == [
        *("iqn n_step=1", "iqn+mine loss.width=0.1 n_step=1", "iqn+mine loss.width=2.0 n_step=1"),
        "iqn+fixed",
    ]


def test_sweep_over_the_former_memory_size_keeps_its_runs(cli):
    shutil.copytree(ROOT / "tests/data/recurrent-sweep-format-1", "study")
    command = ["sweep", "--agents=recurrent_ppo", "--envs=CartPole-v1", "--out=study", "--json"]
    command += ["--grid.agent.memory=none,gru", "--grid.agent.memory.size=4", "--steps=48"]
    command += ["--num_envs=3", "--agent.segment_steps=8", "--agent.dense_size=4"]
    command += ["--agent.torso.sizes=4", "--eval_episodes=1"]
    for _ in range(2):  # The first launch rewrites sweep.json in the current format.
        status, out, error = cli(*command)
        assert status == 0 and "0 are left to train" in error, error
        assert {run["method"]: Path(run["path"]).parts[1] for run in json.loads(out)} == {
            "recurrent_ppo memory=none": "recurrent_ppo-memory_size=none",
            "recurrent_ppo memory=gru memory.size=4": "recurrent_ppo-memory_size=4",
        }


def test_manifest_cannot_place_a_run_outside_the_sweep():
    Path("study").mkdir()
    studies.write_sweep(Path("study"), [studies.Planned("dqn", "CartPole-v1", 0, "../other")])
    with pytest.raises(bellmax.UserError, match="lies outside the sweep"):
        bellmax.sweep("dqn", "CartPole-v1", out="study", dry_run=True)


@pytest.mark.slow
def test_sweep_trains_a_plug_in_survives_a_crash_and_is_reported(cli):
    Path("new_loss.py").write_text((ROOT / "examples/loss.py").read_text())
    command = [*SWEEP, "--agents=qrdqn", "--eval_episodes=1", "--eval_steps=100%", "--workers=1"]
    command += ["--variant.wild=--agent.optimizer.learning_rate=1e30"]
    command += ["--variant.mine=--agent.loss=new_loss:log_cosh --agent.loss.width=2"]
    status, out, error = cli(*command)
    assert [line.split()[0] for line in out.splitlines()] == ["finished", "failed", "finished"]
    assert status == 1 and "NaN or infinite" in out and "[3/3]" in error
    mine = bellmax.Run("study/qrdqn+mine/CartPole-v1/seed-0")
    assert mine.settings["agent.loss.width"] == 2
    before = contents("study")
    assert cli(*command[:-2], command[-1])[0] == 0 and contents("study") == before
    Path("new_loss.py").write_text(Path("new_loss.py").read_text().replace("log(2)", "log(2.0)"))
    assert "new_loss:log_cosh has been edited" in cli(*command, "--dry_run")[2]
    assert "only its budget may grow" in cli(*command, "--batch_size=9")[2]

    status, out, _ = cli("report", "study", "--out=report", "--resamples=100")
    assert status == 0 and "qrdqn+wild on CartPole-v1, seed 0, crashed: The loss" in out
    assert Path("report/curves.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_stopped_sweep_resumes_exactly():
    settings = COMMON | {"steps": 5000}
    command, run = [*SWEEP, "--agents=dqn", *flags(settings)], "study/dqn/CartPole-v1/seed-0"
    process = start(*command)
    while not logged_steps(run) and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    assert "with every run saved" in process.communicate()[1] and process.returncode == 143
    given = {"agents": ["dqn"], "envs": "CartPole-v1", "out": "study", "settings": settings}
    assert bellmax.sweep(**given, dry_run=True)[0]["status"] == "unfinished"
    assert bellmax.sweep(**given, progress=False)[0]["status"] == "finished"
    alone = bellmax.train("dqn", "CartPole-v1", settings=settings, progress=False)
    assert_identical(outcome(run), outcome(alone))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_workers_of_a_killed_sweep_save_and_exit():
    settings = COMMON | {"steps": 10**8, "processes": 1, "checkpoint_steps": 10**8}
    run = "study/dqn/CartPole-v1/seed-0"
    process = start(*SWEEP, "--agents=dqn", *flags(settings))
    while not logged_steps(run) and process.poll() is None:
        time.sleep(0.01)
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    deadline = time.monotonic() + 120
    while (alive := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for survivor in alive:
        survivor.kill()
    # The run's worker, its environment's worker, and loky's two resource trackers.
    assert len(family) == 4 and not alive
    saved = RunFolder(run).checkpoints.scan(required=True).header
    assert saved["status"] == "interrupted" and saved["steps"] >= logged_steps(run) > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_killed", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_stopped_sweep_reports_whether_its_runs_are_saved(monkeypatch, is_killed):
    run, interrupt = "study/dqn/CartPole-v1/seed-0", LocalRun.interrupt

    def stop_once_it_trains(*_):
        if logged_steps(run):
            signal.raise_signal(signal.SIGTERM)

    def kill_and_interrupt(handle):
        os.kill(handle.process.pid, signal.SIGKILL)
        interrupt(handle)

    monkeypatch.setattr(Progress, "show", stop_once_it_trains)
    if is_killed:
        monkeypatch.setattr(LocalRun, "interrupt", kill_and_interrupt)
    settings = COMMON | {"steps": 10**8, "checkpoint_steps": 10**8}
    message = "seed-0 could not save" if is_killed else "with every run saved"
    with pytest.raises(bellmax.Interrupted, match=message):
        bellmax.sweep("dqn", "CartPole-v1", out="study", settings=settings)
    saved_steps = RunFolder(run).checkpoints.scan(required=True).header["steps"]
    assert (saved_steps >= logged_steps(run)) != is_killed


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_waits_for_a_run_that_is_still_being_saved():
    run = Path("study/dqn/CartPole-v1/seed-0")
    with RunFolder(run).locked():
        process = start(*SWEEP, "--agents=dqn")
        log = run.with_suffix(".log")
        while process.poll() is None and not (log.exists() and "Waiting" in log.read_text()):
            time.sleep(0.01)
    out, error = process.communicate()
    assert out.split()[0] == "finished", out + error


@pytest.mark.slow
@pytest.mark.exhaustive
def test_worker_that_exits_fails_its_run_with_the_exit_status():
    wrapper = "tests.studies.troubles:Exits(run='study/dqn/CartPole-v1/seed-0')"
    settings = COMMON | {"wrappers": wrapper}
    (run,) = bellmax.sweep("dqn", "CartPole-v1", out="study", settings=settings, progress=False)
    reason = "The run's process exited with status 0."
    assert (run["status"], run["error"]) == ("failed", reason)
    *_, bar, last = Path(f"{run['path']}.log").read_text().splitlines()
    assert "%|" in bar and last == reason


@pytest.mark.slow
@pytest.mark.exhaustive
def test_progress_never_falls_when_episodes_outlast_the_expected_steps(monkeypatch):
    counts = []
    monkeypatch.setattr(Progress, "show", lambda _, now, *rest: counts.append(now["steps"]))
    settings = COMMON | {"steps": None, "schedule_steps": 50, "episodes": 150, "log_steps": 100}
    bellmax.sweep("dqn", "CartPole-v1", out="study", settings=settings)
    assert counts == sorted(counts) and counts[-1] == 50 and counts.count(50) > 1


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_sweep_that_starts_from_a_run_can_be_continued():
    source = bellmax.train(out="source", settings=TINY, progress=False)
    given = {"agents": "dqn", "envs": "CartPole-v1", "out": "study", "start_from": "source"}
    (run,) = bellmax.sweep(**given, settings=COMMON, progress=False)
    assert bellmax.Run(run["path"]).settings["start_from"] == str(source.path.resolve())
    assert bellmax.sweep(**given, settings=COMMON, dry_run=True)[0]["status"] == "finished"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--agents=dqn,iqn"),
        (["--agents=dqn,pqn"], "pqn on CartPole-v1: --warmup_steps is not used"),
        (["--agents=dqn", "--envs=CartPole-v9"], "Did you mean CartPole-v1"),
        (["--agents=dqn", "--seed=3"], "--seeds in place of --seed"),
        (["--agents=dqn", "--grid.agent.gama=0.9,0.8"], "--agent.gamma"),
        (["--agents=dqn", "--grid.agent.gamma="], "has no values"),
        (["--variant.a=--agent.gamma=0.9"], "has no agent"),
        (["--agents=dqn", "--variant.a=gamma"], "In --variant.a"),
        (["--agents=dqn", "--variant.a=--agent=c51", "--variant.A=--agent=iqn"], "share a folder"),
        (["--agents=dqn", "--workers=0"], "at least 1"),
    ],
)
def test_mistakes_are_explained_before_anything_starts(cli, arguments, words):
    status, _, error = cli(*SWEEP, *arguments)
    assert status == 2 and words in error
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_parent_never_opens_an_accelerator():
    """Building this environment starts JAX, which would fail if it tried to use CUDA."""
    arguments = "--agents=dqn", "--envs=tests.device_tasks:Chain", "--out=study", "--dry_run"
    process = start("sweep", *arguments, variables={"JAX_PLATFORMS": "cuda"})
    out, err = process.communicate()
    assert (process.returncode, out.split()[0]) == (0, "new"), err
