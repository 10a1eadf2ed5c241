"""The returns of an imported table, against sums over the rows that it was written from."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bellmax
from tests.helpers import episodes_of
from tests.offline.importing.test_tables import ROLES, load

WINDOW = "id,t,x,a,r,left\n" + "".join(
    f"{who},0,1,call,10,0\n{who},1,2,wait,{10 * (who > 0)},{int(who == 0)}\n" for who in range(4)
)


def mean_return(data):
    return bellmax.inspect_data(data)["mean_return"]


@pytest.mark.parametrize(
    ("closing", "end", "state"),
    [
        ("1,2,3,,100,\n", None, ()),
        ("1,2,3,,100,1\n", "terminated", ()),
        ("1,2,3,,60,0\n1,3,4,,,0\n1,4,5,,40,1\n", "terminated", ()),
        ("1,2,3,,100,0\n", "terminated", (3,)),
        ("1,2,3,,100,1\n", "truncated", (3,)),
    ],
)
def test_a_closing_rows_reward_goes_to_the_last_step(closing, end, state):
    text = "id,t,x,a,r,d\n1,0,1,low,-1,0\n1,1,2,high,-2,0\n" + closing
    data = load(text, **{end: "d"} if end else {})
    assert episodes_of(data) == [([((1,), "low", -1), ((2,), "high", 98)], state)]
    assert (data.origin["rows_dropped"], data.origin["warnings"]) == (0, [])
    assert data.origin["mean_return"] == {"source": 97, "imported": 97}


def test_an_outcome_may_follow_the_end_flag_but_never_joins_another_id():
    data = load("id,t,x,a,r,d\n1,0,1,go,1,1\n1,1,2,,8,1\n2,0,1,,4,1\n", terminated="d")
    assert episodes_of(data) == [([((1,), "go", 9)], ())]
    assert "is 9, and the source's is 6.5, a difference of +2.5" in data.origin["warnings"][-1]


def test_those_who_stay_keep_their_last_step_and_do_not_end():
    data = load(WINDOW, terminated="left")
    batch = data.episodes.windows(np.arange(8), gamma=1)
    second = batch.obs[:, 0] == 2
    assert (len(data), second.sum(), (batch.discount[second] == 0).mean()) == (8, 4, 0.25)
    assert mean_return(data) == 17.5
    assert set(batch.next_obs[second & (batch.discount > 0), 0]) == {2}
    index = data.episodes.index[~data.episodes.index["terminated"]]
    assert set(np.flatnonzero(data.episodes.arrays["assumed"])) == set(index["start"] + 2)
    assert any("3 episode(s) are unfinished" in note for note in data.origin["notes"])


@pytest.mark.slow
def test_one_month_of_logs_teaches_the_value_of_keeping_a_customer():
    """A gift earns 0.8 and not 1, and cuts churn from 50% to 10%."""
    gift, rank = np.tile([0, 1], 500), np.repeat(np.arange(500), 2) % 10
    table = {"id": np.arange(1000), "t": 0 * gift, "x": 0 * gift, "a": gift, "r": 1 - 0.2 * gift}
    table["left"] = rank < np.where(gift, 1, 5)
    data = bellmax.import_data(table, out="data", terminated="left", **ROLES)
    batch = data.episodes.windows(np.arange(len(data)), gamma=0.9)
    q = np.zeros(2)
    for _ in range(200):
        target = batch.reward + batch.discount * q.max()
        q = np.bincount(batch.action, target) / 500
    value = 0.8 / (1 - 0.9 * 0.9)
    assert q == pytest.approx([1 + 0.9 * 0.5 * value, value], rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "cure", "message"),
    [
        (
            WINDOW,
            {"terminated": "left", "last_row": "state"},
            {"last_row": "step"},
            "is 10, and the source's is 17.5, a difference of -7.5: 3 last rows",
        ),
        (
            "id,t,x,a,r\n1,0,1,go,1\n1,1,1,,2\n1,2,1,go,4\n1,3,1,,\n",
            {},
            {"missing_action": "keep"},
            "is 1, and the source's is 7, a difference of -6: 1 rows without an action",
        ),
        (
            "id,t,x,a,r\n1,0,1,go,1\n1,1,1,go,\n1,2,1,,4\n",
            {},
            {"missing_reward": "zero"},
            "is 1, and the source's is 5",
        ),
    ],
    ids=["last rows", "no action", "no reward"],
)
def test_a_changed_return_is_explained_with_the_flag_that_cures_it(text, options, cure, message):
    ((flag, value),) = cure.items()
    warning = load(text, **options).origin["warnings"][-1]
    assert message in warning
    assert f"--{flag}={value}" in warning
    rows = pd.read_csv("logs.csv")
    cured = load(text, "cured", **options | cure)
    assert mean_return(cured) == rows.groupby("id")["r"].sum().mean()
    assert cured.origin["warnings"] == []


def test_arrays_say_what_a_timeout_costs():
    arrays = {"observations": [0.0, 1, 2], "actions": [0, 1, 0], "rewards": [1, 2, 4.0]}
    arrays["timeouts"] = [0, 0, 1]
    assert "source's is 7" in bellmax.import_data(arrays, out="a").origin["warnings"][0]
    assert mean_return(bellmax.import_data(arrays, out="b", last_row="step")) == 7


def test_rewards_that_are_a_row_late_are_pointed_out():
    data = load("id,t,x,a,r\n1,0,1,go,\n1,1,2,stop,1\n1,2,3,,2\n")
    assert "move the rewards up" in data.origin["warnings"][0]


@pytest.mark.parametrize("void", ["NULL", "NA", "nan", "\\N"])
def test_rows_without_an_id_are_dropped_only_on_request(void):
    text = f"id,t,x,a,r\n{void},1,1,a,1\n{void},2,1,b,2\nu1,1,1,b,3\n"
    with pytest.raises(bellmax.UserError, match=r"Row 2, column 'id'.*--missing_id=drop"):
        load(text)
    data = load(text, missing_id="drop")
    assert (len(data), data.origin["dropped"]) == (1, {"no episode": 2})


def test_na_is_an_id_among_codes_and_a_float_is_its_whole_number():
    assert len(load("id,t,x,a,r\nNA,1,1,a,1\nDE,1,1,b,2\n").episodes) == 2
    assert len(load("id,t,x,a,r\n7,1,1,a,1\n7.0,2,1,b,2\n", "floats").episodes) == 1
    with pytest.raises(bellmax.UserError, match=r"Row 2.*rounded"):
        load("id,t,x,a,r\n1.23457E+17,1,1,a,1\n", "rounded")


def test_a_share_keeps_whole_episodes():
    text = "id,t,x,a,r\n" + "".join(f"{i},{t},{i},0,1\n" for i in range(400) for t in range(3))
    data = load(text, share=0.25)
    assert set(data.episodes.returns()) == {3}
    assert len(data.episodes) == pytest.approx(100, abs=25)
    assert data.origin["dropped"] == {"left out by --share": 1200 - len(data)}


def test_an_import_may_be_repeated_over_that_of_an_earlier_version():
    path = load(text := "id,t,x,a,r\n1,0,1,0,1\n").path / "dataset.json"
    record = json.loads(path.read_text())
    del record["origin"]["mean_return"], record["origin"]["keys"]
    path.write_text(json.dumps(record))
    assert load(text).fingerprint == record["fingerprint"]


def test_the_command_prints_both_returns(cli):
    Path("logs.csv").write_text(WINDOW)
    flags = [f"--{flag}={name}" for flag, name in ROLES.items()]
    printed = cli("data", "import", "logs.csv", *flags, "--terminated=left", "--out=data")[1]
    assert "Mean return: 17.5 imported, 17.5 in the source" in printed
