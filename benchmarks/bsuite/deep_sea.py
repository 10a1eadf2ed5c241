"""The episode by which each seed solves Deep Sea of size 20, by bsuite's rule.

The same command resumes.
"""

import argparse
from pathlib import Path

from benchmarks.bsuite import scoring
from benchmarks.bsuite.training import train

SEA = "deep_sea/5"
SEEDS = range(5)
PRESETS = ("bootdqn/bsuite", "bootdqn/default", "dqn/bsuite")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--out", type=Path, default=Path("runs/deep-sea"))
    options = parser.parse_args()
    print("| Preset | Solved | By episode, for seeds 0 to 4 |\n|---|---|---|")
    for preset in options.presets:
        agent, episodes = preset.split("/")[0], []
        for seed in SEEDS:
            out = options.out / preset / str(seed)
            outcome = train(agent, {SEA: seed}, out=out, preset=preset, progress=False)[SEA]
            episodes.append(scoring.solved_at(outcome))
        cells = ", ".join(f"{count:,}" if count else "never" for count in episodes)
        print(f"| `{preset}` | {sum(map(bool, episodes))} of {len(SEEDS)} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
