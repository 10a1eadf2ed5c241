"""Importing ten million rows, and training on more data than the memory allows.

Needs Linux and 8 GB of disk. The second part makes a control group, so it needs root.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import bellmax
from bellmax.datasets import Writer
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

ROLES = ["--episode=id", "--step=t", "--obs=f_*,city", "--action=a", "--reward=r"]
LIMIT_BYTES = 1_000_000_000


def run(*arguments, **options):
    """The command's JSON result, its seconds, and its peak memory in GB."""
    start, command = time.perf_counter(), [sys.executable, "-m", "bellmax", *arguments, "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, **options)
    printed, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    assert status == 0
    return json.loads(printed), time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def write_table(path, rows):
    """Episodes of 20 steps in random order, with 8 numbers, 3,000 cities and 5 named actions."""
    rng, cities = np.random.default_rng(0), pa.array([f"city {i}" for i in range(3_000)])
    with path.open("wb") as file:
        for index, part in enumerate(np.array_split(rng.permutation(rows), rows // 250_000)):
            size = len(part)
            columns = {"id": part // 20, "t": part % 20, "r": rng.normal(size=size).round(3)}
            columns |= {f"f_{i}": rng.normal(size=size).round(5) for i in range(8)}
            columns["city"] = cities.take(rng.integers(3_000, size=size))
            columns["a"] = pa.array(["hold", "call", "mail", "text", "visit"]).take(part % 5)
            options = pyarrow.csv.WriteOptions(include_header=index == 0)
            pyarrow.csv.write_csv(pa.table(columns), file, options)


def importing(folder):
    print("| Rows | File | Seconds | Per million rows | Peak memory |\n|---|---|---|---|---|")
    for rows in (1_000_000, 3_000_000, 10_000_000):
        write_table(path := folder / "logs.csv", rows)
        found, seconds, peak = run("data", "import", path, *ROLES, f"--out={folder}/{rows}")
        assert found["transitions"] == rows
        print(
            f"| {rows:,} | {path.stat().st_size / 1e9:.2f} GB | {seconds:.1f} "
            f"| {seconds / rows * 1e6:.1f} s | {peak:.2f} GB |",
            flush=True,
        )


@contextlib.contextmanager
def memory_limit():
    """A function that puts the calling process under LIMIT_BYTES, cached files included."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    old = "memory" in own
    parent = Path("/sys/fs/cgroup" + (f"/memory{own['memory']}" if old else own[""]))
    group = parent / f"bellmax-{os.getpid()}"  # Inside our own, whose limits still hold.
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(LIMIT_BYTES))
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        group.rmdir()


def training(folder):
    """The action that pays is the sign of the first of 256 features."""
    (data := folder / "data").mkdir()
    spec, rng = Spec(fields=(Field(shape=(256,)),), action_sizes=(2,)), np.random.default_rng(0)
    writer = Writer(data, spec, propensities=False)
    for _ in range(40):
        obs, action = rng.standard_normal((100_000, 256), np.float32), rng.integers(2, size=100_000)
        rows = {"obs": obs, "action": action, "reward": action == (obs[:, 0] > 0)}
        writer.add(rows, np.ones(100_000, int), True)
    writer.finish({"source": "benchmark"})
    with (data / "obs.npy").open("rb") as file:  # Cached pages would not count against the limit.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with memory_limit() as join:
        flags = ["--agent=cql", f"--data={data}", "--updates=10000", f"--out={folder}/run"]
        flags += ["--validation=0", "--noagent.dueling", "--noagent.torso.layer_norm"]
        _, seconds, _ = run("train", *flags, "--noprogress", preexec_fn=join)
    policy, size = bellmax.load(folder / "run"), (data / "obs.npy").stat().st_size
    right = np.mean([policy.act(x) == (x[0] > 0) for x in rng.standard_normal((1_000, 256))])
    print(
        f"{size / 1e9:.1f} GB of data under a limit of {LIMIT_BYTES / 1e9:.1f} GB: 10,000 updates "
        f"in {seconds:.0f} s, and the policy is right in {right:.0%} of new states"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (importing, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            parts[name](Path(scratch))
