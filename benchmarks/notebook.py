"""Fifty calls of `bellmax.train` in one process, with its memory and threads after each."""

import argparse
import itertools
import tempfile

import psutil

import bellmax

PONG = {"preset": "qrdqn/atari-cpu", "env": "ALE/Pong-v5", "steps": 8_000, "warmup_steps": 7_900}
RUNS = {
    "qrdqn on Pong": PONG | {"eval_episodes": 1, "eval_episode_steps": 50},
    "iqn on CartPole": {"agent": "iqn", "env": "CartPole-v1", "steps": 1_500},
    "compiled pqn": {"agent": "pqn", "env": "CartPole-v1", "steps": 5_000, "loop": "compiled"},
    "dqn on CartPole": {"agent": "dqn", "env": "CartPole-v1", "steps": 2_000},
    "dqn on Acrobot": {"agent": "dqn", "env": "Acrobot-v1", "steps": 2_000, "eval_episodes": 1},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=50)
    process, kept = psutil.Process(), []
    runs = itertools.islice(itertools.cycle(RUNS.items()), parser.parse_args().calls)
    for call, (name, settings) in enumerate(runs, 1):
        with tempfile.TemporaryDirectory() as out:
            kept.append(bellmax.train(out=out, settings=settings, seed=call, progress=False))
        megabytes, threads = process.memory_info().rss / 1e6, process.num_threads()
        print(f"{call:>3} {name:<16} {megabytes:>6,.0f} MB {threads:>3} threads", flush=True)


if __name__ == "__main__":
    main()
