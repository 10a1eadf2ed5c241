"""Bellmax beside its peers, on the same work. Run it on a quiet machine: `make benchmark`.

Ends with status 1, and names the workloads, if a ratio has fallen below its floor.
"""

import argparse
import json
import statistics
import subprocess
import sys

# Title, unit, peer, our arguments, the peer's, and the lowest ratio that is no regression.
WORKLOADS = {
    "dqn": ("DQN on CartPole", "steps/s", "Stable-Baselines3", "dqn 42000", "dqn 6000", 4),
    "qrdqn": ("QR-DQN, 200 quantiles", "steps/s", "SB3-Contrib", "qrdqn 17000", "qrdqn 500", 15),
    "compiled1": (
        "Compiled DQN, 1 seed",
        "steps/s",
        "Rejax",
        "compiled 1 100000",
        "compiled 1 20000",
        8,
    ),
    "compiled16": (
        "Compiled DQN, 16 seeds",
        "steps/s",
        "Rejax",
        "compiled 16 20000",
        "compiled 16 3000",
        8,
    ),
    "pong-dqn": (
        "DQN on Pong",
        "steps/s",
        "Stable-Baselines3",
        "pong-dqn 1200",
        "pong-dqn 400",
        1.5,
    ),
    "pong-qrdqn": (
        "QR-DQN on Pong",
        "steps/s",
        "SB3-Contrib",
        "pong-qrdqn 1000",
        "pong-qrdqn 300",
        1.5,
    ),
    "pong-iqn": ("IQN on Pong", "GFLOP/s", "a large matrix product", "pong-iqn 120", "matmul", 0.5),
    "pong-dqn-bfloat16": (
        "DQN on Pong, in bfloat16",
        "steps/s",
        "Stable-Baselines3",
        "pong-dqn-bfloat16 1200",
        "pong-dqn 400",
        1,
    ),
    "pong-iqn-bfloat16": (
        "IQN on Pong, in bfloat16",
        "GFLOP/s",
        "a large matrix product",
        "pong-iqn-bfloat16 120",
        "matmul",
        0.3,
    ),
    "pong-r2d2": (
        "R2D2 on Pong",
        "GFLOP/s",
        "a large matrix product",
        "pong-r2d2 1280",
        "matmul",
        0.3,
    ),
    "bootdqn": ("Bootstrapped DQN", "steps/s", "bsuite", "bootdqn 60", "bootdqn 30", 2),
    "loss": ("Quantile Huber, 32x200x200", "calls/s", "RLax", "loss", "loss", 5),
    "tree32": ("Sum tree, batch 32", "cycles/s", "cpprb", "tree 32", "tree 32", 0.7),
    "tree256": ("Sum tree, batch 256", "cycles/s", "cpprb", "tree 256", "tree 256", 1.3),
    "launch": ("A second launch", "a minute", "Stable-Baselines3", "launch 0", "launch", 0.5),
    "launch-cached": (
        "A second launch, with JAX's cache",
        "a minute",
        "Stable-Baselines3",
        "launch 1",
        "launch",
        0.8,
    ),
}


def measure(python, module, arguments):
    """A rate and, for a compiled loop, the seconds of compilation."""
    command = [python, "-m", f"benchmarks.{module}", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result if isinstance(result, list) else [result, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peers", required=True, help="the Python that has benchmarks/peers/speed.txt"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print("| Workload | Bellmax | Peer | Ratio of medians | Ratio in each repeat |")
    print("|---|---|---|---|---|")
    regressions = []
    for name in options.only:
        title, unit, peer, our_arguments, their_arguments, floor = WORKLOADS[name]
        pairs = [
            (
                measure(sys.executable, "ours", our_arguments),
                measure(options.peers, "peers.speed", their_arguments),
            )
            for _ in range(options.repeats)
        ]
        ours, theirs, our_wait, their_wait = (
            statistics.median(pair[side][item] for pair in pairs)
            for item in (0, 1)
            for side in (0, 1)
        )
        each = ", ".join(f"{a[0] / b[0]:.2f}" for a, b in pairs)
        if our_wait:
            title += f" (compiling: {our_wait:.1f} s; {peer} {their_wait:.1f} s)"
        if ours / theirs < floor:
            regressions.append(f"{name} is at {ours / theirs:.2f}x, below its floor of {floor}x.")
        print(
            f"| {title} | {ours:,.0f} {unit} | {peer} {theirs:,.0f} | **{ours / theirs:.2f}x** "
            f"| {each} |",
            flush=True,
        )
    if regressions:
        sys.exit("\n".join(regressions))


if __name__ == "__main__":
    main()
