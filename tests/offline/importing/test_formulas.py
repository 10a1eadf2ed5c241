"""Rewards and propensities given as arithmetic, against sums worked out by hand."""

import pytest

import bellmax
from bellmax import UserError

TABLE = {
    "x": [1, 2],
    "a": [0, 1],
    "After": [10, 30],
    "net cost": [4, 5],
    "x-1": [7, 8],
    "3": [6, 9],
}


def load(**options):
    return bellmax.import_data(TABLE, out="data", **{"obs": "x", "action": "a"} | options)


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("after - x", [9, 28]),
        ("-net cost", [-4, -5]),
        ("(AFTER-`net cost`)/2 + x**2", [4, 16.5]),
        ("x-1", [7, 8]),
        ("x - 1 + after", [10, 31]),
        ("3", [6, 9]),
        ("3 * `3` + 1e-1*after", [19, 30]),
    ],
)
def test_a_reward_may_be_arithmetic_on_columns(reward, expected):
    assert load(reward=reward).episodes.arrays["reward"].tolist() == expected


@pytest.mark.parametrize("propensity", [0.25, "0.25", "1/4"])
def test_a_propensity_may_be_a_constant(propensity):
    data = load(reward="after", propensity=propensity)
    assert data.episodes.arrays["propensity"].tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "aftr - x"}, "no column 'aftr' for --reward. Did you mean After"),
        ({"reward": "after / (x - 2)"}, "Row 2.*divide by zero"),
        ({"reward": "after -"}, "nor arithmetic"),
        ({"reward": "log(after)"}, "nor arithmetic"),
        ({"reward": "after > x"}, "nor arithmetic"),
        ({"reward": "-x"}, "--obs holds the reward"),
        ({"reward": "after", "propensity": 25}, "'25' is not a"),
    ],
)
def test_bad_arithmetic_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        load(**options)
