"""Which episodes judge a trained policy: folds and overlapping logs. And choosing among agents."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from tests.helpers import contents
from tests.offline.evaluation import shop

pytestmark = pytest.mark.slow


def test_with_folds_every_episode_is_judged_by_a_copy_that_never_saw_it():
    data = shop.load()
    run = shop.learn(data)
    assert bellmax.ope(run)["episodes"] == 400
    found = bellmax.ope(run, folds=2, progress=False)
    assert (found["episodes"], found["verdict"]) == (2_000, "better")
    assert found["interval"][0] < shop.BEST < found["interval"][1]
    copies = [bellmax.Run(path).settings for path in sorted(Path("run/folds").iterdir())]
    held_out = [data.held_out(copy["holdout"], copy["fold"]) for copy in copies]
    assert (np.sum(held_out, axis=0) == 1).all()
    before = contents("run")
    assert bellmax.ope(run, folds=2, progress=False) == found
    assert contents("run") == before


def test_episodes_that_it_learned_from_are_known_again_in_other_logs():
    old, new = shop.rows(), shop.rows(100, seed=1)
    run = shop.learn(shop.load(old))
    both = shop.load(pd.concat([new, old]).sample(frac=1, random_state=0), "both")
    bellmax.export(run, out="exported")
    assert 480 <= bellmax.ope("exported", data=both)["episodes"] <= 500
    shutil.rmtree("data")
    found = bellmax.ope(run, data=both)
    assert 480 <= found["episodes"] <= 500  # A few new rows equal old ones by chance.
    assert "which are left out" in found["warnings"][0]
    assert "training data is gone" in bellmax.ope("exported", data=both)["warnings"][0]


def test_old_rows_are_known_again_where_rows_also_repeat_by_chance():
    old, new = (shop.rows(size, seed).round({"Age": -1}) for size, seed in ((2_000, 0), (900, 1)))
    run = shop.learn(shop.load(old))
    assert bellmax.ope(run, data=shop.load(pd.concat([old, new]), "both"))["episodes"] == 1_300
    assert bellmax.ope(run, data=shop.load(new, "new"))["episodes"] == 900


def test_select_picks_an_agent_that_beats_the_logs(cli):
    shop.load()
    small = [f"--{name}={value}" for name, value in shop.SMALL.items()]
    command = ["select", "--data=data", "--out=all", "--agents=bcq", "--folds=none", *small]
    status, out, _ = cli(*command)
    assert status == 0 and "Use bcq" in out
    found = json.loads(Path("all/selection.json").read_text())
    assert bellmax.load(found["run"]).act({"age": 70}) == "call"
    assert "Use bcq" in Path("all/index.html").read_text(encoding="utf-8")
    assert cli(*command)[1] == out
    assert f"Name one: {found['run']}" in cli("ope", "all")[2]


def test_select_falls_back_to_the_clone_if_actions_do_nothing():
    data = shop.load(shop.rows().assign(bought=shop.rows(seed=1)["bought"]))
    options = {"agents": "cql", "folds": None, "settings": shop.SMALL, "progress": False}
    found = bellmax.select(data, out="all", **options)
    assert (found["picked"], found["run"]) == ("bc", str(Path("all/bc")))
    alphas = [
        bellmax.Run(f"all/{name}").settings["agent.regularizer.alpha"]
        for name in ("cql-mild", "cql", "cql-strict")
    ]
    assert np.divide(alphas, alphas[1]) == pytest.approx([0.2, 1, 5], rel=0.01)
    with pytest.raises(UserError, match="something else"):
        bellmax.select(data, out="data", **options)


@pytest.mark.parametrize("decimals", [6, 0])
def test_episodes_that_begin_alike_and_have_grown_are_known_again(decimals):
    rng = np.random.default_rng(0)
    rows = [
        (case, month, month * rng.normal(), rng.choice(["call", "mail"]), rng.integers(2))
        for case in range(700)
        for month in range(rng.integers(1, 9))
    ]
    table = pd.DataFrame(rows, columns=["id", "t", "Age", "offer", "bought"]).round(decimals)
    keys = {"episode": "id", "step": "t"}
    run = shop.learn(shop.load(table[(table["t"] < 5) & (table["id"] < 500)], **keys))
    assert bellmax.ope(run, data=shop.load(table, "grown", **keys))["episodes"] == 300
    fresh = shop.load(table[table["id"] >= 500], "fresh", **keys)
    assert bellmax.ope(run, data=fresh)["episodes"] == 200
