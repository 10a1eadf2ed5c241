"""Scoring a table of new rows."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from tests.offline.evaluation import shop

pytestmark = pytest.mark.slow


def read(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_row_gets_its_action_value_and_lead_and_its_id_stays_text(cli):
    shop.learn(shop.load(shop.rows(6_000)))
    Path("today.csv").write_text("id,AGE\n007,70\n=1+1,30\nc,7000\n")
    status, out, err = cli("predict", "run", "today.csv", "--out=actions.csv")
    assert (status, "Not supported in 1 row(s)" in out, "far outside" in err) == (0, True, True)
    old, young, odd = read("actions.csv")
    assert (old["id"], old["action"], old["next_best"]) == ("007", "call", "mail")
    assert (young["id"], young["action"], young["supported"]) == ("'=1+1", "mail", "yes")
    assert float(old["value"]) == pytest.approx(shop.BEST, abs=0.1)
    assert 0 < float(old["lead_low"]) < 0.4 < float(old["lead_high"]) < 0.8
    assert (odd["supported"], odd["why_not"]) == ("no", "its age is far outside the logs")
    assert "something else" in cli("predict", "run", "today.csv", "--out=today.csv")[2]
    shutil.rmtree("data")
    found = bellmax.predict("run", {"age": [70]})
    assert [found[name] for name in ("action", "lead", "supported")] == [
        ["call"],
        [None],
        ["unknown"],
    ]


@pytest.mark.exhaustive
def test_a_lead_that_is_only_fitted_noise_is_calibrated_away():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(3_000, 8))).add_prefix("x")
    table = table.assign(offer=rng.choice(["call", "mail"], 3_000), bought=rng.normal(size=3_000))
    data = shop.load(table[:2_000], obs="x*")
    run = shop.learn(data, updates=1_500, **{"agent.torso.sizes": 64})
    claimed = np.ptp(bellmax.load(run).predict(table[2_000:]).q_values, axis=1).mean()
    found = bellmax.predict(run, table[2_000:])
    assert claimed > 0.3 and abs(np.mean(found["lead"])) < claimed / 2
    assert np.mean(found["lead_low"]) < 0 < np.mean(found["lead_high"])


def test_a_recurrent_agent_scores_each_row_after_its_episodes_earlier_rows():
    """The first row's cue says which offer pays in the second row, which looks the same always."""
    rng = np.random.default_rng(0)
    rows = [
        (case, t, cue * (1 - t), offer, t * ((offer == "call") == (cue > 0)))
        for case, cue in enumerate(rng.choice([-1, 1], 600))
        for t, offer in enumerate(rng.choice(["call", "mail"], 2))
    ]
    table = pd.DataFrame(rows, columns=["id", "t", "Age", "offer", "bought"])
    run = shop.learn(shop.load(table, episode="id", step="t"), **{"agent.memory": "gru"})
    today = {"id": ["b", "a", "a", "b"], "t": [10, 10, 9, 9], "Age": [0, 0, 1, -1]}
    found = bellmax.predict(run, today)
    assert found["action"][:2] == ["mail", "call"]
    assert found["lead"][:2] == pytest.approx([1, 1], abs=0.25)
    with pytest.raises(UserError, match="no column 'id'"):
        bellmax.predict(run, {"Age": [0]})


def test_an_action_that_the_logs_never_took_in_such_rows_is_not_supported():
    table = shop.rows(4_000)
    table = table[(table["Age"] < 60) | (table["offer"] == "call")].assign(may="call|mail")
    run = shop.learn(shop.load(table, mask="may"))
    today = pd.DataFrame({"Age": [75, 75, 30, 30], "may": ["mail", "call|mail", "call", ""]})
    found = bellmax.predict(run, today)
    assert found["action"] == ["mail", "call", "call", None]
    assert found["supported"] == ["no", "yes", "yes", "no"]
    assert found["lead"][0] is None and found["lead"][1] > 0
    with pytest.raises(UserError, match=r"lacks may.*--mask=all"):
        bellmax.predict(run, today[["Age"]])
    assert bellmax.predict(run, today[["Age"]], mask="all")["action"] == ["call"] * 2 + ["mail"] * 2


@pytest.mark.exhaustive
def test_the_default_agent_values_a_rare_large_reward():
    """A sale of 200 in 1.5% of the rows is worth 3, and a sure one of 1 is worth 1."""
    offer = np.tile(["premium", "cheap"], 2_000)
    sale = np.where(offer == "cheap", 1, 200 * (np.arange(4_000) % 400 < 6))
    table = pd.DataFrame({"Age": np.arange(4_000) // 2_000, "offer": offer, "bought": sale})
    policy = bellmax.load(shop.learn(shop.load(table), holdout=0, updates=2_000))
    assert policy.act({"age": 0}) == "premium"
    assert policy.q_values({"age": 0}) == pytest.approx([1, 3], abs=0.6)
