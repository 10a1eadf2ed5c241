"""How near the default settings come to the best return, with rewards in three units.

The defaults were tuned on the eight usual tasks, with seeds from 100 up. Each scale has its own
seed, so a difference between scales includes that between seeds. Runs in --out are not repeated.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.defaults.flawed import FLAWED
from benchmarks.defaults.tasks import TASKS

AGENTS = ("dqn", "qrdqn", "iqn", "mellowmax", "c51", "pqn", "recurrent_ppo")
PEERS = ("sb3-dqn", "sb3-ppo")
SCALES = (0.001, 1.0, 1000.0)


def read(path):
    """Returns by agent, task, scale and seed."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(key): value for *key, value in map(json.loads, lines)}


def train(agent, task, options, cores):
    runs = [(scale, options.seed + index) for index, scale in enumerate(SCALES)]
    runs = [run for run in runs if run[0] in options.scales]
    done = read(options.out)
    if not (wanted := [f"{a}:{b}" for a, b in runs if (agent, task, a, b) not in done]):
        return
    python = options.peers if agent in PEERS else sys.executable
    core = cores.get()
    command = ["taskset", "-c", str(core), python, "-m", "benchmarks.defaults.run", agent, task]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(options.out.parent / "compiled")}
    try:
        printed = subprocess.check_output([*command, *wanted], env=os.environ | cache, text=True)
    finally:
        cores.put(core)
    with options.out.open("a") as file:
        for scale, seed, value in map(str.split, printed.splitlines()):
            print(json.dumps([agent, task, float(scale), int(seed), float(value)]), file=file)


def row(*cells):
    print("|", " | ".join(cells), "|")


def report(agents, returns, known):
    ranges = {name: (task().random(), task().best()) for name, task in known.items()}

    def shares(agent, tasks, scales):
        """Of the way from a random policy's return to the best one, in percent."""
        return [
            100 * (value - ranges[task][0]) / (ranges[task][1] - ranges[task][0])
            for (own, task, scale, _), value in sorted(returns.items())
            if own == agent and task in tasks and scale in scales
        ]

    if known is FLAWED:
        row("Task", *(f"`{agent}`" for agent in agents))
        row(*["---"] * (1 + len(agents)))
        for task in known:
            each = [shares(agent, [task], SCALES) for agent in agents]
            row(task, *(", ".join(f"{share:.0f}" for share in cell) for cell in each))
        medians = (statistics.median(shares(agent, known, SCALES)) for agent in agents)
        row("Median", *(f"{median:.1f}" for median in medians))
        return
    row("Agent", *(f"Rewards x {scale:,g}" for scale in SCALES), "Inventory")
    row(*["---"] * 5)
    for agent in agents:
        groups = [shares(agent, TASKS, [scale]) for scale in SCALES]
        groups = [group if len(group) >= len(TASKS) else [] for group in groups]
        stock = statistics.median(
            v for key, v in returns.items() if key[:2] == (agent, "Inventory")
        )
        row(
            f"`{agent}`",
            *(f"{statistics.median(x):.1f}" if x else "" for x in groups),
            f"{stock:,.0f}",
        )
    print()
    row("Agent", *TASKS)
    row(*["---"] * (1 + len(TASKS)))
    for agent in agents:
        each = [shares(agent, [task], SCALES) for task in TASKS]
        row(f"`{agent}`", *(", ".join(f"{share:.0f}" for share in cell) for cell in each))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/defaults/returns.jsonl"))
    parser.add_argument("--peers", help="a Python with benchmarks/peers/speed.txt installed")
    parser.add_argument("--only", nargs="+", choices=AGENTS + PEERS)
    parser.add_argument("--seed", type=int, default=0, help="the first scale's")
    parser.add_argument("--scales", nargs="+", type=float, choices=SCALES, default=SCALES)
    parser.add_argument("--flawed", action="store_true", help="run the twelve flawed tasks")
    options = parser.parse_args()
    tasks = FLAWED if options.flawed else TASKS
    agents = options.only or AGENTS + PEERS * bool(options.peers)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    cores = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        jobs = [
            pool.submit(train, agent, task, options, cores) for agent in agents for task in tasks
        ]
        for job in jobs:
            job.result()
    report(agents, read(options.out), tasks)


if __name__ == "__main__":
    main()
