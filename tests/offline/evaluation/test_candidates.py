"""Functions, models and several candidates at once; and the page."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from bellmax.offline.evaluation.estimation.estimator import Estimate
from bellmax.offline.evaluation.estimation.verdict import rank
from tests.offline.evaluation import shop


@pytest.fixture
def decades():
    """Ages in whole decades, so that the logs are a table and the estimates nearly plain means."""
    table = shop.rows(3_000)
    return table.assign(Age=table["Age"] // 10 * 10 + 5)


def plain_mean(table, actions):
    """Each age's mean outcome under the action, weighted by how common the age is."""
    means = table[table["offer"] == actions].groupby("Age")["bought"].mean()
    return table["Age"].map(means).mean()


def test_every_form_of_a_rule_gets_the_plain_mean(decades):
    def for_all(rows):
        return np.where(rows["Age"] > 50, "call", "mail")

    def probabilities(df):
        return pd.DataFrame({"mail": 1.0 * (df["Age"] <= 50), "call": 1.0 * (df["Age"] > 50)})

    def moved(rows):
        return pd.Series(for_all(rows)).sort_values()

    data = shop.load(decades.assign(rule=for_all(decades)), proposed="rule")
    forms = [
        shop.by_age,
        for_all,
        probabilities,
        moved,
        lambda row: {shop.by_age(row): 1},
        "proposed",
    ]
    found = bellmax.ope([*forms, "tests.offline.evaluation.shop:by_age"], data=data)
    values = [one["policy_value"] for one in found["candidates"]]
    assert len(set(values)) == 1
    assert values[0] == pytest.approx(plain_mean(decades, for_all(decades)), abs=0.002)
    assert (found["verdict"], found["optimism"]) == ("better", pytest.approx(0, abs=1e-6))


def test_a_scikit_learn_model_gets_the_columns_that_it_was_fitted_on(decades, caplog):
    tree = pytest.importorskip("sklearn.tree")
    model = tree.DecisionTreeClassifier().fit(pd.DataFrame({"Age": [45, 55]}), ["mail", "call"])
    data = shop.load(decades.assign(club=decades.index % 2), obs="club,Age")
    found = bellmax.ope({"model": model, "rule": shop.by_age}, data=data)
    assert len({one["policy_value"] for one in found["candidates"]}) == 1
    assert "too high" in found["warnings"][0] and "one action" not in caplog.text
    bellmax.ope(model.fit(pd.DataFrame({"Age": [4, 5]}), ["mail", "call"]), data=data)
    assert "one action in every row" in caplog.text


def test_candidates_are_ranked_against_the_logs_and_their_likeliest_action(decades):
    table = decades.drop(decades[decades["offer"] == "mail"].index[::2])
    candidates = {
        "wrong": lambda row: "mail" if row["age"] > 50 else "call",
        "right": shop.by_age,
        "usual": lambda row: "call",
    }
    found = bellmax.ope(candidates, data=shop.load(table))
    assert [(one["name"], one["verdict"]) for one in found["candidates"]] == [
        ("right", "better"),
        ("usual", "cannot tell"),
        ("wrong", "worse"),
    ]
    assert found["likeliest_value"] == pytest.approx(plain_mean(table, "call"), abs=0.002)
    usual = found["candidates"][1]
    low, high = usual["gain_over_likeliest_interval"]
    assert usual["gain_over_likeliest"] == pytest.approx(0, abs=1e-9)
    assert high - low < np.ptp(usual["interval"]) / 5  # Their sampling errors cancel.


def test_a_refused_candidate_comes_last_however_good_it_looks(decades):
    table = decades[(decades["Age"] > 30) | (decades["offer"] == "mail")]

    def bold(row):
        return "call" if row["age"] < 30 else shop.by_age(row)

    def timid(row):
        return "call" if row["age"] > 60 else "mail"

    table = table[(table["Age"] < 30) | (table.index % 3 == 0)]
    found = bellmax.ope([bold, timid], data=shop.load(table))
    assert (found["name"], found["verdict"]) == ("timid", "better")
    assert [one["refused"] for one in found["candidates"]] == [False, True]


def test_every_verdict_shows_the_best_single_action_and_a_simple_model(decades):
    table = decades.assign(bought=decades["bought"] + 0.1 * (decades["offer"] == "mail"))
    found = bellmax.ope(lambda row: "call", data=shop.load(table))
    single, model = (found["baselines"][name] for name in ("single_action", "simple_model"))
    assert (single["name"], single["ranking"]) == ("always mail", ["mail", "call"])
    assert single["policy_value"] == pytest.approx(plain_mean(table, "mail"), abs=0.002)
    best = plain_mean(table, np.where(table["Age"] > 50, "call", "mail"))
    assert (model["policy_value"], model["verdict"]) == (pytest.approx(best, abs=0.002), "better")
    assert found["gain_over_simple_model_interval"][1] < 0


