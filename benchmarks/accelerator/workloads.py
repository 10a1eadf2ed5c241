"""Times one workload on the default device, and prints its row of a table."""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np

import bellmax
from bellmax.hardware import device

PONG = {"env": "ALE/Pong-v5", "warmup_steps": 1_024}
DQN = PONG | {"agent": "dqn", "epsilon": 0.05, "agent.torso.padded": False}
MANY = DQN | {"num_envs": 32}
PQN = {"agent": "pqn", "env": "ALE/Pong-v5", "epsilon": 0.05, "num_envs": 128}
PQN |= {"agent.segment_steps": 32}
BTR = PONG | {"agent": "btr", "epsilon": 0.05}
MINATAR = {"agent": "pqn", "env": "MinAtar/Breakout-v1", "loop": "compiled"}
ON_THE_HOST = {"frame_store": "host", "env_groups": 1}


class Workload(NamedTuple):
    """`target` is in steps per second, on an H100 or H200 beside 16 cores."""

    title: str
    settings: dict
    target: int | None = None
    seeds: int = 1


# The most valuable come first. Those without a target show what each setting is worth.
WORKLOADS = {
    "dqn-32": Workload("`dqn` on Pong, 32 environments", MANY, 6_000),
    "btr": Workload("`btr` on Pong", BTR, 3_000),
    "pqn": Workload("`pqn` on Pong, 128 environments", PQN, 14_000),
    "dqn": Workload("`dqn` on Pong, 1 environment", DQN, 1_000),
    "minatar": Workload("Compiled `pqn` on MinAtar Breakout", MINATAR, 400_000),
    "minatar-32": Workload("Compiled `pqn`, 32 seeds", MINATAR, 2_000_000, seeds=32),
    "dqn-32-nooverlap": Workload("`dqn`, 32, `--nooverlap`", MANY | {"overlap": False}),
    "btr-quick": Workload("`btr`, `--nodeterministic`", BTR | {"deterministic": False}),
    "dqn-32-host": Workload("`dqn`, 32, frames on the host, one group", MANY | ON_THE_HOST),
    "dqn-nooverlap": Workload("`dqn`, 1, `--nooverlap`", DQN | {"overlap": False}),
    "btr-bfloat16": Workload("`btr` in bfloat16", BTR | {"agent.torso.dtype": "bfloat16"}),
}
HEADER = (
    "| Run | Steps per second | Each stretch | The emulator alone | Target |\n" + "|---" * 5 + "|"
)


def shrink(settings):
    """A trial that a CPU finishes in seconds, by the path that an accelerator takes."""
    config = bellmax.configure(settings=settings)
    small = {"num_envs": min(config.num_envs, 4)}
    if config.loop == "host":
        small |= {"frame_store": "device", "env_groups": min(config.num_envs, 2)}
    if "warmup_steps" in settings:
        small |= {"batch_size": 4, "warmup_steps": 16, "agent.replay.capacity_steps": 1_000}
        small["steps_per_update"] = 4
    else:
        small |= {"agent.segment_steps": 4, "agent.minibatches": 1}
    return settings | small | {name: settings[name] for name in ON_THE_HOST if name in settings}


def start(settings, seeds):
    """A loop that has compiled and has begun to learn."""
    from bellmax.training import CompiledLoop, HostLoop

    config = bellmax.configure(**settings, steps=10**9)
    compiled = config.loop == "compiled"
    loop = CompiledLoop.together(config, range(seeds))[0] if compiled else HostLoop(config)
    while loop.updates < 3:
        loop.advance(loop.steps + 4 * config.num_envs)
    return loop


def rate(loop, seconds):
    """Steps per second, with all updates finished."""
    first, started = loop.steps, time.perf_counter()
    loop.advance(10**9, pause=lambda: time.perf_counter() - started > seconds)
    return (loop.steps - first) / (time.perf_counter() - started)


def emulator_rate(envs, seconds):
    """Steps per second of random play, with no agent."""
    rng, steps, started = np.random.default_rng(0), 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        envs.step(rng.integers(envs.spec.num_actions, size=envs.num_envs))
        steps += envs.num_envs
    return steps / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each of three stretches")
    options = parser.parse_args()
    title, settings, target, seeds = WORKLOADS[options.name]
    seconds = options.seconds
    if device.platform() == "cpu":
        title, settings, target = f"{title}, shrunk for a CPU", shrink(settings), None
        seeds, seconds = min(seeds, 2), seconds / 10
    with start(settings, seeds) as loop:
        rates = [seeds * rate(loop, seconds) for _ in range(3)]
        alone = f"{emulator_rate(loop.envs, seconds):,.0f}" if hasattr(loop, "envs") else ""
    median, each = statistics.median(rates), "; ".join(f"{one:,.0f}" for one in rates)
    verdict = f"{target:,}: {'met' if median >= target else 'missed'}" if target else ""
    print(f"| {title} | **{median:,.0f}** | {each} | {alone} | {verdict} |")


if __name__ == "__main__":
    main()
