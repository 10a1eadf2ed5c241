"""What `--start_from` and `--demos` are worth: wind, logs and then online, and a sparse maze.

Their defaults were tuned on seeds from 100 up. Finished runs in --out are not trained again.
"""

import argparse
import math
import statistics
from pathlib import Path

import gymnasium
import numpy as np

import bellmax

LANDER = "LunarLander-v3"
WIND = {"enable_wind": True, "wind_power": 15.0, "turbulence_power": 1.5}


def train(out, *arguments, **settings):
    return bellmax.train(*arguments, out=out, progress=False, **settings)


def evaluations(run):
    return [record["eval/return"] for record in run.metrics if "eval/return" in record]


def wind(folder, seeds):
    """The steps until an evaluation in wind reaches 200, afresh and from a run without wind."""
    calm = train(folder / "calm", "dqn", LANDER, seed=seeds[0] + 50, eval_steps="100%")
    before = bellmax.evaluate(calm, episodes=20, settings={"env_args": WIND})["mean_return"]
    print(f"The calm run scores {evaluations(calm)[-1]:.0f}, and {before:.0f} in wind.")
    common = {"env_args": WIND, "stop_at_return": 200, "eval_steps": 10_000}
    for name, start in (("from the calm run", {"start_from": calm}), ("afresh", {})):
        steps = []
        for seed in seeds:
            run = train(folder / f"{name} {seed}", "dqn", LANDER, seed=seed, **common, **start)
            steps.append(run.summary["steps"] if evaluations(run)[-1] >= 200 else math.inf)
        print(f"Steps to 200 {name}: median {statistics.median(steps):,} of {steps}", flush=True)


def offline_to_online(folder, seeds, env, logger_steps, steps):
    """Every evaluation of CQL online, after it has learned from a half-trained DQN's logs."""
    for seed in seeds:
        own = folder / f"{env} {seed}"
        budget = {"steps": logger_steps, "eval_episodes": 0}
        budget["schedule_steps"] = bellmax.configure(agent="dqn", env=env).steps
        logger = train(own / "logger", "dqn", env, seed=seed, **budget)
        if not (data := own / "logs").exists():
            bellmax.collect(logger, out=data, steps=100_000, epsilon=0.3, seed=seed, progress=False)
        offline = train(
            own / "offline", "cql", env, data=data, seed=seed, eval_steps="100%", eval_episodes=50
        )
        budget = {"steps": steps, "eval_steps": "10%", "eval_episodes": 20}
        online = train(own / "online", env=env, start_from=offline, seed=seed, **budget)
        print(
            f"{env}, seed {seed}: logs {bellmax.inspect_data(data)['mean_return']:.0f}, offline "
            f"{evaluations(offline)[-1]:.0f}, online {[round(x) for x in evaluations(online)]}",
            flush=True,
        )


class Maze(gymnasium.Env):
    """A key in one corner of a 12 by 12 grid opens a door in another. Only that pays: 1."""

    SIZE, LIMIT = 12, 60
    MOVES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])
    observation_space = gymnasium.spaces.Box(0, SIZE, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.has_key, self.time = self.np_random.integers(4, size=2), False, 0
        return self.observe(), {}

    def step(self, action):
        self.place = np.clip(self.place + self.MOVES[action], 0, self.SIZE - 1)
        self.has_key = self.has_key or (self.place == self.SIZE - 1).all()
        self.time += 1
        is_out = bool(self.has_key and tuple(self.place) == (0, self.SIZE - 1))
        return self.observe(), float(is_out), is_out, self.time >= self.LIMIT, {}

    def observe(self):
        return np.array([*self.place, self.has_key], np.float32)


def guide(obs):
    x, y, has_key = obs
    if has_key:
        return 3 if y == Maze.SIZE - 1 else 0
    return 2 if x < y else 0 if y < Maze.SIZE - 1 else 2


def maze(folder, seeds):
    """The share of 50 episodes that get out, with twenty demonstrations and without."""
    if not (demos := folder / "demos").exists():
        bellmax.collect(guide, env=Maze, episodes=20, out=demos, progress=False)
    variants = {
        "without demonstrations": {},
        "with them": {"demos": demos},
        "with them and a margin": {"demos": demos, "agent.demo_margin": 0.8},
    }
    for name, settings in variants.items():
        settings = settings | {"steps": 20_000, "eval_steps": "100%", "eval_episodes": 50}
        runs = [
            train(folder / f"{name} {s}", "dqn", Maze, seed=s, settings=settings) for s in seeds
        ]
        print(f"The maze {name}: {[evaluations(run)[-1] for run in runs]}", flush=True)


PARTS = {
    "wind": wind,
    "cartpole": lambda *place: offline_to_online(*place, "CartPole-v1", 6_000, 20_000),
    "lander": lambda *place: offline_to_online(*place, LANDER, 40_000, 50_000),
    "maze": maze,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(5)))
    parser.add_argument("--out", type=Path, default="runs/fine-tuning")
    options = parser.parse_args()
    for name in options.only:
        PARTS[name](options.out / name, options.seeds)


if __name__ == "__main__":
    main()
