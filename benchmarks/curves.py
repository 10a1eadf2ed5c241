"""Trains every agent at its CartPole preset, and draws the curves on the agents' pages.

Finished runs in --out are not trained again.
"""

import argparse
import io
import json
from pathlib import Path

from matplotlib.ticker import EngFormatter
from PIL import Image

import bellmax
from bellmax.agents import Agent
from bellmax.figures.plotting import new_figure, tidy, to_png
from benchmarks.learning import EPISODES

ENV = "CartPole-v1"
SEEDS = range(3)
COLORS = ("#0072b2", "#d55e00", "#009e73")
# Each curve's name, with its agent and whether that learns from a data set.
CURVES = {name: (name, agent.needs_data) for name, agent in Agent.choices.items()}
del CURVES["fqf"]  # `benchmarks.extensions` draws its curves.
CURVES["cql-offline"] = ("cql", True)


def data_set(folder):
    """100,000 steps of a half-trained DQN that takes a random action three times in ten."""
    data = folder / "data"
    if not data.exists():
        budget = {"steps": 6_000, "schedule_steps": 50_000, "eval_episodes": 0}
        logger = bellmax.train("dqn", ENV, out=folder / "logger", progress=False, **budget)
        bellmax.collect(logger, out=data, steps=100_000, epsilon=0.3, progress=False)
    return data


def final_score(run):
    """The last checkpoint's mean return over fresh episodes, kept in the run's folder."""
    kept = run.path / "benchmark.json"
    if not kept.exists():
        kept.write_text(json.dumps(bellmax.evaluate(run, episodes=EPISODES)["mean_return"]))
    return json.loads(kept.read_text())


def draw(name, runs, logged_return):
    """One colour for each seed: its training return as a line, and its evaluations as dots."""
    figure = new_figure(6, 2.8)
    axes = figure.subplots()
    offline = logged_return is not None
    styles = {
        "return": {"linewidth": 1.1, "alpha": 0.75},
        "eval/return": {"marker": "o", "markersize": 4, "linestyle": "-" if offline else ""},
    }
    for seed, run, color in zip(SEEDS, runs, COLORS, strict=True):
        for metric, style in styles.items():
            records = [record for record in run.metrics if metric in record]
            steps, returns = ([record[key] for record in records] for key in ("steps", metric))
            label = f"seed {seed}" if metric == "eval/return" else None
            axes.plot(steps, returns, color=color, label=label, **style)
    if offline:
        axes.axhline(logged_return, color="grey", linestyle="--", linewidth=1, label="the data")
    axes.set(xlabel="updates" if offline else "steps", xlim=(0, None))
    axes.set(title=f"{name} on {ENV}", ylabel="mean return", ylim=(0, 520))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(frameon=False, loc="outside right center", handlelength=1.2)
    tidy(axes)
    return to_image(figure)


def to_image(figure):
    """Renders a figure with a small palette, which keeps the file small."""
    image = Image.open(io.BytesIO(to_png(figure)))
    return image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CURVES, default=list(CURVES))
    parser.add_argument("--out", type=Path, default="runs/curves")
    parser.add_argument("--images", type=Path, default="docs/images/agents")
    options = parser.parse_args()
    options.images.mkdir(parents=True, exist_ok=True)
    print("| Curve | Steps or updates | The data's return | Seeds 0, 1, 2 |")
    print("|---|---|---|---|")
    for name in options.only:
        agent, offline = CURVES[name]
        source = {"data": data_set(options.out)} if offline else {"loop": "compiled"}
        logged_return = bellmax.inspect_data(source["data"])["mean_return"] if offline else None
        out = options.out / name
        runs = bellmax.train(agent, ENV, seeds=SEEDS, out=out, progress=False, **source)
        draw(name, runs, logged_return).save(options.images / f"{name}.png", optimize=True)
        scores = ", ".join(f"{final_score(run):.1f}" for run in runs)
        logged = f"{logged_return:.1f}" if offline else ""
        print(f"| `{name}` | {runs[0].summary['steps']:,} | {logged} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
