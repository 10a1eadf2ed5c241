"""The doubly robust estimator, against formulas written out by hand."""

import numpy as np
import pandas as pd
import pytest

import bellmax
from bellmax.offline.evaluation.estimation import fitted_q, models
from bellmax.offline.evaluation.estimation.estimator import Estimator
from bellmax.offline.evaluation.estimation.logs import Choices, Question
from tests.offline.evaluation import shop

ONE_STEP = Question(1.0, 1, 1)


def skewed(size, seed=0):
    """Logs that call with a probability of 0.9 or 0.2, by age."""
    rng, table = np.random.default_rng(seed + 1), shop.rows(size, seed)
    calls = np.where(table["Age"] > 40, 0.9, 0.2)
    table["offer"] = np.where(rng.random(size) < calls, "call", "mail")
    is_right = (table["Age"] > 50) == (table["offer"] == "call")
    table["bought"] = 1 * (rng.random(size) < np.where(is_right, 0.6, 0.2))
    return table.assign(p=np.where(table["offer"] == "call", calls, 1 - calls))


def test_the_estimate_equals_aipw_at_a_horizon_of_one(monkeypatch):
    def badly_wrong(*_, **__):
        return lambda rows: np.tile([3.0, -1.0], (len(rows.point), 1))

    monkeypatch.setattr(models, "fit_rewards", badly_wrong)
    table = skewed(4_000)
    estimator = Estimator(shop.load(table, propensity="p").episodes, ONE_STEP)
    found = estimator.estimate(Choices(np.zeros(4_000, int)))
    scores = 3 + (table["offer"] == "call") * (table["bought"] - 3) / table["p"]
    assert found.value == pytest.approx(scores.mean(), rel=1e-5)
    assert np.linalg.norm(found.influence) == pytest.approx(scores.sem(ddof=0), rel=1e-5)


def test_a_two_step_estimate_is_unbiased_whatever_the_value_model(monkeypatch):
    """The logs hold each of the four pairs of actions in exactly its expected share."""

    def badly_wrong(logs, *_):
        values = np.where(logs.time == 0, 7.0, 50 * logs.point[:, 0])
        return fitted_q.Fit(values, np.zeros(len(logs)), np.zeros(len(logs)))

    monkeypatch.setattr(fitted_q, "fit", badly_wrong)
    pairs = [(a, b) for a in (0, 1, 1, 1) for b in (0, 1)] * 50
    rows = [
        row
        for case, (a, b) in enumerate(pairs)
        for row in ((case, 0, 0, a, a, 0.25 + a / 2), (case, 1, 1 + a, b, 10 * a * b, 0.5))
    ]
    table = pd.DataFrame(rows, columns=["id", "t", "Age", "offer", "bought", "p"])
    data = shop.load(table, episode="id", step="t", propensity="p")
    found = bellmax.ope(lambda row: 1, data=data, gamma=0.5)
    assert found["policy_value"] == pytest.approx(1 + 0.5 * 10)


@pytest.mark.slow
def test_no_row_is_predicted_by_a_model_that_saw_its_cluster():
    table = skewed(600).assign(shop=np.arange(600) // 6)
    episodes = shop.load(table, cluster="shop").episodes
    before = Estimator(episodes, ONE_STEP)
    is_own, predicted = before.logs.unit == 0, before.models.outcomes
    rewards = np.array(episodes.arrays["reward"])
    rewards[before.logs.rows[is_own]] += 5
    episodes.arrays = {**episodes.arrays, "reward": rewards}
    after = Estimator(episodes, ONE_STEP).models.outcomes
    assert is_own.sum() == 6 and (after[is_own] == predicted[is_own]).all()
    assert (after != predicted).any()


def test_splits_and_intervals_go_by_cluster():
    """Each school has one arm, and all of its pupils share one outcome."""
    rng = np.random.default_rng(0)
    arm, outcome = rng.choice(["call", "mail"], 100), rng.normal(size=100)
    schools = pd.DataFrame({"school": range(100), "offer": arm, "bought": outcome, "Age": 1})
    data = shop.load(schools.loc[schools.index.repeat(30)], cluster="school", propensity=0.5)
    training, held_out = data.split(0.2)
    assert len(held_out) == 600 and not set(training.units) & set(held_out.units)
    found = bellmax.ope(lambda row: "call", data=data)
    half_width = 1.98 * outcome[arm == "call"].std() / np.sqrt((arm == "call").sum())
    assert found["clusters"] == 100
    assert np.ptp(found["interval"]) / 2 == pytest.approx(half_width, rel=0.25)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_worse_policy_is_not_overestimated_on_nearly_greedy_logs():
    """Ten labels, a logger that knows 70% of them, and a candidate that knows half."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4_000, 12))
    label, habit, proposal = (
        x[:, :10] + noise * rng.normal(size=(4_000, 10)) for noise in (0, 0.4, 0.8)
    )
    label, habit, proposal = label.argmax(axis=1), habit.argmax(axis=1), proposal.argmax(axis=1)
    action = np.where(rng.random(4_000) < 0.1, rng.integers(10, size=4_000), habit)
    table = pd.DataFrame(x).add_prefix("x")
    table = table.assign(offer=action, bought=1 * (action == label), pi=proposal)
    table["p"] = np.where(action == habit, 0.91, 0.01)
    found = bellmax.ope(data=shop.load(table, obs="x*", propensity="p", proposed="pi"))
    assert found["interval"][0] < (proposal == label).mean() < found["interval"][1]
    assert found["verdict"] != "better"
