"""Allowed, proposed and compound actions, against the lists that they were written from."""

import contextlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bellmax
from bellmax import UserError
from bellmax.offline.importing.options import FileOptions
from bellmax.offline.new_rows import NewRows
from bellmax.spaces.spec import Spec
from tests.helpers import episodes_of

ROLES = {"obs": "x", "action": "a", "reward": "r"}
TABLE = {"x": [0, 1, 2], "a": ["call", "email", "no call"], "r": [1, 2, 3]}
MASKS = [[1, 1, 0], [0, 1, 1], [0, 0, 1]]


def read_masks(table, columns, labels):
    spec = Spec(fields=(), action_sizes=(len(labels),), action_labels=tuple(labels))
    with contextlib.closing(NewRows(table, FileOptions(), spec)) as rows:
        return rows.allowed(columns, {})


def load(columns, out="data", **options):
    return bellmax.import_data(TABLE | columns, out=out, **ROLES | options)


@pytest.mark.parametrize(
    ("mask", "columns"),
    [
        ("ok", {"ok": ["call|email", "no call|email", "no call"]}),
        ("ok", {"ok": ["Call | EMAIL | visit", "email|no call|", " no call "]}),
        ("ok", {"ok": ["call, email", "email,no call", "no call"]}),
        ("ok", {"ok": ['["call", "email"]', "['email', 'no call']", '["no call"]']}),
        ("ok", {"ok": [["call", "email"], ["email", "no call"], ["no call"]]}),
        ("can_*", {"can_no_call": [0, 1, 1], "can_email": [1, 1, 0], "can_call": [1, 0, 0]}),
        (
            ["callOk", "emailOk", "noCallOk", "visitOk"],
            {"callOk": ["yes", "", "no"], "emailOk": [True, True, False]}
            | {"noCallOk": [0.0, 1.0, 1.0], "visitOk": [1, 1, 1]},
        ),
    ],
)
def test_every_spelling_of_a_mask_gives_the_same_flags(mask, columns):
    data = load(columns, mask=mask, obs="*")
    assert [column.name for column in data.spec.columns] == ["x"]
    assert data.episodes.mask(np.arange(3)).tolist() == MASKS
    assert set(data.origin["mask"]) == set(columns)
    backwards = read_masks(TABLE | columns, data.origin["mask"], TABLE["a"][::-1])
    assert backwards[:, ::-1].tolist() == MASKS


def test_masks_may_list_numbers_or_be_one_flag_column():
    table = pa.table({"ok": ["0|10", "2.5|10.0", "", "7"], "can_10": [1, 0, 0, 1]})
    assert read_masks(table, "ok", [0, 2.5, 10]).tolist() == [[1, 0, 1], [0, 1, 1], *[[0] * 3] * 2]
    assert read_masks(table, "can_10", [0, 10]).tolist() == [[1, 1], [1, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("mask", "columns", "message"),
    [
        ("ok", {"ok": ["call", "call", "no call"]}, "Row 2 took 'email', but --mask allows 'call'"),
        ("ok", {"ok": ["call", "", "no call"]}, "allows nothing"),
        ("m_*", {"m_call": [1] * 3, "m_mail": [1] * 3}, "'m_mail' names no action.*'email'"),
        ("m_*", {"m_call": [1, 2, 1], "m_email": [1] * 3}, "Row 2.*neither true nor false"),
        ("nothing", {}, "no column 'nothing' for --mask"),
    ],
)
def test_bad_masks_are_refused(mask, columns, message):
    with pytest.raises(UserError, match=message):
        load(columns, mask=mask)


def test_final_states_have_masks_and_proposals():
    table = {"id": [1, 1, 2], "a": ["call", None, "email"], "d": [0, 0, 0]}
    table |= {"ok": ["call", "", "email"], "new": ["call", "email", "email"]}
    data = load(table, episode="id", terminated="d", mask="ok", proposed="new", last_row="step")
    arrays = data.episodes.arrays
    assert arrays["mask"].tolist() == [[1, 0], [1, 1], [0, 1], [0, 1]]
    assert arrays["proposed"].tolist() == [0, 1, 1, 1]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_training_does_not_count_on_an_action_that_is_not_allowed():
    """A gift pays 10 where it is allowed. The mask alone shows where, and it never is next."""
    rows = []
    for who in range(300):
        rows += [(who, 0, "wait", 0, "wait"), (who, 1, "wait", 1, "wait")]
        rows += [(1000 + who, 1, "gift", 10, "wait|gift")]
    table = pd.DataFrame(rows, columns=["id", "x", "a", "r", "ok"])
    data = bellmax.import_data(table, out="data", episode="id", mask="ok", **ROLES)
    settings = {"agent.gamma": 1, "agent.n_step": 1}
    run = bellmax.train(
        "dqn", data=data, updates=1000, settings=settings, out="run", progress=False
    )
    policy = bellmax.load(run)
    assert policy.q_values({"x": 0})[1] == pytest.approx(1, abs=0.5)
    assert policy.act({"x": 1}, mask=[True, True]) == "gift"
    assert policy.act({"x": 1}, mask=[False, True]) == "wait"


def test_proposed_actions_are_stored_without_changing_the_fingerprint():
    data = load({"new": ["No Call", "visit", "call"]}, proposed="new", obs="*")
    data.verify()
    assert data.episodes.arrays["proposed"].tolist() == [2, -1, 0]
    assert data.fingerprint == load({}, "plain").fingerprint
    assert "In 1 row(s)" in data.origin["warnings"][0]
    assert "'visit'" in data.origin["warnings"][0]
    with pytest.raises(UserError, match="none of the logged actions"):
        load({"new": [0, 1, 2]}, "other", proposed="new")


def test_ids_steps_and_actions_may_span_several_columns():
    table = pd.DataFrame(
        [
            (1, 23, 2024, 1, 2, "email", 10.0, 2),
            (12, 3, 2024, 1, 3, "call", None, 4),
            (1, 23, 2023, 12, 1, "email", 5.0, 1),
            (1, 23, 2024, 2, 9, None, None, 0),
        ],
        columns=["Shop", "user", "year", "month", "x", "a", "off", "r"],
    )
    roles = {"episode": "shop,user", "step": ["year", "month"], "action": "a,off", "obs": "*"}
    data = bellmax.import_data(table, out="data", **ROLES | roles)
    assert episodes_of(data) == [
        ([((1,), "email+5", 1), ((2,), "email+10", 2)], ()),
        ([((3,), "call+", 4)], ()),
    ]
    keys = {"episode": ["Shop", "user"], "step": ["year", "month"], "action": ["a", "off"]}
    assert data.origin["keys"] == keys | {"obs": ["x"]}
    with pytest.raises(UserError, match="read alike"):
        load({"a": ["a+b", "a", "a"], "b": ["c", "b+c", "d"]}, "alike", action="a,b")