def test_the_tree_recovers_a_rule_in_the_tables_own_names(decades):
    table = decades.assign(City=np.resize(["Oslo", "Rome", "Lima"], len(decades)))

    def rule(row):
        return "call" if row["city"] == "Oslo" and row["age"] > 50 else "mail"

    tree = bellmax.ope(rule, data=shop.load(table, obs="Age,City"))["tree"]
    (calls,) = (one for one in tree["rules"] if one["action"] == "call")
    assert (tree["agreement"], set(calls["conditions"])) == (1, {"City is Oslo", "Age > 50"})
    assert calls["share"] == pytest.approx(1 / 6, abs=0.03)


def test_ranking_eight_equal_candidates_corrects_for_selection():
    rng, results = np.random.default_rng(0), []
    logged = Estimate(value=0, influence=np.zeros(100))
    for _ in range(100):
        outcomes = rng.normal(size=(8, 100))
        candidates = {
            str(i): Estimate(value=x.mean(), influence=(x - x.mean()) / 100)
            for i, x in enumerate(outcomes)
        }
        results.append(rank(candidates, logged, {}, episodes=100))
    assert sum(result["verdict"] == "better" for result in results) <= 5
    raw = np.mean([result["candidates"][0]["gain"] for result in results])
    assert raw == pytest.approx(0.142, abs=0.02)  # The greatest of eight normal draws.
    assert abs(np.mean([result["gain"] for result in results])) < 0.03


def test_episodes_needed_gives_80_percent_power():
    """A gain of 0.1 with a deviation of 1 takes (1.96 + 0.84)^2 / 0.1^2 = 784 episodes."""
    own = Estimate(value=0.1, influence=np.full(100, 0.01))
    logged = Estimate(value=0, influence=np.zeros(100))
    found = rank({"own": own}, logged, {}, episodes=100)
    assert found["episodes_needed"] == pytest.approx(784, rel=0.05)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda row: "visit", "no such action"),
        (lambda row: row["height"], "KeyError"),
        (lambda row: [0.5, 0.5], "several numbers"),
        (lambda row: {"call": 0.5, "mail": 0.2}, "do not add up"),
        (lambda rows: ["call"], "1 actions for 3,000 rows"),
        ("model.pkl", "never unpickles"),
        (3, "cannot be evaluated"),
        ([], "no candidate"),
    ],
)
def test_a_faulty_candidate_is_named(decades, rule, message):
    with pytest.raises(UserError, match=message):
        bellmax.ope(rule, data=shop.load(decades))


def test_a_rule_gets_the_mask_and_is_refused_if_it_breaks_it(decades):
    is_barred = decades["Age"] > 60
    table = decades.assign(may=np.where(is_barred, "mail", "call|mail"))
    data = shop.load(table[~is_barred | (table["offer"] == "mail")], mask="may")
    candidates = {"obeys": lambda row, mask: "call" if mask[0] else "mail", "not": shop.by_age}
    found = bellmax.ope(candidates, data=data)
    assert [(one["name"], one["refused"]) for one in found["candidates"]] == [
        ("obeys", False),
        ("not", True),
    ]
    assert found["warnings"][-1].startswith("not: In ") and "forbids" in found["warnings"][-1]


@pytest.mark.slow
def test_the_page_escapes_names_and_overwrites_no_other_file(decades, cli):
    data = shop.load(decades)
    bellmax.ope({"<script>$x_$": shop.by_age, "b": lambda row: "call"}, data=data, out="page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<script>" not in page and "&lt;script&gt;$x_$" in page
    assert "<b>Yes.</b>" in page and page.count("<img") == 3
    assert "<td>Age &lt;= 50</td><td>mail</td>" in page and "a simple model for each action" in page
    rule = "tests.offline.evaluation.shop:by_age"
    status, out, _ = cli("ope", rule, "--data=data", "--out=page.html", "--json")
    assert (status, json.loads(out)["verdict"]) == (0, "better")
    assert cli("ope", rule, "--data=data")[1].startswith("Verdict: better.")
    Path("mine.html").write_text("mine")
    assert "something else" in cli("ope", rule, "--data=data", "--out=mine.html")[2]
    assert Path("mine.html").read_text() == "mine"
