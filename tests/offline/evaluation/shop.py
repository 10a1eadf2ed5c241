"""Logs in which a call works for the old and a mail for the young."""

import numpy as np
import pandas as pd

import bellmax

SMALL = {"agent.torso.sizes": 16, "agent.optimizer.learning_rate": 0.02, "updates": 300}
SMALL |= {"log_steps": "100%", "validation": 0}
BEST, LOGGED = 0.6, 0.4


def rows(size=2_000, seed=0):
    rng = np.random.default_rng(seed)
    age, offer = rng.uniform(20, 80, size).round(3), rng.choice(["call", "mail"], size)
    bought = rng.random(size) < np.where((age > 50) == (offer == "call"), 0.6, 0.2)
    return pd.DataFrame({"Age": age, "offer": offer, "bought": 1 * bought})


def load(table=None, out="data", **options):
    table = rows() if table is None else table
    options = {"obs": "Age", "action": "offer", "reward": "bought"} | options
    return bellmax.import_data(table, out=out, **options)


def learn(data, agent="cql", out="run", **settings):
    return bellmax.train(agent, data=data, out=out, settings=SMALL | settings, progress=False)


def by_age(row):
    return "call" if row["age"] > 50 else "mail"
