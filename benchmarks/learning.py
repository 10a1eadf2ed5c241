"""Trains each preset with no other flag, and evaluates the last checkpoint on fresh episodes.

The presets were tuned on seeds from 100 up. Finished runs in --out are not trained again.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import statistics
import subprocess
import sys

# Agents, environment, seeds, and the score to reach: on 8 of 10 seeds, or as the median of 5.
SUITES = {
    "cartpole": ("dqn qrdqn iqn mellowmax", "CartPole-v1", 10, 475),
    "acrobot": ("dqn iqn", "Acrobot-v1", 5, -85),
    "mountaincar": ("dqn iqn", "MountainCar-v0", 5, -120),
    "lunarlander": ("dqn iqn", "LunarLander-v3", 5, 200),
    "taxi": ("dqn", "Taxi-v4", 5, 7),
}
EPISODES = 50


def bellmax(cores, *arguments):
    """The JSON result of a command, run on a core of its own where the system allows that."""
    core = cores.get()
    try:
        pin = [] if core is None else ["taskset", "-c", str(core)]
        command = [*pin, sys.executable, "-m", "bellmax", *arguments, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    finally:
        cores.put(core)


def score(cores, folder, agent, env, seed):
    out = f"{folder}/{agent}-{env}-{seed}"
    flags = [f"--agent={agent}", f"--env={env}", f"--seed={seed}", f"--out={out}", "--noprogress"]
    summary = bellmax(cores, "train", *flags)
    return bellmax(cores, "eval", out, f"--episodes={EPISODES}")["mean_return"], summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--agents", nargs="+", help="in place of each suite's own")
    parser.add_argument("--out", default="runs/learning")
    options = parser.parse_args()
    cores = queue.Queue()
    for core in os.sched_getaffinity(0) if sys.platform == "linux" else [None]:
        cores.put(core)
    print("| Task | Agent | Steps | Seconds | Median | Target | Seeds 0, 1, ... |")
    print("|---|---|---|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        rows = [
            (
                env,
                agent,
                goal,
                [pool.submit(score, cores, options.out, agent, env, s) for s in range(seeds)],
            )
            for agents, env, seeds, goal in map(SUITES.get, options.only)
            for agent in options.agents or agents.split()
        ]
        for env, agent, goal, futures in rows:
            scores, summaries = zip(*(future.result() for future in futures), strict=True)
            seconds = statistics.median(summary["seconds"] for summary in summaries)
            print(
                f"| {env} | `{agent}` | {summaries[0]['steps']:,} | {seconds:.0f} "
                f"| **{statistics.median(scores):.1f}** | {goal} "
                f"| {', '.join(f'{value:.1f}' for value in scores)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
