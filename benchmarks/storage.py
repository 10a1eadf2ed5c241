"""What a large replay and its checkpoints cost. Needs Linux, 9 GB of memory and a quiet machine."""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import bellmax
from bellmax.hardware.memory import resident_bytes
from bellmax.runs.recorder import Recorder
from bellmax.storage.checkpoints import Checkpoints
from bellmax.training import HostLoop
from benchmarks.ours import PLAIN, plain_agent

MILLION = 1_000_000


def fill(loop, steps, *, played):
    """Adds `played` steps of real random play to the replay, over and over."""
    rng, envs = np.random.default_rng(0), loop.envs
    play = [envs.step(rng.integers(envs.spec.num_actions, size=1)) for _ in range(played)]
    for index in range(steps):
        loop.replay.add(play[index % played])


def atari_process(folder, saving):
    config = bellmax.configure(agent="qrdqn", env="ALE/Pong-v5", warmup_steps=0)
    with HostLoop(config) as loop:
        loop.advance(40)
        base, store = resident_bytes(), Checkpoints(Path(folder))
        if saving:
            fill(loop, MILLION, played=1_000)
        start = time.perf_counter()
        if saving:
            store.save({"steps": 0}, {"loop": loop.snapshot()}, loop.tables)
        else:
            checkpoint = store.scan(required=True)
            loop.restore(checkpoint.load("loop"), checkpoint.load_table)
        seconds = time.perf_counter() - start
        loop.advance(80)
        assert len(loop.replay) == MILLION
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{(peak - base) / 1e9:.2f} GB above a base of {base / 1e9:.2f} GB, {seconds:.1f} s"


def memory():
    with tempfile.TemporaryDirectory() as folder:
        for label, saving in (("saved", True), ("loaded", False)):
            spawn = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                result = pool.submit(atari_process, folder, saving).result()
            print(f"A million Pong steps, {label}: peak {result}")
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
        print(f"One generation on disk: {size / 1e9:.2f} GB")


def timed_saves(**settings):
    """The seconds of each save, and of the whole run."""
    spent, save = [], Recorder._save

    def timed(self):
        start = time.perf_counter()
        save(self)
        spent.append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(Recorder, "_save", timed):
        run = bellmax.train(out=out, progress=False, eval_episodes=0, **settings)
        return spent, run.summary["seconds"]


def saving():
    for title, settings in (
        (
            "mellowmax on CartPole, 250,000 steps",
            {"agent": "mellowmax", "env": "CartPole-v1", "steps": 250_000},
        ),
        ("qrdqn on Pong, 32,000 steps", {"agent": "qrdqn", "env": "ALE/Pong-v5", "steps": 32_000}),
    ):
        spent, total = timed_saves(**settings)
        print(
            f"{title}: {len(spent)} saves took {sum(spent):.2f} s of {total:.0f} s "
            f"({sum(spent) / total:.2%})"
        )


def scaling():
    for kind in ("uniform", "prioritized"):
        loops = []
        for size in (MILLION // 10, MILLION):
            agent = plain_agent(
                "dqn", replay=bellmax.replay.Sampling.choices[kind](capacity_steps=size)
            )
            loops.append(HostLoop(bellmax.configure(agent=agent, steps=MILLION, **PLAIN)))
            fill(loops[-1], size, played=4_000)
            loops[-1].advance(2_000)
        rates = [[], []]
        for _ in range(7):
            for loop, found in zip(loops, rates, strict=True):
                start = time.perf_counter()
                loop.advance(loop.steps + 2_000)
                found.append(2_000 / (time.perf_counter() - start))
        small, large = map(statistics.median, rates)
        print(
            f"DQN with a full {kind} replay: {small:,.0f} steps/s at 100,000 steps, "
            f"{large:,.0f} at a million ({large / small - 1:+.0%})"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, saving, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()
