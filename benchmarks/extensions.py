"""The scores and learning curves on the pages of HL-Gauss, FQF, RND and resets.

Their defaults were tuned on seeds from 100 up. Finished runs in --out are not trained again.
"""

import argparse
from pathlib import Path

import gymnasium
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from matplotlib.ticker import EngFormatter

import bellmax
from bellmax.figures.plotting import new_figure, tidy
from benchmarks.curves import COLORS, final_score, to_image

SEEDS = range(5)
CLASSIC = ("CartPole-v1", "Acrobot-v1")
COMPILED = {"agent": "dqn", "loop": "compiled"}
HIGH_RATIO = COMPILED | {"steps": 20_000, "steps_per_update": 0.25}


class SparseMountainCar(gymnasium.Wrapper):
    """Gymnasium's MountainCar, with a reward of 1 at the flag and 0 everywhere else."""

    def __init__(self):
        super().__init__(gymnasium.make("MountainCar-v0"))

    def step(self, action):
        obs, _, terminated, truncated, info = self.env.step(action)
        return obs, float(terminated), terminated, truncated, info


def large_lake():
    """Gymnasium's FrozenLake on a random 16 by 16 map, without slipping. Only the goal pays."""
    lake = generate_random_map(size=16, p=0.85, seed=0)
    return gymnasium.make("FrozenLake-v1", desc=lake, is_slippery=False)


# For each page: its tasks, and the settings of each method that it compares.
PAGES = {
    "hl_gauss": (CLASSIC, {"hl_gauss": COMPILED | {"agent.head": "hl_gauss"}}),
    "fqf": (CLASSIC, {"fqf": COMPILED | {"agent": "fqf"}}),
    "rnd": (
        ("benchmarks.extensions:large_lake", "benchmarks.extensions:SparseMountainCar"),
        {"rnd": {"agent": "dqn", "agent.novelty": "rnd"}, "no bonus": {"agent": "dqn"}},
    ),
    "resets": (
        ("CartPole-v1",),
        {"resets": HIGH_RATIO | {"agent.extension": "resets"}, "no resets": HIGH_RATIO},
    ),
}


def draw(axes, label, runs, color):
    """Draws each seed's mean training return."""
    for run in runs:
        records = [record for record in run.metrics if "return" in record]
        steps, returns = ([record[key] for record in records] for key in ("steps", "return"))
        axes.plot(steps, returns, color=color, linewidth=1, alpha=0.7, label=label)
        label = None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PAGES, default=list(PAGES))
    parser.add_argument("--out", type=Path, default="runs/extensions")
    parser.add_argument("--images", type=Path, default="docs/images/agents")
    options = parser.parse_args()
    print("| Task | Method | Steps | Seeds 0 to 4 |\n|---|---|---|---|")
    for page in options.only:
        envs, methods = PAGES[page]
        figure = new_figure(6.5, 2.8)
        for env, axes in zip(envs, figure.subplots(1, len(envs), squeeze=False)[0], strict=True):
            task = env.rpartition(":")[2]
            for (label, settings), color in zip(methods.items(), COLORS, strict=False):
                out = options.out / task / label
                runs = bellmax.train(
                    env=env, seeds=SEEDS, out=out, settings=settings, progress=False
                )
                draw(axes, label, runs, color)
                scores = ", ".join(f"{final_score(run):.4g}" for run in runs)
                print(f"| {task} | {label} | {runs[0].summary['steps']:,} | {scores} |", flush=True)
            axes.set(title=task, xlabel="steps", ylabel="training return", xlim=(0, None))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.legend(frameon=False)
            tidy(axes)
        to_image(figure).save(options.images / f"{page}.png", optimize=True)


if __name__ == "__main__":
    main()
