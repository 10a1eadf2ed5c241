"""Kills runs with SIGKILL at random moments, and compares their ends with unbroken runs."""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests.helpers import assert_identical, flags, logged_steps, outcome, start

COMMON = {"agent.replay": "prioritized", "log_steps": "0.5%", "eval_steps": "25%"}
RUNS = {
    "cartpole": {
        "agent": "dqn",
        "env": "CartPole-v1",
        "steps": 30_000,
        "num_envs": 4,
        "processes": 2,
        "agent.explore.floor": "sampled",
        "agent.replay.capacity_steps": 8_000,
        "checkpoint_steps": 300,
        "eval_episodes": 2,
    },
    "lunarlander": {
        "agent": "iqn",
        "env": "LunarLander-v3",
        "steps": 16_000,
        "checkpoint_steps": 200,
        "eval_episodes": 1,
    },
    "pong": {
        "agent": "qrdqn",
        "env": "ALE/Pong-v5",
        "steps": 3_000,
        "num_envs": 2,
        "warmup_steps": 200,
        "batch_size": 4,
        "steps_per_update": 16,
        "epsilon": 0.5,
        "agent.target.period_steps": 400,
        "agent.replay.capacity_steps": 1_500,
        "checkpoint_steps": 70,
        "eval_episodes": 0,
    },
}


def finish(process):
    err = process.communicate()[1]
    assert process.returncode == 0, err


def check(name, kills, folder):
    settings, rng = COMMON | RUNS[name], random.Random(0)
    command, out = ["train", *flags(settings)], f"{folder}/killed"
    finish(start(*command, f"--out={folder}/whole"))
    resumed = []
    for share in sorted(rng.uniform(0, 0.9) for _ in range(kills)):
        saved = any(Path(out).glob("checkpoints/*/manifest.json"))
        process = start(*command, f"--out={out}")
        if rng.random() < 0.15:  # While it starts or restores.
            time.sleep(rng.uniform(0, 3))
        else:
            if saved:
                line = next(line for line in process.stderr if line.startswith("Resumed"))
                resumed.append(line.split()[3])
            time.sleep(0.05)  # It now cuts the log back to the checkpoint.
            while logged_steps(out) < share * settings["steps"]:
                assert process.poll() is None, process.communicate()
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    finish(start(*command, f"--out={out}"))
    assert_identical(outcome(out), outcome(f"{folder}/whole"))
    print(f"{name}: bit-identical after {kills} kills; resumed at {' '.join(resumed)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/compiled"  # For quick restarts.
            os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
            check(name, options.kills, folder)


if __name__ == "__main__":
    main()
