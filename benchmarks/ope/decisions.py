"""From public data to a decision: the default learner, `select`, clusters and `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd

import bellmax
from benchmarks.ope import public

QUIET = {"progress": False}
SETS = public.DEVELOPMENT + public.HELD_OUT
TRIALS = ("hillstrom", "hillstrom spend", "actg")
CHOSEN = ("agent.regularizer.alpha", "agent.optimizer.weight_decay", "updates")


def true_value(run, problem):
    policy = bellmax.load(run)
    return problem.value(lambda x: policy.predict(problem.table(x)).actions, fresh=True)


def import_trial(name, options, out, rows=slice(None)):
    features, arm, outcome = public.trial(name, options.logs)
    table = features.assign(arm=arm, outcome=outcome).iloc[rows]
    roles = {"action": "arm", "reward": "outcome", "propensity": 1 / arm.nunique()}
    return bellmax.import_data(table, obs=list(features), out=out, **roles)


def default_learner(seed, folder, options):
    """The default `cql` on skewed logs of each set, beside the logs and extra trees."""
    name = SETS[seed % len(SETS)]
    problem = public.skewed(name, options.logs, seed // len(SETS))
    run = bellmax.train("cql", data=problem.data(folder / "data"), out=folder / "run", **QUIET)
    return {
        "set": name,
        "rows": len(problem.rows),
        "logs": problem.logged_value,
        "cql": true_value(run, problem),
        "extra trees": problem.value(problem.extra_trees(), fresh=True),
        "chosen": [run.settings[name] for name in CHOSEN],
    }


def letter(seed, folder, options):
    """`select` on 10,000 skewed rows of Letter."""
    rng = np.random.default_rng(seed)
    problem = public.OneStep("letter", options.logs, rng, greediness=0.9, size=8_000)
    problem.log(rng.choice(len(problem.x), 10_000, replace=False))
    found = bellmax.select(problem.data(folder / "data"), out=folder / "all", **QUIET)
    result = {"logs": problem.logged_value, "picked": found["picked"]}
    for one in found["candidates"]:
        truth = true_value(folder / "all" / one["name"], problem)
        result[one["name"]] = [truth, one["interval"], one["verdict"]]
    return result


def trials(seed, folder, options):
    """The default `cql` on a real trial, valued with five folds, beside the best single action."""
    name = TRIALS[seed % len(TRIALS)]
    data = import_trial(name, options, folder / "data")
    run = bellmax.train("cql", data=data, seed=seed // len(TRIALS), out=folder / "run", **QUIET)
    found = bellmax.ope(run, folds=5, **QUIET)
    _, arm, outcome = public.trial(name, options.logs)
    best = outcome.groupby(arm).agg(["mean", "sem"]).sort_values("mean").iloc[-1]
    return {
        "set": name,
        "cql": found["policy_value"],
        "best single action": best.tolist(),
        "chosen": [run.settings[name] for name in CHOSEN],
    }


def bruhn(seed, folder, options):
    """The arms are redrawn by school, so no policy can differ from the logs."""
    table = pd.read_csv(Path(options.logs, "bruhn2016.csv.gz"))
    schools, school = np.unique(table["school"], return_inverse=True)
    table["treatment"] = np.random.default_rng(seed).integers(2, size=len(schools))[school]
    roles = {"action": "treatment", "reward": "outcome.test.score", "cluster": "school"}
    data = bellmax.import_data(table, obs="*", propensity=0.5, out=folder / "data", **roles)
    found = bellmax.ope(bellmax.train("cql", data=data, out=folder / "run", **QUIET))
    return {"refused": found["refused"], "false verdict": found["verdict"] != "cannot tell"}


def lead(seed, folder, options):
    """Trains on half of Hillstrom's spend, and realises the top fifth's lead on the other half."""
    features, arm, outcome = public.trial("hillstrom spend", options.logs)
    old, new = np.split(np.random.default_rng(seed).permutation(len(arm)), 2)
    data = import_trial("hillstrom spend", options, folder / "data", old)
    run = bellmax.train("cql", data=data, out=folder / "run", **QUIET)
    found = pd.DataFrame(bellmax.predict(run, features.iloc[new]), index=new)
    top = found.nlargest(len(found) // 5, "lead")
    taken = arm[top.index]
    signs = 1.0 * (taken == top["action"]) - (taken == top["next_best"])
    realised = arm.nunique() * signs * outcome[top.index]
    low, high = top["lead_low"].mean(), top["lead_high"].mean()
    return {
        "lead": top["lead"].mean(),
        "interval": [low, high],
        "realised": [realised.mean(), realised.sem()],
        "covered": bool(low <= realised.mean() <= high),
    }
