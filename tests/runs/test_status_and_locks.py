"""A run's status, logs and locks stay correct, however it ends."""

import errno
import fcntl
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import bellmax
from bellmax import Interrupted, UserError
from bellmax.storage import locks
from bellmax.storage.drafts import drafting
from bellmax.storage.folder import RunFolder
from tests.helpers import ROOT, TINY, assert_identical, flags, logged_steps, outcome, start, train

EVALUATED = TINY | {"eval_episodes": 1, "eval_steps": 100}
ENV = os.environ | {"PYTHONPATH": str(ROOT)}
DIES_HOLDING_THE_LOCK = """
import fcntl, os, pathlib, sys
def flock(*_): raise OSError(int(sys.argv[1]), "")
fcntl.flock = flock
from bellmax.storage import locks
with locks.acquire(pathlib.Path("lock")): os._exit(0)
"""


class Killed(BaseException):
    """Leaves the disk as `kill -9` would."""


def die_at(steps):
    def callback(record):
        if record["steps"] == steps and "eval/return" in record:
            raise Killed

    return callback


def final_score(folder):
    report = bellmax.report(folder, out="report", resamples=100)
    return next(row["value"] for row in report.estimates if row["env"])


def wait_for(process, out, steps):
    while logged_steps(out) < steps:
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.mark.slow
def test_a_killed_extension_is_not_finished():
    train(changes=EVALUATED)
    old_summary = Path("run/summary.json").read_bytes()
    with pytest.raises(Killed):
        bellmax.train(out="run", settings=EVALUATED | {"steps": 900}, callback=die_at(500))
    assert json.loads(Path("run/summary.json").read_bytes())["status"] == "running"
    Path("run/summary.json").write_bytes(old_summary)  # As earlier versions left it.
    with pytest.raises(UserError, match="is unfinished, at step 500"):
        final_score("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        "short",
        pytest.param("no summary", marks=pytest.mark.exhaustive),
        pytest.param("missing", marks=pytest.mark.exhaustive),
        pytest.param("garbled", marks=pytest.mark.exhaustive),
    ],
)
def test_a_damaged_log_is_read_from_the_checkpoint_or_left_out(damage):
    run, log = train(changes=EVALUATED), Path("run/metrics.jsonl")
    records, score, lines = run.metrics, final_score(run), log.read_text().splitlines(True)
    {
        "short": lambda: log.write_text("".join(lines[:-1])),
        "missing": log.unlink,
        "garbled": lambda: log.write_text("".join([*lines[:2], "\0\0\n", *lines[3:]])),
        "no summary": Path("run/summary.json").unlink,
    }[damage]()
    assert (run.metrics, final_score(run)) == (records, score)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UserError, match=r"lost part of its log|unfinished"):
        final_score(run)


@pytest.mark.slow
def test_a_running_tensorboard_follows_a_resume():
    with pytest.raises(Killed):
        bellmax.train(out="run", settings=EVALUATED, callback=die_at(200))
    board = EventAccumulator("run", size_guidance={"tensors": 0})
    assert [event.step for event in board.Reload().Tensors("epsilon")] == [50, 100, 150, 200]
    train(changes=EVALUATED)
    train(changes=EVALUATED | {"steps": 500})
    for reader in (board, EventAccumulator("run", size_guidance={"tensors": 0})):
        assert [event.step for event in reader.Reload().Tensors("epsilon")] == [*range(50, 501, 50)]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_run_survives_a_closed_pipe_and_saves_on_sighup():
    settings = TINY | {"steps": 10**8, "processes": 1}
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    process = start(
        "train", "--out=run", *flags(settings), stderr=subprocess.STDOUT, start_new_session=True
    )
    signal.signal(signal.SIGHUP, before)
    try:
        process.stdout.close()  # As `| head` does.
        while logged_steps("run") < 200:
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGHUP)
        assert process.wait(timeout=300) == 128 + signal.SIGHUP
    finally:
        process.kill()
    summary = bellmax.Run("run").summary
    assert summary["status"] == "interrupted" and summary["steps"] >= 200


@pytest.mark.slow
@pytest.mark.exhaustive
def test_killed_fine_tuning_with_demonstrations_resumes_exactly():
    source = train("source")
    demos = bellmax.collect(source, steps=100, out="demos", progress=False)
    settings = EVALUATED | {"start_from": source.path, "demos": demos.path, "steps": 900}
    settings |= {"agent.demo_margin": 0.8, "checkpoint_steps": 170}
    whole, rng = train("whole", settings), random.Random(0)
    for steps in sorted(rng.sample(range(50, 700), 2)):
        process = start("train", "--out=run", *flags(settings))
        wait_for(process, "run", steps)
        time.sleep(rng.random() / 50)
        process.kill()
        process.communicate()
    run = train("run", settings)
    assert_identical(outcome(run), outcome(whole))
    assert run.summary["best"] == whole.summary["best"]
    assert_identical(*(RunFolder(r).checkpoints.newest().load("best") for r in (run, whole)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_draft(number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(Interrupted, match="was not written"), drafting("data/a", "m") as draft:
            (draft / "part").touch()
            signal.raise_signal(number)
    finally:
        signal.signal(number, before)
    assert list(Path().iterdir()) == []


def test_the_draft_of_a_killed_process_is_removed_and_a_live_one_is_not():
    with subprocess.Popen(["true"]) as dead:
        pass
    with drafting("a", "m") as live:
        orphan = live.with_name(live.name.replace(f"-{os.getpid()}-", f"-{dead.pid}-"))
        orphan.mkdir()
        with drafting("a", "m"):
            assert live.exists() and not orphan.exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize(
    "number",
    [
        errno.ENOLCK,
        pytest.param(errno.ENOSYS, marks=pytest.mark.exhaustive),
        pytest.param(errno.ENOTSUP, marks=pytest.mark.exhaustive),
    ],
)
def test_a_drive_without_locks_still_keeps_a_second_process_out(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with locks.acquire(Path("lock")), pytest.raises(locks.Held, match="delete lock"):
        locks.acquire(Path("lock"))
    subprocess.run([sys.executable, "-c", DIES_HOLDING_THE_LOCK, str(number)], check=True, env=ENV)
    with locks.acquire(Path("lock"), wait_seconds=2):
        pass
