"""Learning from narrow and from mixed data, beside d3rlpy. Finished runs in --out are kept.

The offline presets were tuned on seeds from 100 up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import bellmax
from benchmarks.learning import EPISODES
from benchmarks.speed import measure

# For each task, the steps after which DQN counts as half-trained.
TASKS = {"CartPole-v1": 6_000, "LunarLander-v3": 40_000}
AGENTS = ("bc", "qrdqn", "cql")
QUIET = {"progress": False}


def data_sets(env, seed, folder):
    """The narrow and the mixed one, each with the mean return of the policy that logged it."""
    whole = bellmax.configure(agent="dqn", env=env).steps
    for kind, steps, amount in (
        ("narrow", whole, {"episodes": 10, "epsilon": 0}),
        ("mixed", TASKS[env], {"steps": 100_000, "epsilon": 0.3}),
    ):
        out = Path(folder, kind)
        if not out.exists():
            budget = {"steps": steps, "schedule_steps": whole, "eval_episodes": 0}
            run = bellmax.train("dqn", env, seed=seed, out=f"{out}-logger", **budget, **QUIET)
            bellmax.collect(run, out=out, seed=seed, **amount, **QUIET)
        yield kind, out, bellmax.inspect_data(out)["mean_return"]


def ours(agent, env, data, seed):
    options = {"data": data, "holdout": 0, "eval_episodes": 0, "out": f"{data}-{agent}"}
    run = bellmax.train(agent, env, seed=seed, **options, **QUIET)
    return bellmax.evaluate(run, episodes=EPISODES)["mean_return"]


def theirs(python, env, data, seed):
    """DiscreteCQL with d3rlpy's defaults, for as many updates as Bellmax's preset."""
    result = Path(f"{data}-d3rlpy.json")
    if not result.exists():
        episodes = bellmax.Dataset(data).episodes
        place = episodes.locate(np.arange(episodes.steps))
        ends, terminated = place.left == 1, episodes.index["terminated"][place.episode]
        arrays = {f"{name}s": episodes.arrays[name][place.row] for name in ("action", "reward")}
        arrays |= {"terminals": ends & terminated, "timeouts": ends & ~terminated}
        updates = bellmax.configure(agent="cql", data=data).updates
        with tempfile.NamedTemporaryFile(suffix=".npz") as file:
            np.savez(file.name, observations=episodes.obs(place.row), **arrays)
            arguments = map(str, (file.name, env, seed, updates, EPISODES))
            command = [python, "-m", "benchmarks.peers.offline", "score", *arguments]
            printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        result.write_text(printed.splitlines()[-1])
    return json.loads(result.read_text())


def scores(options):
    names = [f"`{agent}`" for agent in AGENTS] + ["d3rlpy"] * bool(options.peers)
    print(f"| Data | Logging policy | {' | '.join(names)} |")
    print("|---" * (2 + len(names)) + "|")
    for env in options.tasks:
        rows = {}
        for seed in options.seeds:
            for kind, data, logged in data_sets(env, seed, f"{options.out}/{env}-{seed}"):
                found = [ours(agent, env, data, seed) for agent in AGENTS]
                if options.peers:
                    found.append(theirs(options.peers, env, data, seed))
                rows.setdefault(kind, []).append([logged, *found])
        for kind, seeds in rows.items():
            cells = [
                f"**{statistics.mean(column):.0f}** ({', '.join(f'{x:.0f}' for x in column)})"
                for column in zip(*seeds, strict=True)
            ]
            print(f"| {env}, {kind} | {' | '.join(cells)} |", flush=True)


def speed(options):
    pairs = [
        (
            measure(sys.executable, "ours", "offline 20000")[0],
            measure(options.peers, "peers.offline", "rate 2000")[0],
        )
        for _ in range(3)
    ]
    a, b = map(statistics.median, zip(*pairs, strict=True))
    each = ", ".join(f"{x / y:.2f}" for x, y in pairs)
    print(f"CQL: {a:,.0f} updates/s, d3rlpy {b:,.0f}: {a / b:.2f}x ({each})")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scores, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has benchmarks/peers/d3rlpy.txt")
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", default="runs/offline")
    options = parser.parse_args()
    for name in options.only or (parts if options.peers else ["scores"]):
        parts[name](options)
