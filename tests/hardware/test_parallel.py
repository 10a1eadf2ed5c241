"""One agent on several devices and hosts. Each test needs a fresh JAX, so it starts processes."""

import json
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import bellmax
from tests.envs.cases import with_exhaustive
from tests.helpers import (
    ROOT,
    TINY,
    TINY_PPO,
    assert_identical,
    flags,
    logged_steps,
    outcome,
    start,
)

REPLAY = TINY | {"num_envs": 4, "agent.replay": "prioritized", "schedule_steps": 400}
CASES = {
    "host": REPLAY | {"overlap": True},
    "rollout": TINY_PPO | {"num_envs": 8, "agent.novelty": None, "schedule_steps": 400},
    "compiled": REPLAY | {"loop": "compiled", "agent.replay": "uniform"},
}
ON_FOUR = """
import json, sys, bellmax
for name, settings in json.loads(sys.argv[1]).items():
    for steps in (200, 400):
        bellmax.train(out=name, num_devices=4, settings=settings | {"steps": steps}, progress=False)

import jax
from bellmax.hardware import device
from bellmax.training import HostLoop
jax.config.update("jax_transfer_guard_device_to_device", "disallow_explicit")
settings = json.loads(sys.argv[2]) | {"frame_store": "device"}
with device.using("cpu:1"), HostLoop(bellmax.configure(settings=settings)) as loop:
    loop.advance(100)
    updater = loop._updater
    arrays = jax.tree.leaves((updater.acting, updater._packed, loop._source.frames.array))
    assert loop.updates and {one.id for array in arrays for one in array.devices()} == {1}
"""


def assert_close(run, settings):
    alone = bellmax.train(out=f"{run}-alone", settings=settings, progress=False)
    found, expected = outcome(run), outcome(alone)
    assert found["records"][-1]["updates"] > 5
    assert found["records"][-1]["episodes"] == expected["records"][-1]["episodes"]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4),
        found["weights"],
        expected["weights"],
    )


@pytest.mark.slow
@pytest.mark.parametrize("names", with_exhaustive([["host"]], [["rollout", "compiled"]]))
def test_four_devices_match_one_and_a_chosen_device_holds_all_arrays(monkeypatch, names):
    cases = {name: CASES[name] for name in names}
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run(
        [sys.executable, "-c", ON_FOUR, json.dumps(cases), json.dumps(CASES["host"])], check=True
    )
    for name, settings in cases.items():
        assert (
            json.loads((bellmax.Run(name).path / "config.json").read_text())["device"] == "4 x cpu"
        )
        assert_close(name, settings)


def on_two_hosts(settings, *, interrupt=False):
    """Trains `run` in two processes. Returns their exit statuses and host 0's standard error."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        team = ["--num_hosts=2", f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
    arguments = ["train", *flags(settings), "--out=run", *team]
    hosts = [start(*arguments, f"--host_index={index}") for index in range(2)]
    try:
        if interrupt:
            while not logged_steps("run") and hosts[0].poll() is None:
                time.sleep(0.01)
            hosts[1].send_signal(signal.SIGTERM)
        errors = [host.communicate(timeout=180)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    print(*errors)
    return [host.returncode for host in hosts], errors[0]


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "interrupt"), with_exhaustive([(120, False)], [(600, True)]))
def test_two_hosts_match_one_and_stop_and_resume_together(steps, interrupt):
    settings = REPLAY | {"steps": steps, "agent.optimizer.learning_rate": 1e-4}
    if interrupt:
        assert on_two_hosts(settings, interrupt=True)[0] == [143, 143]
        assert bellmax.Run("run").summary["steps"] < steps
    statuses, messages = on_two_hosts(settings)
    assert statuses == [0, 0] and ("Resumed at step" in messages) == interrupt
    assert_close("run", settings)
    assert_identical(*(outcome(run)["loop"]["envs"] for run in ("run", "run-alone")))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"num_devices": 64}, "JAX_NUM_CPU_DEVICES=64"),
        ({"num_hosts": 2}, "--coordinator=ADDRESS:PORT"),
        ({"host_index": 1}, "below --num_hosts=1"),
    ],
)
def test_mistakes_are_explained(given, words):
    with pytest.raises(bellmax.UserError, match=words):
        bellmax.train(settings=TINY, **given)
