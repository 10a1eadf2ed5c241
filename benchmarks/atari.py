"""Atari: every game, the presets for a CPU, and two published results. Finished runs are kept."""

import argparse
import statistics
from pathlib import Path

import numpy as np

import bellmax
from bellmax.envs.atari_scores import GAMES
from bellmax.figures import plotting

# Preset, game, seeds and changes. No preset was tuned on a seed that it is shown with.
FIRST_PART = {"steps": 600_000, "schedule_steps": 1_500_000}  # The whole run, stopped early.
CPU_RUNS = (
    ("qrdqn/atari-cpu", "Pong", (6, 7), {}),
    ("pqn/atari-cpu", "Pong", (3,), {}),
    ("qrdqn/atari-cpu", "Breakout", (6,), FIRST_PART),
)
GUIDE_LINES, EPISODES = {"Pong": 15, "Breakout": 20}, 32
# Dopamine's five QR-DQN runs on Breakout: the mean training return in each 250,000 steps
# (Castro et al., 2018, its baselines for Breakout).
SHORT_RUN = {"steps": 500_000, "eval_episodes": 0, "overlap": False}
ITERATION_STEPS, DOPAMINE = 250_000, (4.5, 18.7)
DRQ_ON_ASSAULT = 580, 41  # Of the 100 runs of DrQ(epsilon) by Agarwal et al. (2021).


def train(out, preset, game, seed, **settings):
    folder = Path(out, f"{preset.replace('/', '-')}-{game}-{seed}")
    if (folder / "summary.json").exists() and bellmax.Run(folder).summary["status"] == "finished":
        return bellmax.Run(folder)
    return bellmax.train(env=f"ALE/{game}-v5", preset=preset, seed=seed, out=folder, **settings)


def column(run, *names):
    """Those values of the records that have a training return."""
    return np.array([[r[name] for name in names] for r in run.metrics if "return" in r]).T


def smooth(values, records=5):
    return np.convolve(values, np.ones(records) / records, "valid")


def games(options):
    """Plays and learns for a moment in each of the 57."""
    small = {"steps": 120, "warmup_steps": 100, "num_envs": 1, "steps_per_update": 10}
    for name in GAMES:
        config = bellmax.configure(preset="qrdqn/atari-cpu", env=name, log_steps=120, **small)
        with bellmax.training.HostLoop(config) as loop:
            ((_, metrics),) = loop
        assert metrics["updates"] == 2 and np.isfinite(metrics["loss"]), name
    print(f"All {len(GAMES)} games run.")


def cpu(options):
    print("| Preset | Game | Seed | Steps | Minutes | Score | Human-normalised |")
    print("|---|---|---|---|---|---|---|")
    figure = plotting.new_figure(8, 3.2)
    panels = dict(zip(GUIDE_LINES, figure.subplots(1, 2), strict=True))
    for preset, game, seeds, changes in CPU_RUNS:
        for seed, line in zip(seeds, ("-", "--"), strict=False):
            run = train(options.out, preset, game, seed, eval_episodes=0, **changes)
            result = bellmax.evaluate(run, episodes=EPISODES)
            error = result["std_return"] / (EPISODES - 1) ** 0.5
            print(
                f"| `{preset}` | {game} | {seed} | {run.summary['steps']:,} "
                f"| {run.summary['seconds'] / 60:.1f} | **{result['mean_return']:.1f}** "
                f"± {error:.1f} | {result['human_normalized']:.0%} |",
                flush=True,
            )
            seconds, returns = (smooth(x) for x in column(run, "seconds", "return"))
            agent = preset.partition("/")[0]
            colour = plotting.BLUE if agent == "qrdqn" else plotting.RED
            panels[game].plot(
                seconds / 60, returns, line, color=colour, label=f"{agent}, seed {seed}"
            )
    for game, axes in panels.items():
        axes.axhline(GUIDE_LINES[game], color="grey", linewidth=0.6)
        axes.set(title=game, xlabel="minutes on one core", ylabel="training return", xlim=(0, None))
        axes.legend(frameon=False, fontsize=8)
        plotting.tidy(axes)
    figure.savefig(Path(options.pictures, "atari-cpu.png"))


def published(options):
    run = train(options.out, "qrdqn/atari", "Breakout", 0, **SHORT_RUN)
    steps, episodes, returns = column(run, "steps", "episodes", "return")
    counts = np.diff(episodes, prepend=0)
    figure = plotting.new_figure(6, 3.2)
    axes = figure.subplots()
    axes.plot(steps / 1000, returns, color=plotting.BLUE, label="Bellmax")
    print("| Steps | Bellmax | Dopamine | Difference |\n|---|---|---|---|")
    for number, theirs in enumerate(DOPAMINE):
        first, last = number * ITERATION_STEPS, (number + 1) * ITERATION_STEPS
        inside = (steps > first) & (steps <= last)
        ours = statistics.fmean(returns[inside], counts[inside])
        print(f"| {first:,} to {last:,} | **{ours:.1f}** | {theirs} | {ours / theirs - 1:+.0%} |")
        for mean, name, colour in ((ours, "Bellmax", "black"), (theirs, "Dopamine", plotting.RED)):
            label = None if number else f"{name}'s mean per 250,000 steps"
            axes.hlines(mean, first / 1000, last / 1000, colour, "--", label=label)
    axes.set(title="QR-DQN on Breakout", xlabel="thousand steps", ylabel="training return")
    axes.legend(frameon=False, fontsize=8)
    plotting.tidy(axes)
    figure.savefig(Path(options.pictures, "breakout.png"))


def efficient(options):
    """A preset of Atari-100k, to its budget."""
    run = train(options.out, "dqn/atari-100k-eps", "Assault", 0, eval_episodes=0)
    result = bellmax.evaluate(run, episodes=100)
    error = result["std_return"] / 99**0.5
    minutes = run.summary["seconds"] / 60
    print(f"Assault: {result['mean_return']:.0f} ± {error:.0f}, in {minutes:.0f} minutes.")
    print("Published: {} with a standard deviation of {} between runs.".format(*DRQ_ON_ASSAULT))


def main():
    parts = {"games": games, "cpu": cpu, "published": published, "efficient": efficient}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--out", default="runs/atari")
    parser.add_argument("--pictures", default="docs/images")
    options = parser.parse_args()
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
