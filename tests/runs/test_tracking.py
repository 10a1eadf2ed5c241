import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import bellmax
from bellmax import UserError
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

    live = []
    settings = TINY | {"track": "mlflow", "checkpoint_steps": 300}
    bellmax.train(out="run", settings=settings, callback=lambda _: live.append(len(sent()[1])))
    assert live == list(range(1, 9))
    lose_the_newest_checkpoint("run")
    with monkeypatch.context() as outage:
        outage.setattr(type(client), "log_batch", None)
        run = train(changes=settings | {"steps": 500})
    assert caplog.text.count("did not take a record") == 1 and run.summary["steps"] == 500
    train(changes=settings | {"steps": 500})
    found, history = sent()
    assert sorted((m.step, m.value) for m in history) == [
        (record["steps"], record["epsilon"]) for record in run.metrics
    ]
    assert (found.info.status, found.data.params["agent"]) == ("FINISHED", "dqn")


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
    with pytest.raises(UserError, match="pip install wandb"):
        train(track="wandb")
    assert not Path("run").exists()
