"""The checks on propensities and leakage, on logs whose true probabilities are known."""

import re

import numpy as np
import pytest

import bellmax
from bellmax.offline.importing.propensities import contradiction


def play(actions, sharpness, count=4_000, seed=0):
    """The state, each action's probability, and the action that was drawn."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    probabilities = np.exp(sharpness * (x[:, None] + 0.5) * np.linspace(-1, 1, actions))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return (
        x,
        probabilities,
        (rng.random((count, 1)) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1),
    )


def own(probabilities, action):
    return probabilities[np.arange(len(action)), action]


@pytest.mark.parametrize("actions", [2, 5, 25])
def test_true_propensities_pass_the_check(actions):
    for seed, sharpness in enumerate([0, 0.3, 1, 5] * 3):
        x, probabilities, action = play(actions, sharpness, [20, 500, 5_000][seed % 3], seed)
        for given in (own(probabilities, action), own(probabilities, action).round(2).clip(0.01)):
            assert contradiction(given, action, range(actions), None, x[:, None]) is None


@pytest.mark.parametrize("actions", [2, 5])
@pytest.mark.parametrize(
    "wrong",
    [
        lambda probabilities: probabilities[:, -1],
        lambda probabilities: probabilities.max(axis=1),
        lambda probabilities: np.full(len(probabilities), 0.1),
        lambda probabilities: np.full(len(probabilities), 0.9),
        lambda probabilities: np.random.default_rng(1).random(len(probabilities)),
    ],
    ids=["a fixed action's", "the likeliest's", "epsilon", "one less epsilon", "a score"],
)
def test_wrong_propensities_are_refused_unless_the_check_is_off(actions, wrong):
    x, probabilities, action = play(actions, 0.5)
    table = {"x": x, "a": action, "r": x**2, "p": wrong(probabilities)}
    roles = {"obs": "x", "action": "a", "reward": "r", "propensity": "p", "out": "data"}
    with pytest.raises(bellmax.UserError, match=r"propensities cannot be.*--nocheck_propensities"):
        bellmax.import_data(table, **roles)
    assert len(bellmax.import_data(table, check_propensities=False, **roles)) == len(x)


def test_the_propensities_of_a_cluster_trial_are_checked_by_cluster():
    school = np.arange(20_000) // 500
    table = {"school": school, "x": 0 * school, "a": school < 24, "r": school % 2}
    roles = {"obs": "x", "action": "a", "reward": "r", "propensity": 0.5, "out": "data"}
    with pytest.raises(bellmax.UserError, match="give --cluster"):
        bellmax.import_data(table, **roles)
    assert len(bellmax.import_data(table, cluster="school", **roles)) == 20_000


def suspects(table, **roles):
    with pytest.raises(bellmax.UserError, match="--obs takes in") as caught:
        bellmax.import_data(table, out="data", **{"obs": "*", "action": "a", "reward": "r"} | roles)
    return set(re.search(r"Add -(\S+) to --obs", str(caught.value))[1].split(",-"))


def test_an_outcome_that_only_implies_the_reward_is_refused():
    rng = np.random.default_rng(0)
    x, a, visit, buys = rng.random((4, 5_000)) < [[0.5], [0.5], [0.2], [0.1]]
    table = {"x": x, "a": a, "visit": visit, "spend": visit * buys * rng.random(5_000)}
    assert suspects(table, reward="visit") == {"spend"}
    assert suspects(table, reward="spend") == {"visit"}


def test_the_columns_of_a_rewards_arithmetic_must_be_named_or_left_out():
    table = {"before": [1, 2], "after": [4, 3], "a": [0, 1]}
    assert suspects(table, reward="after - before") == {"before", "after"}
    roles = {"obs": "*,before,-after", "action": "a", "reward": "after - before"}
    assert bellmax.import_data(table, out="data", **roles).origin["keys"]["obs"] == ["before"]


def test_a_mask_explains_propensities_above_uniform():
    action = np.arange(1_000) % 4
    mask, halves = np.arange(4) // 2 == action[:, None] // 2, np.full(1_000, 0.5)
    assert "--mask" in contradiction(halves, action, range(4), None)
    assert contradiction(halves, action, range(4), mask) is None
    assert contradiction(halves / 2, action, range(4), mask)


def test_leaking_columns_matched_by_a_pattern_are_refused():
    x, probabilities, action = play(3, 0.5)
    rng = np.random.default_rng(2)
    episode = np.cumsum(rng.random(len(x)) < 0.3)
    sold = rng.random(len(x)) < 0.2
    amount = sold * rng.lognormal(3, 1, len(x))
    reward = amount - action
    leaks = {
        "amount": amount,
        "sold": sold,
        "status": np.where(sold, "won", "lost"),
        "delay": np.where(sold, rng.random(len(x)), np.nan),
        "total": np.bincount(episode, reward)[episode],
        "gone": np.append(np.diff(episode) > 0, True),
        "cost": 2.5 * action,
        "p": own(probabilities, action),
        "next_x": rng.random(len(x)),
    }
    fair = {"x": x, "u": rng.uniform(0.2, 1, len(x)), "last_reward": np.roll(reward, 1)}
    table = {"id": episode, "a": action, "r": reward, **fair, **leaks}

    assert suspects(table, episode="id") == set(leaks)
    obs = ",".join(["*", "p", *(f"-{name}" for name in leaks if name != "p")])
    data = bellmax.import_data(table, obs=obs, episode="id", action="a", reward="r", out="data")
    assert {column.name for column in data.spec.columns} == {*fair, "p"}


def test_a_churn_flag_is_refused_even_with_truncated_episodes():
    rng = np.random.default_rng(0)
    lengths = rng.geometric(0.1, 300)
    rows = [(e, t, t + 1 == n) for e, n in enumerate(lengths) for t in range(min(n, 6))]
    table = dict(zip(("id", "t", "gone"), np.array(rows).T, strict=True))
    table |= {name: rng.integers(3, size=len(rows)) for name in ("x", "a", "r")}
    assert suspects(table, episode="id", step="t") == {"gone"}


def test_a_wrong_constant_propensity_is_refused_with_clusters_too():
    rng = np.random.default_rng(0)
    table = {
        "x": rng.normal(size=2_000),
        "a": 1 * (rng.random(2_000) < 0.78),
        "r": rng.random(2_000),
    }
    roles = {"obs": "x", "action": "a", "reward": "r", "cluster": "village", "propensity": 0.5}
    with pytest.raises(bellmax.UserError, match="1 was taken more often than they allow"):
        bellmax.import_data(table | {"village": np.arange(2_000) % 100}, out="data", **roles)
