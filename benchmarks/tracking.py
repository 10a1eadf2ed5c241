"""Training's speed while an MLflow server on loopback dies, and sweeps into a new local store.

The server is the `mlflow` command of the full package, which `--mlflow` names.
"""

import argparse
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

import bellmax

RUN = {
    "agent": "dqn",
    "env": "CartPole-v1",
    "steps": 120_000,
    "log_steps": 1_000,
    "eval_episodes": 0,
}


def serve(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--host=127.0.0.1", f"--port={port}", "--workers=1"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    store = f"--backend-store-uri=sqlite:///{folder}/server.db"
    server = psutil.Popen(
        [command, "server", store, *flags], cwd=folder, env=os.environ | variables, **quiet
    )
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
                return server
        time.sleep(0.5)
    raise SystemExit("The MLflow server did not start.")


def speed(folder, server=None):
    """Steps a second after the first tenth of a run. Any `server` is killed a third of the way."""

    def kill_the_server(record):
        if server and record["steps"] == RUN["steps"] // 3:
            for process in [*server.children(recursive=True), server]:
                process.kill()

    settings = RUN | {"track": "mlflow" if server else None}
    run = bellmax.train(out=folder, settings=settings, callback=kill_the_server, progress=False)
    assert run.summary["status"] == "finished"
    first, last = run.metrics[len(run.metrics) // 10], run.metrics[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def outage(arguments):
    ratios = []
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            plain = speed(Path(folder, "plain"))
            tracked = speed(Path(folder, "tracked"), serve(arguments.mlflow, folder))
        ratios.append(tracked / plain)
        print(f"untracked {plain:,.0f}, tracked {tracked:,.0f} steps/s", flush=True)
    print(f"median ratio {statistics.median(ratios):.3f}")


def sweeps(arguments):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow

    settings = {"steps": 200, "log_steps": 50, "eval_episodes": 0, "track": "mlflow"}
    for _ in range(arguments.repeats):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/store.db"
            runs = bellmax.sweep(
                "dqn",
                "CartPole-v1",
                seeds="0-7",
                workers=8,
                out=f"{folder}/sweep",
                settings=settings,
                progress=False,
            )
            client = mlflow.MlflowClient()
            tracked = client.search_runs([client.get_experiment_by_name("bellmax").experiment_id])
            whole = [
                one.info.status == "FINISHED"
                and len(client.get_metric_history(one.info.run_id, "updates")) == 4
                for one in tracked
            ]
        finished = sum(run["status"] == "finished" for run in runs)
        print(f"{finished} of 8 finished, and {sum(whole)} are whole in the store", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["outage", "sweeps"])
    parser.add_argument("--mlflow", default="mlflow")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    {"outage": outage, "sweeps": sweeps}[arguments.part](arguments)
