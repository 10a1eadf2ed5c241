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
    policy = bellmax.load(shop.learn(shop.load()))
    Path("today.csv").write_text("id,AGE\n007,70\n=1+1,30\nc,7000\n")
    status, out, err = cli("predict", "run", "today.csv", "--out=actions.csv")
    assert (status, "Not supported in 1 row(s)" in out, "far outside" in err) == (0, True, True)
    old, young, odd = read("actions.csv")
    assert (old["id"], old["action"], old["next_best"]) == ("007", "call", "mail")
    assert (young["id"], young["action"], young["supported"]) == ("'=1+1", "mail", "yes")
    call, mail = policy.q_values({"age": 70})
    assert (float(old["value"]), float(old["lead"])) == pytest.approx((call, call - mail), 1e-4)
    assert (odd["supported"], odd["why_not"]) == ("no", "its age is far outside the logs")
    assert "something else" in cli("predict", "run", "today.csv", "--out=today.csv")[2]
    shutil.rmtree("data")
    assert bellmax.predict("run", {"age": [70]})["supported"] == ["unknown"]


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


def test_the_default_counts_a_rare_large_reward():
    """A sale of 200 in 1.5% of the rows is worth 3, and a sure one of 1 is worth 1."""
    offer = np.tile(["premium", "cheap"], 2_000)
    sale = np.where(offer == "cheap", 1, 200 * (np.arange(4_000) % 400 < 6))
    table = pd.DataFrame({"Age": np.arange(4_000) // 2_000, "offer": offer, "bought": sale})
    policy = bellmax.load(shop.learn(shop.load(table), holdout=0, updates=2_000))
    assert policy.act({"age": 0}) == "premium"
    assert policy.q_values({"age": 0}) == pytest.approx([1, 3], abs=0.6)
