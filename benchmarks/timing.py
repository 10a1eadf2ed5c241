"""Shared by Bellmax's and the peers' side of the speed benchmark."""

import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

WARMUP_STEPS = 1_000
TIMED_FROM_STEP = 2_000
TREE_SIZE = 2**20
DEEP_SEA, DEEP_SEA_STEPS = "deep_sea/5", 20  # The steps of each episode.


def seconds_per_call(function, *, seconds=1.0):
    """The median over ten equal stretches, after a first call that may compile."""
    function()
    times = []
    for _ in range(10):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds / 10:
            function()
            calls += 1
        times.append(elapsed / calls)
    return statistics.median(times)


def quantile_loss_rate(loss):
    """Calls per second of the value and gradient of `loss(quantiles, targets, levels)`."""
    import jax

    rng = np.random.default_rng(0)
    quantiles, targets = jax.numpy.asarray(rng.normal(size=(2, 32, 200)), "float32")
    levels = (jax.numpy.arange(200) + 0.5) / 200
    both = jax.jit(jax.value_and_grad(lambda *arguments: loss(*arguments).mean()))
    return 1 / seconds_per_call(lambda: jax.block_until_ready(both(quantiles, targets, levels)))


def launch_python(arguments, **variables):
    """When a fresh Python was launched, and what it printed. It keeps its bytecode."""
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    launched = time.time()
    command = [sys.executable, *arguments]
    return launched, subprocess.check_output(command, env=variables, text=True)


def random_logs(steps=100_000):
    """With the shapes of LunarLander, in episodes of 200 steps."""
    rng = np.random.default_rng(0)
    return {
        "observations": rng.standard_normal((steps, 8), np.float32),
        "actions": rng.integers(4, size=steps),
        "rewards": rng.standard_normal(steps, np.float32),
        "terminals": np.arange(steps) % 200 == 199,
    }


def answer(workloads):
    """Runs the workload that the command line names, and prints its result."""
    name, *arguments = sys.argv[1:]
    print(json.dumps(workloads[name](*map(int, arguments))))
