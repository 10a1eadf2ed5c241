"""Trains each preset, and evaluates the last checkpoint on fresh episodes.

The presets were tuned on seeds from 100 up. Finished runs in --out are not trained again.
"""

import argparse
import concurrent.futures
import json
import os
import queue
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

EPISODES = 50
COMPILED = ("--loop=compiled",)
GYMNAX = (*COMPILED, '--env_args={"sticky_chance": 0}')
CAPPED = (*GYMNAX, "--max_episode_steps=1000")
NO_MEMORY = ("--agent.memory=none",)
POPGYM = [f"popgym:popgym-{task}Easy-v0" for task in ("RepeatPrevious", "PositionOnlyCartPole")]
SELF_PREDICTIVE = ("--agent.auxiliary=examples.auxiliary:SelfPredictive",)


class Row(NamedTuple):
    """One line of the table. `control` names what its flags change in the preset."""

    agent: str
    env: str
    seeds: int
    flags: tuple = ()
    control: str = ""


def rows(agents, *rest):
    return [Row(agent, *rest) for agent in agents.split()]


SUITES = {
    "cartpole": rows("dqn qrdqn mellowmax", "CartPole-v1", 10),
    "steadiness": rows("iqn pqn", "CartPole-v1", 10),
    "dials": [
        Row(
            agent, "benchmarks.defaults.tasks:Dials", 1, (f"--env.count={count}",), f"{count} dials"
        )
        for agent in ("dqn", "pqn")
        for count in (4, 10)
    ],
    "family": rows("c51 rainbow mdqn miqn", "CartPole-v1", 3),
    "examples": [
        Row("dqn", "CartPole-v1", 5, ("--agent.torso=examples.linen_torso:Net",), "Linen torso"),
        Row("dqn", "CartPole-v1", 5, ("--agent.torso=examples.nnx_torso:Net",), "NNX torso"),
        Row("dqn", "CartPole-v1", 5, SELF_PREDICTIVE, "auxiliary loss"),
    ],
    "bfloat16": rows("dqn iqn", "CartPole-v1", 3, ("--agent.torso.dtype=bfloat16",), "bfloat16"),
    "acrobot": rows("dqn iqn", "Acrobot-v1", 5),
    "mountaincar": rows("dqn iqn", "MountainCar-v0", 5),
    "lunarlander": rows("dqn iqn", "LunarLander-v3", 5),
    "taxi": rows("dqn", "Taxi-v4", 5),
    "rollouts": rows("recurrent_ac recurrent_ppo", "CartPole-v1", 3),
    "popgym": [
        row
        for env in POPGYM
        for row in (
            *rows("recurrent_ppo recurrent_ac", env, 3),
            Row("recurrent_ppo", env, 3, NO_MEMORY, "no memory"),
        )
    ],
    "r2d2": [
        row
        for env in POPGYM
        for row in (Row("r2d2", env, 3), Row("r2d2", env, 3, ("--agent.memory=none",), "no memory"))
    ],
    "novelty": [
        Row("recurrent_ppo", "MountainCar-v0", 10, COMPILED),
        Row("recurrent_ppo", "MountainCar-v0", 10, (*COMPILED, "--agent.novelty=none"), "no bonus"),
    ],
    "minatar": [
        Row("pqn", "MinAtar/Breakout-v1", 3, CAPPED),
        Row("pqn", "MinAtar/SpaceInvaders-v1", 3, CAPPED),
        Row("pqn", "MinAtar/Freeway-v1", 3, GYMNAX),
        Row("qrdqn", "MinAtar/Breakout-v1", 3, CAPPED),
    ],
}


def bellmax(cores, *arguments):
    """A command's JSON result and its CPU seconds, on one core where the system allows that."""
    core = cores.get()
    try:
        pin = [] if core is None else ["taskset", "-c", str(core)]
        command = [*pin, sys.executable, "-m", "bellmax", *arguments, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
        assert status == 0, command
        return json.loads(printed), usage.ru_utime + usage.ru_stime
    finally:
        cores.put(core)


def score(cores, folder, row, seed):
    """The mean return, the steps, and the CPU seconds of training."""
    out = Path(folder, re.sub(r"\W+", "-", f"{row.agent} {row.env} {row.control} {seed}"))
    if not (kept := out / "benchmark.json").exists():
        flags = [f"--out={out}", f"--agent={row.agent}", f"--env={row.env}", f"--seed={seed}"]
        summary, seconds = bellmax(cores, "train", *flags, *row.flags, "--noprogress")
        result, _ = bellmax(cores, "eval", out, f"--episodes={EPISODES}")
        kept.write_text(json.dumps([result["mean_return"], summary["steps"], seconds]))
    return json.loads(kept.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--out", default="runs/learning")
    options = parser.parse_args()
    cores = queue.Queue()
    for core in os.sched_getaffinity(0) if sys.platform == "linux" else [None]:
        cores.put(core)
    print("| Task | Agent | Steps | CPU seconds | Median | Seeds 0, 1, ... |")
    print("|---|---|---|---|---|---|")
    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as pool:
        started = [
            (row, [pool.submit(score, cores, options.out, row, seed) for seed in range(row.seeds)])
            for suite in options.only
            for row in SUITES[suite]
        ]
        for row, futures in started:
            scores, steps, times = zip(*(future.result() for future in futures), strict=True)
            seconds = statistics.median(times)
            digits = 2 if max(map(abs, scores)) < 2 else 1
            agent = f"`{row.agent}`, {row.control}".strip(", ")
            print(
                f"| {row.env.rpartition(':')[2]} | {agent} | {steps[0]:,} "
                f"| {seconds:.0f} | **{statistics.median(scores):.{digits}f}** "
                f"| {', '.join(f'{value:.{digits}f}' for value in scores)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
