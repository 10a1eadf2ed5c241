"""Trains agents on bsuite through `sweep`, scores them, and draws the radar plot.

    python -m benchmarks.bsuite --agents bootdqn dqn --out runs/bsuite

The same command resumes. `scores.md` and `radar.png` are written beside the runs.
"""

import argparse
from pathlib import Path

import numpy as np
from bsuite import sweep

from bellmax.figures import plotting
from benchmarks.bsuite import radar, scoring
from benchmarks.bsuite.training import train

# Their settings differ in nothing, or only in the unit of reward, so each needs a seed of its own.
_ALIKE = ("catch", "mountain_car", "cartpole")


def chosen_ids(experiment, count):
    """Evenly spaced from the first setting to the last, or all if there are no more."""
    ids = [name for name in sweep.SWEEP if name.split("/")[0] == experiment]
    places = np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(int)
    return [ids[place] for place in places]


def table(measured, details):
    """Markdown, with a row for each experiment. Behind a score stand those of its runs alone."""
    columns = measured | {f"{name}, published": row for name, row in radar.PUBLISHED.items()}
    experiments = list(next(iter(measured.values())))
    lines = [["Experiment", *columns], ["---"] * (len(columns) + 1)]
    for name in experiments:
        cells = [f"{row[name]:.2f}{details.get((key, name), '')}" for key, row in columns.items()]
        lines.append([name, *cells])
    means = [np.mean([row[name] for name in experiments]) for row in columns.values()]
    lines.append(["**Mean**", *(f"**{mean:.2f}**" for mean in means)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=["bootdqn", "dqn"])
    parser.add_argument("--only", nargs="+", choices=scoring.EXPERIMENTS, metavar="EXPERIMENT")
    parser.add_argument("--settings", type=int, default=5, help="Of each experiment; 23 is all.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path, default=Path("runs/bsuite"))
    options = parser.parse_args()

    ids = {name: chosen_ids(name, options.settings) for name in options.only or scoring.EXPERIMENTS}
    seeds = {
        one: options.seed + place * (name.removesuffix("_scale") in _ALIKE)
        for name, own in ids.items()
        for place, one in enumerate(own)
    }
    measured, details = {}, {}
    for agent in options.agents:
        outcomes = train(agent, seeds, out=options.out, workers=options.workers)
        measured[agent] = {}
        for name, own in ids.items():
            measured[agent][name] = scoring.score(name, [outcomes[one] for one in own])
            alone = [scoring.score(name, [outcomes[one]]) for one in own]
            details[agent, name] = f" ({' '.join(f'{100 * x:.0f}' for x in alone)})"
    print(text := table(measured, details))
    (options.out / "scores.md").write_text(text)
    if not options.only:
        (options.out / "radar.png").write_bytes(plotting.to_png(radar.draw(measured)))


if __name__ == "__main__":
    main()
