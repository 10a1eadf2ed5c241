"""What each speed setting gives on the default device. Run it on a quiet machine."""

import argparse
import statistics
import time

import jax

import bellmax
from bellmax.hardware import device
from bellmax.training import CompiledLoop, HostLoop

PONG = {"env": "ALE/Pong-v5", "epsilon": 0.05, "warmup_steps": 1_024}
MANY = {"num_envs": 32, "updates_per_cycle": 8}
LARGE = {"num_envs": 64, "batch_size": 512, "steps_per_update": 64}
IMPALA = PONG | LARGE | {"agent": "iqn", "agent.torso": "impala"}
MINATAR = {"agent": "pqn", "env": "MinAtar/Breakout-v1", "loop": "compiled"}
# Title, settings, and the number of seeds.
CASES = {
    "serial": ("`dqn` on Pong, `--nooverlap`", PONG | {"agent": "dqn", "overlap": False}, 1),
    "dqn": ("`dqn` on Pong", PONG | {"agent": "dqn"}, 1),
    "dqn-many": ("`dqn`, 32 environments, 8 updates a call", PONG | MANY | {"agent": "dqn"}, 1),
    "iqn-many": ("`iqn`, the same", PONG | MANY | {"agent": "iqn"}, 1),
    "rainbow-many": (
        "`rainbow`, the same",
        {"agent": "rainbow", "env": "ALE/Pong-v5", "warmup_steps": 1_024} | MANY,
        1,
    ),
    "impala": ("`iqn` with Impala, 64 environments, batch 512", IMPALA, 1),
    "bfloat16": ("The same in bfloat16", IMPALA | {"agent.torso.dtype": "bfloat16"}, 1),
    "pqn": (
        "`pqn` on Pong, 128 environments",
        {"agent": "pqn", "env": "ALE/Pong-v5"} | {"num_envs": 128, "agent.segment_steps": 32},
        1,
    ),
    "minatar": ("Compiled `pqn` on MinAtar Breakout", MINATAR, 1),
    "minatar-seeds": ("The same, 32 seeds", MINATAR, 32),
}


def start(settings, seeds):
    """A loop that has compiled and has begun to learn."""
    config = bellmax.configure(**settings, steps=10**9)
    compiled = config.loop == "compiled"
    loop = CompiledLoop.together(config, range(seeds))[0] if compiled else HostLoop(config)
    while loop.updates < 3:
        loop.advance(loop.steps + 512)
    return loop


def rate(loop, seconds):
    """Steps per second, with all updates finished."""
    first, started = loop.steps, time.perf_counter()
    loop.advance(10**9, pause=lambda: time.perf_counter() - started > seconds)
    return (loop.steps - first) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=1.5, help="of each of three stretches")
    options = parser.parse_args()
    print(f"{device.describe(device.current())}, jax {jax.__version__}\n")
    print("| Run | Steps per second | Each stretch |\n|---|---|---|")
    for name in options.only:
        title, settings, seeds = CASES[name]
        with start(settings, seeds) as loop:
            rates = [seeds * rate(loop, options.seconds) for _ in range(3)]
        each = "; ".join(f"{one:,.0f}" for one in rates)
        print(f"| {title} | **{statistics.median(rates):,.0f}** | {each} |", flush=True)


if __name__ == "__main__":
    main()
