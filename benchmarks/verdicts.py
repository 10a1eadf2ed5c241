"""How often `ope` is right, on random tabular problems whose values are known exactly.

Each problem goes through import, train and ope. The estimator was developed on seeds from 1000 up.
"""

import argparse
import functools
import logging
import tempfile

import jax
import numpy as np

import bellmax
from tests.problems import Problem

# What is judged: a careful learner, a clone, and a learner that was given the wrong rewards.
KINDS = ("cql", "bc", "misled")


def trial(seed, folder, noise):
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    problem = Problem.random(rng)
    logged = functools.partial(problem.data, rng=rng, noise=noise)
    episodes, given = int(rng.choice([500, 2_000, 5_000])), bool(rng.integers(2))
    data = training = logged(episodes, out=f"{folder}/data", propensities=given)
    if kind == "misled":
        training = logged(episodes, out=f"{folder}/wrong", sign=-1)
        data = logged(episodes // 5, out=f"{folder}/small", propensities=given)
    settings = {"agent.gamma": problem.gamma, "agent.torso.sizes": 32, "log_steps": "100%"}
    agent = "bc" if kind == "bc" else "cql"
    run = bellmax.train(
        agent, data=training, updates=1_000, settings=settings, out=f"{folder}/run", progress=False
    )
    policy, found = bellmax.load(run), bellmax.ope(run, data=data)
    states, actions = problem.logger.shape
    values = (np.arange(100) + 0.5) / 100 if noise else [0]
    chosen = [[policy.act({"state": s, "noise": x}) for x in values] for s in range(states)]
    truth = problem.value(np.eye(actions)[chosen].mean(axis=1))
    gap = truth - problem.value(problem.logger)
    return {
        "covered": found["interval"][0] <= truth <= found["interval"][1],
        "wrong": found["verdict"] == ("worse" if gap > 0 else "better"),
        "large": abs(gap) > (problem.extreme(np.max) - problem.extreme(np.min)) / 5,
        "called": found["verdict"] == ("better" if gap > 0 else "worse"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--problems", type=int, default=60)
    parser.add_argument("--noise", action="store_true", help="add a feature, so no state recurs")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for seed in range(options.first, options.first + options.problems):
            results.append(trial(seed, f"{folder}/{seed}", options.noise))
    large = [result for result in results if result["large"]]
    print("| Rate | Measured |\n|---|---|")
    for title, name, among in (
        ("The interval covers the true value", "covered", results),
        ("The verdict is wrong", "wrong", results),
        ("A gap over a fifth of the range is called", "called", large),
    ):
        count = sum(result[name] for result in among)
        print(f"| {title} | **{count / len(among):.0%}** ({count} of {len(among)}) |")


if __name__ == "__main__":
    main()
