"""Trains agents on bsuite through `sweep`, scores them, and draws the radar plot.

    python -m benchmarks.bsuite --agents bootdqn dqn --out runs/bsuite

The same command resumes. `scores.md` and `radar.png` are written beside the runs.
"""

import argparse
import collections
import math
from pathlib import Path

import numpy as np
from bsuite import sweep

import bellmax
from bellmax import plotting
from benchmarks.bsuite import radar, scoring

# A Deep Sea run goes on to the next of these budgets unless its score is settled.
_STAGES = (1_000, 2_500, 5_000, 10_000)


def chosen_ids(experiment, count):
    """Evenly spaced from the first setting to the last, or all if there are no more."""
    ids = [name for name in sweep.SWEEP if name.split("/")[0] == experiment]
    places = np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(int)
    return [ids[place] for place in places]


def train(agent, ids, options):
    """Gives each id's `Outcome`, once its score is settled."""
    outcomes, left = {}, list(ids)
    for stage in _STAGES:
        by_budget = collections.defaultdict(list)
        for name in left:
            limit, is_sea = scoring.episode_limit(name), name.startswith("deep_sea")
            by_budget[min(limit, stage) if is_sea else limit, is_sea].append(name)
        for (episodes, is_sea), names in by_budget.items():
            for run in bellmax.sweep(
                [agent],
                [f"bsuite/{name}" for name in names],
                seeds=[options.seed],
                out=options.out,
                workers=options.workers,
                episodes=episodes,
                eval_episodes=0,
                log_steps=_sea_log_steps(ids) if is_sea else 5_000,
                checkpoint_steps=10_000_000,
                metrics="benchmarks.bsuite.scoring:measure",
            ):
                if run["status"] != "finished":
                    raise SystemExit(f"{run['path']} failed: {run['error']}")
                name = run["env"].removeprefix("bsuite/")
                outcomes[name] = scoring.Outcome.of(name, bellmax.Run(run["path"]).metrics)
        left = [name for name in left if not scoring.is_settled(outcomes[name])]
    return outcomes


def _sea_log_steps(ids):
    """An episode has as many steps as the sea's size, so a record falls on every tenth one."""
    sizes = [sweep.SETTINGS[name]["size"] for name in ids if name.startswith("deep_sea")]
    return 10 * math.gcd(*sizes)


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
    measured, details = {}, {}
    for agent in options.agents:
        outcomes = train(agent, [one for own in ids.values() for one in own], options)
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
