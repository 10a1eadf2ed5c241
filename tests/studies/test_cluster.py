import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import bellmax
from bellmax.storage.folder import RunFolder
from bellmax.studies.pool import Needs
from bellmax.studies.worker import Order
from tests.helpers import ROOT, TINY, assert_identical, logged_steps, outcome

# Ray reads these when it is imported. The first keeps it on loopback, on any system.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_DISABLE_IMPORT_WARNING"] = "1"
pytest.importorskip("ray")

from ray._private import ray_constants
from ray.cluster_utils import Cluster

from bellmax.studies.cluster import RayPool, connected, forwarded_variables

COMMON = {name: value for name, value in TINY.items() if name not in ("agent", "env")}


def error_of(handle):
    while not handle.is_done():
        time.sleep(0.1)
    return handle.error()


def test_ray_gets_the_settings_of_jax_and_the_trackers_but_no_secret():
    public = {
        "JAX_ENABLE_X64": "1",
        "XLA_FLAGS": "--xla_dump_to=/tmp --xla_gpu_autotune_level=0",
        "MLFLOW_TRACKING_URI": "http://127.0.0.1:5000",
        "WANDB_PROJECT": "pong",
    }
    secrets = ["WANDB_API_KEY", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"]
    others = dict.fromkeys([*secrets, "AWS_SECRET_ACCESS_KEY", "HOME", "WANDB_SERVICE"], "x")
    others["MLFLOW_REGISTRY_URI"] = "postgresql://me:word@127.0.0.1/db"
    others["WANDB_BASE_URL"] = "http://127.0.0.1/?sig=word"
    assert forwarded_variables(public | others) == public


@pytest.fixture
def cluster(monkeypatch):
    """Starts two nodes on loopback, whose working folder lacks the user's files."""
    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray would listen beyond loopback."
    Path("elsewhere").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("elsewhere")
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
            patch.undo()
            yield nodes
        finally:
            nodes.shutdown()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ray_gives_the_local_results_after_a_worker_is_killed(cluster):
    Path("shipped_loss.py").write_text((ROOT / "examples/loss.py").read_text())
    settings = COMMON | {"steps": 5000, "checkpoint_steps": 500}
    settings["agent.loss"] = "shipped_loss:log_cosh"
    run, killed = Path("study/qrdqn/CartPole-v1/seed-0").resolve(), []

    def kill_its_worker():
        deadline = time.monotonic() + 300

        def wait_for(steps):
            while logged_steps(run) <= steps and time.monotonic() < deadline:
                time.sleep(0.01)

        wait_for(0)  # Finding the worker is slow, so it starts early.
        for process in psutil.Process().children(recursive=True):
            if process.status() != "zombie" and f"{run}.log" in str(process.open_files()):
                wait_for(500)
                os.kill(process.pid, signal.SIGKILL)
                killed.append(process.pid)
                return

    killer = threading.Thread(target=kill_its_worker)
    killer.start()
    runs = bellmax.sweep(
        "qrdqn", "CartPole-v1", seeds="0-1", out="study", settings=settings, ray=cluster.address
    )
    killer.join()
    assert killed and [one["status"] for one in runs] == ["finished"] * 2
    assert "Resumed at step" in Path(f"{run}.log").read_text()
    local = bellmax.train("qrdqn", "CartPole-v1", seeds="0-1", settings=settings, progress=False)
    assert_identical([outcome(one["path"]) for one in runs], [outcome(one) for one in local])


@pytest.mark.slow
def test_a_ray_task_reserves_its_memory_and_sees_the_callers_variables(cluster, monkeypatch):
    def report(*_):
        import ray

        reserved = ray.get_runtime_context().get_assigned_resources()["memory"]
        return reserved, os.environ.get("WANDB_PROJECT"), os.environ.get("WANDB_API_KEY")

    monkeypatch.setenv("WANDB_PROJECT", "pong")
    monkeypatch.setenv("WANDB_API_KEY", "secret")
    monkeypatch.setattr("bellmax.studies.worker.run_remotely", report)
    with connected(cluster.address):
        handle = RayPool(None, Needs(1, 7e8, uses_gpu=False), Path.cwd()).start(None)
        assert error_of(handle) == (7e8, "pong", None)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_cancelled_ray_run_is_not_restarted(cluster):
    def order(name, steps):
        out = Path(name).resolve()
        given = {"preset": None, "names": []}
        return Order(TINY | {"steps": steps}, given, out, out.with_suffix(".log"))

    with connected(cluster.address):
        pool = RayPool(None, Needs(1, 1e6, uses_gpu=False), Path.cwd())
        pruned = pool.start(order("pruned", 10**8))
        while not logged_steps("pruned"):
            assert not pruned.is_done()
            time.sleep(0.1)
        pruned.kill()
        assert error_of(pool.start(order("next", 400))) is None
        with RunFolder("pruned").locked():
            assert "Resumed" not in Path("pruned.log").read_text()
