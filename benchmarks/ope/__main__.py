"""How often `ope` is right, on problems whose policies' values are known.

The estimator was developed on seeds from 1000 up. Each trial is printed as it ends.
"""

import argparse
import json
import logging
import statistics
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np

import bellmax
from benchmarks.ope import decisions, public
from benchmarks.ope.problems import HORIZONS, KINDS, Drift, as_candidate
from benchmarks.ope.sepsis import STATES, Sepsis

NEAR = 0.05
QUIET = {"progress": False}


def judged(found, truth, logged):
    low, high = found["interval"]
    return {
        "truth": truth,
        "interval": [low, high],
        "verdict": found["verdict"],
        "refused": found["refused"],
        "covered": low <= truth <= high,
        "wrong": found["verdict"] == ("worse" if truth > logged else "better"),
        "called": found["verdict"] == ("better" if truth > logged else "worse"),
        "width": high - low,
    }


def train(agent, data, problem, folder):
    settings = {"agent.gamma": problem.gamma}
    return bellmax.train(agent, data=data, settings=settings, out=folder / agent, **QUIET)


def true_value(run, problem):
    policy = bellmax.load(run)

    def act(states):
        return policy.predict(dict(zip(problem.features, states.T, strict=True))).actions

    return problem.value(act)


def peer(options, *arguments):
    command = [options.peers, "-m", "benchmarks.peers.offline", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def coverage(seed, folder, options):
    """One policy of one kind. The width is in standard deviations of the logged returns."""
    problem, kind = Drift(seed), KINDS[seed // len(HORIZONS) % len(KINDS)]
    policy, data = problem.policy(kind), problem.data(folder / "data")
    found = bellmax.ope(as_candidate(policy), data=data, gamma=problem.gamma)
    result = judged(found, problem.value(policy), problem.value(None))
    result["width"] /= data.episodes.returns(problem.gamma).std()
    return {"horizon": problem.horizon, "kind": kind, "thin": problem.is_thin} | result


def one_step(seed, folder, options):
    """One policy on logs made from public data. The width is relative to that of plain AIPW."""
    problem, policy, facts = public.problem(seed, options.logs)
    given = {"propensities": facts["propensities"] == "given"}
    found = bellmax.ope(as_candidate(policy), data=problem.data(folder / "data", **given))
    truth, (low, high) = problem.value(policy), problem.plain_aipw(policy, **given)
    result = judged(found, truth, problem.logged_value)
    result["width"] /= high - low
    return facts | result | {"plain AIPW covered": bool(low <= truth <= high)}


def no_effect(seed, folder, options):
    """`cql` with five folds, where the actions change nothing. Horizons are 1, 2 and 5."""
    problem = Drift(seed // 3 * len(HORIZONS) + seed % 3, effect=0)
    run = train("cql", problem.data(folder / "data"), problem, folder)
    found = bellmax.ope(run, folds=5, **QUIET)
    return {"refused": found["refused"], "better": found["verdict"] == "better"}


def sepsis(seed, folder, options):
    """The default `cql`, on 15,000 episodes of the clinicians' policy. Simulating is timed too."""
    problem, start = Sepsis(), time.perf_counter()
    data = problem.data(15_000, seed, folder / "data")
    run = bellmax.train("cql", data=data, seed=seed, out=folder / "run", **QUIET)
    found = bellmax.ope(run, **QUIET)
    seconds = time.perf_counter() - start
    actions = bellmax.load(run).predict({"state": np.arange(STATES)}).actions
    truth = problem.value(np.eye(25)[actions], found["gamma"])
    logged = problem.value(problem.clinicians, found["gamma"])
    return judged(found, truth, logged) | {"logged": logged, "seconds": seconds}


def choice(seed, folder, options):
    """Whether the pick among eight policies is near the best; by chance, and by d3rlpy's FQE."""
    problem = Drift(seed)
    policies, data = problem.eight_policies(), problem.data(folder / "data")
    values = np.array([problem.value(policy) for policy in policies])
    is_near = values >= values.max() - NEAR * abs(values.max())
    candidates = {str(index): as_candidate(policy) for index, policy in enumerate(policies)}
    start = time.perf_counter()
    pick = int(bellmax.ope(candidates, data=data, gamma=problem.gamma)["name"])
    result = {"near": bool(is_near[pick]), "seconds": time.perf_counter() - start}
    result |= {"by chance": is_near.mean(), "values": values.round(3).tolist(), "pick": pick}
    if options.peers:
        estimates, seconds = peer(options, "estimate", seed)
        result |= {"d3rlpy near": bool(is_near[np.argmax(estimates)]), "d3rlpy seconds": seconds}
    return result


def learners(seed, folder, options):
    """Each agent's gain over the logs, in standard deviations of their returns, and its time."""
    problem, result = Drift(seed), {}
    data = problem.data(folder / "data")
    logged, spread = problem.value(None), data.episodes.returns(problem.gamma).std()
    for agent in ("cql", "bcq", "iql"):
        start = time.perf_counter()
        run = train(agent, data, problem, folder)
        seconds = time.perf_counter() - start
        found = {agent: (true_value(run, problem), seconds)}
        if options.peers and agent != "iql":
            found[f"d3rlpy {agent}"] = peer(options, "learn", agent, seed, run.summary["steps"])
        for name, (value, seconds) in found.items():
            result |= {name: (value - logged) / spread, f"{name} seconds": seconds}
    return result


def peer_learners(seed, folder, options):
    """d3rlpy's agents on the logs of `default_learner`, with 3,000 updates each."""
    return peer(options, "learn_one_step", decisions.SETS[seed], options.logs, 3_000)


def summarise(results):
    groups = {"All": results, "Not refused": [r for r in results if r.get("refused") is False]}
    for title, group in groups.items():
        if group:
            print(f"{title}: {len(group)}")
        for name, first in group[0].items() if group else ():
            column = [result[name] for result in group if name in result]
            if isinstance(first, bool):
                print(f"  {name}: {sum(column)}")
            elif isinstance(first, float):
                print(
                    f"  {name}: median {statistics.median(column):.3g}, mean {np.mean(column):.3g}"
                )


PARTS = {one_step: 208, coverage: 72, no_effect: 42, sepsis: 3, choice: 30, learners: 10}
PARTS |= {decisions.default_learner: 8, peer_learners: 8, decisions.letter: 1}
PARTS |= {decisions.trials: 3, decisions.bruhn: 40, decisions.lead: 3}


def main():
    parts = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--problems", type=int)
    parser.add_argument("--logs", help="a folder with the trials' files; see public.py")
    parser.add_argument("--peers", help="a Python that has benchmarks/peers/d3rlpy.txt")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    trial, results = parts[options.part], []
    with tempfile.TemporaryDirectory() as folder:
        if trial not in (choice, learners, sepsis):  # Those are timed with their compiling.
            jax.config.update("jax_compilation_cache_dir", f"{folder}/compiled")
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for seed in range(options.first, options.first + (options.problems or PARTS[trial])):
            results.append(trial(seed, Path(folder, str(seed)), options))
            print(seed, json.dumps(results[-1], default=float), flush=True)
    summarise(results)


if __name__ == "__main__":
    main()
