"""Tunes DQN on CartPole from a poor start, and kills the search with SIGKILL halfway."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from bellmax.storage import studies
from tests.helpers import logged_steps, start

# Each setting's range, and its poor value in trial 0. The ranges are not centred on the preset.
SPACE = {
    "agent.optimizer.learning_rate": ("log:1e-5..1e-1", 2e-5),
    "agent.gamma": ("0.8..0.999", 0.8),
    "agent.n_step": ("1..10", 1),
    "agent.target.period_steps": ("log:10..5000", 5000),
}
SEED = 100


def trials_in(study):
    record = studies.read_search(study)
    return record.trials if record else []


def files_of(study, trial):
    """The content and the time of each file that training the trial again would change."""
    folder = study / studies.TRIALS / f"trial-{trial.number}"
    paths = [*folder.glob("*.log"), *folder.glob("*/*.json*")]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def is_halfway(study, count):
    """Whether half of the trials have ended, and another is in the middle of its run."""
    running = [trial for trial in trials_in(study) if trial.state == "running"]
    if len(trials_in(study)) - len(running) < count // 2:
        return False
    folder = study / studies.TRIALS
    return any(logged_steps(folder / f"trial-{trial.number}/seed-{SEED}") for trial in running)


def measure(study, options):
    command = ["tune", "--agent=dqn", "--env=CartPole-v1", f"--out={study}", f"--seeds={SEED}"]
    command += [f"--{name}={getattr(options, name)}" for name in ("trials", "steps", "workers")]
    for name, (dimension, poor) in SPACE.items():
        command += [f"--search.{name}={dimension}", f"--start.{name}={poor}"]
    print("bellmax", *command, flush=True)

    process = start(*command, stderr=None)
    while not is_halfway(study, options.trials):
        if process.poll() is not None:
            sys.exit("The search ended before it could be killed.")
        time.sleep(0.5)
    process.kill()
    process.communicate()
    ended = [trial for trial in trials_in(study) if trial.state != "running"]
    before = [files_of(study, trial) for trial in ended]

    result = json.loads(start(*command, "--json", stderr=None).communicate()[0])
    trials = trials_in(study)
    repeated = [
        trial.number
        for trial, files in zip(ended, before, strict=True)
        if trials[trial.number] != trial or files_of(study, trial) != files
    ]
    logs = (study / studies.TRIALS).glob("*/*.log")
    resumed = sum("Resumed at step" in log.read_text(encoding="utf-8") for log in logs)
    print(f"Killed after {len(ended)} trials. Repeated: {len(repeated)}. Resumed: {resumed}.")
    for state in ("finished", "pruned", "failed"):
        print(f"{state}: {sum(trial.state == state for trial in trials)}")
    winner = trials[result["winner"]]
    print(f"Trial {winner.number} won, with {winner.score:.1f} on seed {SEED}: {winner.values}")
    for role, runs in result["confirmation"].items():
        print(role, {run["seed"]: run["score"] for run in runs})
    print(result["summary"])
    return not repeated and result["verdict"] == "better"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", type=Path, help="a new folder to keep the search in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "compiled"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        sys.exit(not measure(options.out or Path(folder, "search"), options))


if __name__ == "__main__":
    main()
