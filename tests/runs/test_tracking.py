import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import bellmax
from bellmax import UserError
from bellmax.runs.watching import services, tracking
from bellmax.storage.folder import RunFolder
from tests.helpers import ROOT, TINY, train

pytestmark = pytest.mark.slow


def lose_the_newest_checkpoint(run):
    """As if the run had been killed after it sent its last records."""
    for path in RunFolder(run).checkpoints.newest().folder.iterdir():
        path.unlink()


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('store.db').absolute()}")
    return pytest.importorskip("mlflow").MlflowClient()


def test_mlflow_gets_each_record_once_through_a_kill_an_outage_and_an_extension(
    client, monkeypatch, caplog
):
    def sent():
        (found,) = client.search_runs([client.get_experiment_by_name("bellmax").experiment_id])
        return found, client.get_metric_history(found.info.run_id, "epsilon")

    def count_once_sent(record):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            with contextlib.suppress(AttributeError, ValueError):  # It is not open yet.
                if record["steps"] in [metric.step for metric in sent()[1]]:
                    break
            time.sleep(0.01)
        live.append(len(sent()[1]))

    monkeypatch.setattr(tracking, "_GATHER_SECONDS", 0.01)
    live = []
    settings = TINY | {"track": "mlflow", "checkpoint_steps": 300}
    bellmax.train(out="run", settings=settings, callback=count_once_sent)
    assert live == list(range(1, 9))
    lose_the_newest_checkpoint("run")
    with monkeypatch.context() as outage:
        outage.setattr(services.SERVICES["mlflow"], "send", None)
        run = train(changes=settings | {"steps": 500})
    assert caplog.text.count("is not accepting records") == 1 and run.summary["steps"] == 500
    train(changes=settings | {"steps": 500})
    found, history = sent()
    assert sorted((m.step, m.value) for m in history) == [
        (record["steps"], record["epsilon"]) for record in run.metrics
    ]
    assert (found.info.status, found.data.params["agent"]) == ("FINISHED", "dqn")


def test_a_run_ends_normally_while_its_server_never_answers(client, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert train(track="mlflow").summary["status"] == "finished"
        assert "bellmax-mlflow" in [thread.name for thread in threading.enumerate()]
    assert caplog.text.count("is not accepting records (no answer in") == 1


def test_records_are_sent_in_order_once_a_failed_service_is_back(monkeypatch):
    taken, failures, is_complete = [], [OSError("down")] * 2, threading.Event()

    class Flaky(services.Service):
        def open(self, folder, settings, known):
            known.update(id="run", sent=0)

        def send(self, number, records):
            if number == 1 and failures:
                raise failures.pop()
            taken.extend(record["steps"] for record in records)
            if number == 2:
                is_complete.set()

        def close(self, status):
            taken.append(status)

    monkeypatch.setitem(services.SERVICES, "flaky", Flaky)
    for name, value in (("_RETRY_SECONDS", 0.01), ("_GATHER_SECONDS", 0.01), ("_BATCH_RECORDS", 1)):
        monkeypatch.setattr(tracking, name, value)
    tracker = tracking.Tracker(RunFolder(Path.cwd()), {}, "flaky")
    tracker.send([{"steps": steps} for steps in (10, 20, 30)])
    assert is_complete.wait(60)
    tracking.finish({tracker: "finished"})
    assert taken == [10, 20, 30, "finished"]
    assert json.loads(Path("tracking.json").read_text())["flaky"] == {"id": "run", "sent": 3}


@pytest.mark.exhaustive
def test_processes_that_start_together_share_one_new_store(client):
    script = (
        "import pathlib, sys; from bellmax.runs.watching import services; import mlflow; "
        "print(flush=True); sys.stdin.read(); "
        "services.SERVICES['mlflow']().open(pathlib.Path(), {}, {})"
    )
    address = f"sqlite:///{Path('new.db').absolute()}"
    variables = os.environ | {"MLFLOW_TRACKING_URI": address, "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [
        subprocess.Popen([sys.executable, "-c", script], env=variables, **pipes) for _ in "abc"
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    store = type(client)(address)
    assert len(store.search_runs([store.get_experiment_by_name("bellmax").experiment_id])) == 3


@pytest.mark.exhaustive
def test_wandb_continues_one_run_offline():
    pytest.importorskip("wandb")
    here = str(Path.cwd())
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": here}
    script = (
        "from tests.helpers import train; train(track='wandb'); train(track='wandb', steps=500)"
    )
    environment = os.environ | variables | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    logs = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    known = json.loads(Path("run/tracking.json").read_text())["wandb"]
    assert {log.name for log in logs} == {f"run-{known['id']}.wandb"}
    rows = [row for log in logs for row in history_of(log)]
    assert [(row["steps"], row["epsilon"]) for row in rows] == [
        (record["steps"], record["epsilon"]) for record in bellmax.Run("run").metrics
    ]


def history_of(path):
    """The rows in W&B's offline log, which is LevelDB's: blocks of 32 KiB that hold fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, message = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % 32768) < 7:
            place += left
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        message += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):
            items, message = Record.FromString(message).history.item, b""
            if items:
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json) for item in items
                }


def test_a_missing_library_is_named_before_anything_is_written(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pip install .wandb"):
        train(track="wandb")
    assert not Path("run").exists()
