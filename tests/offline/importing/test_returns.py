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
    data = load(
        "id,t,x,a,r,d\n1,0,1,go,1,1\n1,1,2,,8,1\n2,0,1,,4,1\n",
        terminated="d",
        missing_action="drop",
    )
    assert episodes_of(data) == [([((1,), "go", 9)], ())]
    assert "is 9, and the source's is 6.5" in data.origin["warnings"][-1]


def test_unfinished_episodes_keep_their_last_step_without_terminating():
    data = load(WINDOW, terminated="left", last_row="step")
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
    data = bellmax.import_data(table, out="data", terminated="left", last_row="step", **ROLES)
    batch = data.episodes.windows(np.arange(len(data)), gamma=0.9)
    q = np.zeros(2)
    for _ in range(200):
        target = batch.reward + batch.discount * q.max()
        q = np.bincount(batch.action, target) / 500
    value = 0.8 / (1 - 0.9 * 0.9)
    assert q == pytest.approx([1 + 0.9 * 0.5 * value, value], rel=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "flag", "whole", "lossy", "rest"),
    [
        (WINDOW, {"terminated": "left"}, "last_row", "step", "state", 10),
        (
            "id,t,x,a,r\n1,0,1,go,1\n1,1,1,,2\n1,2,1,go,4\n1,3,1,,\n",
            {},
            "missing_action",
            "keep",
            "drop",
            1,
        ),
        ("id,t,x,a,r\n1,0,1,go,1\n1,1,1,go,\n1,2,1,,4\n", {}, "missing_reward", "zero", "drop", 1),
    ],
    ids=["last rows", "no action", "no reward"],
)
def test_a_reward_is_lost_only_where_a_flag_says_so(text, options, flag, whole, lossy, rest):
    with pytest.raises(bellmax.UserError, match=f"--{flag}={whole}.*--{flag}={lossy}"):
        load(text, **options)
    expected = pd.read_csv("logs.csv").groupby("id")["r"].sum().mean()
    kept, cut = (load(text, value, **options | {flag: value}) for value in (whole, lossy))
    assert (mean_return(kept), kept.origin["warnings"]) == (expected, [])
    assert f"is {rest}, and the source's is {expected:g}" in cut.origin["warnings"][-1]


def test_a_timeouts_last_step_counts_in_the_return_but_is_not_learned_from():
    time = np.arange(60) % 10
    arrays = {"observations": 1.0 * time, "actions": time % 2, "rewards": np.ones(60)}
    episodes = bellmax.import_data(arrays | {"timeouts": time == 9}, out="a").episodes
    assert episodes.returns().tolist() == [10] * 6
    batch = episodes.learnable().windows(np.arange(episodes.learnable().steps))
    assert len(batch.obs) == 54 and (batch.next_obs == batch.obs + 1).all()
    with pytest.raises(bellmax.UserError, match="--last_row=step"):  # Only the last step pays.
        bellmax.import_data(arrays | {"timeouts": time == 9, "rewards": 1.0 * (time == 9)}, out="b")


def test_arrays_lose_no_reward_unless_a_flag_says_so():
    arrays = {"observations": [0.0, 1, 2], "actions": [0, 1, 0], "rewards": [1, 2, 4.0]}
    arrays["timeouts"] = [0, 0, 1]
    with pytest.raises(bellmax.UserError, match="--last_row=step"):
        bellmax.import_data(arrays, out="a")
    assert mean_return(bellmax.import_data(arrays, out="a", last_row="state")) == 3
    assert mean_return(bellmax.import_data(arrays, out="b", last_row="step")) == 7
    arrays["rewards"][1] = np.nan
    with pytest.raises(bellmax.UserError, match=r"row 1, have no reward"):
        bellmax.import_data(arrays, out="c", last_row="step")
    assert (
        mean_return(bellmax.import_data(arrays, out="c", last_row="step", missing_reward="zero"))
        == 5
    )


def test_rewards_that_are_a_row_late_are_moved_on_request():
    text = "id,t,x,a,r\n1,0,1,go,\n1,1,2,stop,1\n1,2,3,,2\n2,0,4,go,\n2,1,5,,8\n"
    with pytest.raises(bellmax.UserError, match="--reward_for=previous"):
        load(text, missing_reward="zero")
    assert episodes_of(load(text, reward_for="previous")) == [
        ([((1,), "go", 1), ((2,), "stop", 2)], ()),
        ([((4,), "go", 8)], ()),
    ]
    with pytest.raises(bellmax.UserError, match="no action before can have earned"):
        load(text.replace("go,\n", "go,3\n"), "early", reward_for="previous")


@pytest.mark.parametrize("void", ["NULL", "NA", "nan", "\\N"])
def test_rows_without_an_id_are_dropped_only_on_request(void):
    text = f"id,t,x,a,r\n{void},1,1,a,1\n{void},2,1,b,2\nu1,1,1,b,3\n"
    with pytest.raises(bellmax.UserError, match=r"Row 2, column 'id'.*--missing_id=drop"):
        load(text)
    data = load(text, missing_id="drop")
    assert (len(data), data.origin["dropped"]) == (1, {"no episode": 2})


def test_ids_may_be_na_among_codes_or_floats_but_not_rounded():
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
    del record["origin"]["mean_return"], record["origin"]["keys"], record["crc32"]["names"]
    path.write_text(json.dumps(record))
    assert load(text).fingerprint == record["fingerprint"]


def test_the_command_prints_both_returns(cli):
    Path("logs.csv").write_text(WINDOW)
    flags = [f"--{flag}={name}" for flag, name in ROLES.items()]
    printed = cli(
        "data", "import", "logs.csv", *flags, "--terminated=left", "--last_row=step", "--out=data"
    )[1]
    assert "Mean return: 17.5 imported, 17.5 in the source" in printed


def test_importing_arrays_leaves_the_callers_rewards_unchanged():
    rewards = np.array([1.0, 2.0])
    arrays = {"observations": [0.0, 1], "actions": [0, np.nan], "rewards": rewards}
    data = bellmax.import_data(arrays | {"terminals": [0, 1]}, out="data")
    assert (mean_return(data), rewards.tolist()) == (3, [1, 2])
