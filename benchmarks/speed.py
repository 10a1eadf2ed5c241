"""Bellmax beside its peers, on the same work. Run it on a quiet machine: `make benchmark`."""

import argparse
import statistics
import subprocess
import sys

# Title, unit, peer, our arguments, the peer's, and the ratio to reach.
WORKLOADS = {
    "dqn": ("DQN on CartPole", "steps/s", "Stable-Baselines3", "dqn 42000", "dqn 6000", 4),
    "qrdqn": ("QR-DQN, 200 quantiles", "steps/s", "SB3-Contrib", "qrdqn 17000", "qrdqn 500", 15),
    "loss": ("Quantile Huber, 32x200x200", "calls/s", "RLax", "loss", "loss", 5),
    "tree32": ("Sum tree, batch 32", "cycles/s", "cpprb", "tree 32", "tree 32", 0.7),
    "tree256": ("Sum tree, batch 256", "cycles/s", "cpprb", "tree 256", "tree 256", 1.3),
}


def rate(python, module, arguments):
    command = [python, "-m", f"benchmarks.{module}", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has benchmarks/peers.txt")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print("| Workload | Bellmax | Peer | Ratio of medians | Ratio in each repeat | Target |")
    print("|---|---|---|---|---|---|")
    missed = False
    for name in options.only:
        title, unit, peer, our_arguments, their_arguments, target = WORKLOADS[name]
        pairs = [
            (
                rate(sys.executable, "ours", our_arguments),
                rate(options.peers, "peers", their_arguments),
            )
            for _ in range(options.repeats)
        ]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        each = ", ".join(f"{a / b:.1f}" for a, b in pairs)
        missed |= ours / theirs < target
        print(
            f"| {title} | {ours:,.0f} {unit} | {peer} {theirs:,.0f} | **{ours / theirs:.1f}x** "
            f"| {each} | {target}x |",
            flush=True,
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
