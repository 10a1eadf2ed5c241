"""Which episodes a run is evaluated on, with folds and overlapping logs; and `select`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax import UserError
from bellmax.storage import files
from tests.helpers import contents
from tests.offline.evaluation import shop

pytestmark = pytest.mark.slow


def test_folds_evaluate_each_episode_with_a_copy_that_never_saw_it():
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


def test_training_episodes_are_recognised_in_other_logs():
    old, new = shop.rows(), shop.rows(100, seed=1)
    run = shop.learn(shop.load(old))
    both = shop.load(pd.concat([new, old]).sample(frac=1, random_state=0), "both")
    bellmax.export(run, out="exported")
    assert 480 <= bellmax.ope("exported", data=both)["episodes"] <= 500
    shutil.rmtree("data")
    found = bellmax.ope(run, data=both)
    assert 480 <= found["episodes"] <= 500  # A few new rows equal old ones by chance.
    assert "which are left out" in found["warnings"][0]
    with pytest.raises(UserError, match="data, which is gone"):
        bellmax.ope("exported", data=both)


def test_training_rows_are_recognised_where_rows_also_repeat_by_chance():
    old, new = (shop.rows(size, seed).round({"Age": -1}) for size, seed in ((2_000, 0), (900, 1)))
    run = shop.learn(shop.load(old))
    assert bellmax.ope(run, data=shop.load(pd.concat([old, new]), "both"))["episodes"] == 1_300
    with pytest.raises(UserError, match=r"equal each other by chance.*--new_episodes"):
        bellmax.ope(run, data=shop.load(new, "new"))
    assert bellmax.ope(run, data="new", new_episodes=True)["episodes"] == 900


@pytest.mark.exhaustive
def test_rows_that_began_after_the_training_data_are_new_although_they_repeat():
    old, new = (shop.rows(500, seed).round({"Age": -1}).assign(day=seed) for seed in (0, 1))
    run = shop.learn(shop.load(old, time="day"))
    assert bellmax.ope(run, data=shop.load(new, "new", time="day"))["episodes"] == 500
    both = shop.load(pd.concat([old, new]), "both", time="day")
    assert bellmax.ope(run, data=both)["episodes"] == 600


def test_a_run_remembers_the_training_episodes_of_its_deleted_parent():
    parts = [shop.rows(500, seed).assign(id=np.arange(500) + 500 * seed) for seed in range(3)]
    first = shop.learn(shop.load(parts[0], "first", episode="id"), out="parent", holdout=0)
    run = shop.learn(shop.load(parts[1], episode="id"), start_from=first, holdout=0)
    for folder in ("parent", "first", "data"):
        shutil.rmtree(folder)
    every = shop.load(
        pd.concat(parts).assign(bought=lambda x: 1 - x["bought"]), "all", episode="id"
    )
    assert bellmax.ope(run, data=every)["episodes"] == 500
    renumbered = shop.load(parts[2].assign(id=np.arange(500)), "renumbered", episode="id")
    assert bellmax.ope(run, data=renumbered)["episodes"] == 500


def test_a_format_1_record_of_training_episodes_works_without_the_data():
    old = shop.rows(500)
    run = shop.learn(shop.load(old))
    saved = files.decode(Path("run/learned_from.npz.zst").read_bytes())["sources"][0]
    steps = saved["steps"][saved["learned"]]
    record = {"format_version": 1, "steps": steps, "histories": steps, "lengths": np.ones(400, int)}
    Path("run/learned_from.npz.zst").write_bytes(files.encode(record))
    shutil.rmtree("data")
    both = shop.load(pd.concat([old, shop.rows(50, seed=1)]), "both")
    assert 148 <= bellmax.ope(run, data=both)["episodes"] <= 150


def test_the_latest_episodes_can_be_held_out():
    table = shop.rows().assign(day=np.arange(2_000) // 10)
    run = shop.learn(shop.load(table, time="day"), holdout_by="time")
    found = bellmax.ope(run)
    assert (found["episodes"], found["logged_value"]) == (
        400,
        pytest.approx(table["bought"][1_600:].mean()),
    )
    with pytest.raises(UserError, match="folds would mix"):
        bellmax.ope(run, folds=2)
    with pytest.raises(UserError, match="--time=COLUMN"):
        shop.learn(shop.load(out="timeless"), out="other", holdout_by="time")


def test_select_picks_an_agent_that_beats_the_logs(cli):
    shop.load()
    small = [f"--{name}={value}" for name, value in shop.SMALL.items()]
    command = ["select", "--data=data", "--out=all", "--agents=bcq", "--folds=none", *small]
    status, out, _ = cli(*command)
    assert status == 0 and "Use bcq" in out and "Baseline: always" in out
    found = json.loads(Path("all/selection.json").read_text())
    assert bellmax.load(found["run"]).act({"age": 70}) == "call"
    assert "Use bcq" in Path("all/index.html").read_text(encoding="utf-8")
    assert cli(*command)[1] == out
    assert f"Name one: {found['run']}" in cli("ope", "all")[2]


@pytest.mark.exhaustive
def test_select_falls_back_to_bc_if_actions_do_nothing():
    data = shop.load(shop.rows().assign(bought=shop.rows(seed=1)["bought"]))
    options = {"agents": "cql", "folds": None, "settings": shop.SMALL, "progress": False}
    found = bellmax.select(data, out="all", **options)
    assert (found["picked"], found["run"]) == ("bc", str(Path("all/bc")))
    with pytest.raises(UserError, match="something else"):
        bellmax.select(data, out="data", **options)


def test_select_picks_the_single_action_when_no_agent_does_better():
    table = shop.rows()
    table["bought"] = 1 * (table["offer"] == "mail") + 0.1 * shop.rows(seed=1)["bought"]
    options = {"agents": "cql", "folds": None, "settings": shop.SMALL, "progress": False}
    found = bellmax.select(shop.load(table), out="all", **options)
    assert (found["picked"], "always mail" in found["advice"]) == ("single-action", True)
    assert bellmax.predict(found["run"], {"Age": [25, 75]})["action"] == ["mail", "mail"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("decimals", [6, 0])
def test_training_episodes_are_recognised_after_they_have_grown(decimals):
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
