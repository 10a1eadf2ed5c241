"""Off-policy evaluation, against exact values. The policies are hand-made runs."""

import dataclasses

import numpy as np
import pytest

import bellmax
from bellmax import UserError
from bellmax.runs.reading import Trained
from tests.problems import Problem


@pytest.fixture
def evaluate(monkeypatch):
    """`ope` for the policy whose scores are the network's inputs times `kernel`."""

    def run(data, kernel, gamma, **options):
        kernel = np.float32(kernel)
        settings = {"agent": "bc", "env": None, "data": "other", "agent.torso.sizes": []}
        layer = {"kernel": kernel, "bias": 0 * kernel[0]}
        header = {"config": {"settings": settings, "spec": dataclasses.asdict(data.spec)}}
        trained = Trained(header, {"params": {"actions": layer}, "scaler": None})
        monkeypatch.setattr(Trained, "open", lambda path: trained)
        return bellmax.ope("run", data=data, gamma=gamma, **options)

    return run


def load(rows, out="data", **options):
    names = ("episode", "step", "state", "action", "reward", "truncated")
    table = dict(zip(names, zip(*rows, strict=True), strict=False))
    roles = {name: name for name in table if name != "state"}
    return bellmax.import_data(table, obs="state", categorical="state", out=out, **roles, **options)


def two_states(second_actions):
    return [
        row
        for episode, (first, second) in enumerate(
            [(a, b) for a in (0, 1) for b in second_actions] * 100
        )
        for row in ((episode, 0, 0, first, 0), (episode, 1, 1, second, second))
    ]


def test_a_two_step_policy_gets_its_exact_value(evaluate):
    found = evaluate(load(two_states([0, 1])), [[1, 0], [0, 1]], 0.9)
    for name in ("policy_value", "importance_sampling", "doubly_robust"):
        assert found[name] == pytest.approx(0.9, abs=1e-4)
    assert (found["verdict"], found["logged_value"]) == ("better", pytest.approx(0.45))
    assert (found["effective_sample_size"], found["propensities"]) == (
        pytest.approx(100),
        "estimated",
    )
    assert evaluate(load(two_states([0, 1])), [[1, 0], [1, 0]], 0.9)["verdict"] == "worse"


def test_a_policy_whose_action_is_never_logged_gets_no_verdict(evaluate):
    found = evaluate(load(two_states([0])), [[1, 0], [0, 1]], 0.9)
    assert (found["verdict"], found["doubly_robust"]) == ("cannot tell", None)
    assert "hardly ever took its action" in found["reason"]


def test_the_logging_policy_itself_is_no_better_when_its_episodes_are_cut(evaluate):
    """Each step pays 1. Bootstrapping only the policy's value would call it better."""
    rows = [(e, t, 0, 0, 1, t == n) for e in range(100) for n in [3 + e % 3] for t in range(n + 1)]
    data = load(rows, last_row="state")
    for options, worth in (({"gamma": 1}, 5), ({"gamma": 0.9, "horizon_steps": 500}, 10)):
        found = evaluate(data, [[1]], **options)
        assert (found["policy_value"], found["logged_value"]) == pytest.approx((worth, worth))
        assert found["verdict"] == "cannot tell"


def test_an_assumed_final_state_does_not_count_as_a_self_loop(evaluate):
    """State 0 pays 1 and leads to state 1, which leads back. Half of the logs end in state 0."""
    rows = [
        (e, t, t % 2, 0, 1 - t % 2, t == n)
        for e in range(100)
        for n in [2 + e % 2]
        for t in range(n + 1)
    ]
    found = evaluate(load(rows, last_row="step"), [[1], [1]], 0.5, horizon_steps=40)
    assert found["policy_value"] == pytest.approx(1 / (1 - 0.25), abs=0.002)


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2002, 2006)]


@pytest.mark.parametrize("seed", [2000, 2001, *MORE_SEEDS])
def test_estimates_on_random_mdps_are_near_the_true_values(evaluate, seed):
    rng = np.random.default_rng(seed)
    problem = Problem.random(rng)
    policy = np.eye(problem.pay.shape[1])[problem.pay.argmax(axis=1)]
    found = evaluate(problem.data(3000, rng, "data"), policy, problem.gamma)
    (low, high), truth = found["interval"], problem.value(policy)
    assert abs(found["policy_value"] - truth) < 0.75 * (high - low) < 0.5 * truth
    assert found["logged_value"] == pytest.approx(problem.value(problem.logger), rel=0.05)
    assert found["verdict"] == "better"


def contexts(probability_of_one, rng, size=4000):
    """Action 1 pays x and action 0 pays nothing, so taking 1 where x > 0 is worth 0.25."""
    x = rng.uniform(-1, 1, size)
    action = rng.random(size) < probability_of_one(x)
    table = {"x": x, "a": 1 * action, "r": action * x + rng.normal(0, 0.3, size)}
    return bellmax.import_data(table, obs="x", action="a", reward="r", out="data")


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_estimated_propensities_work_on_continuous_states(evaluate):
    found = evaluate(contexts(lambda x: 0.5 - 0.4 * x, np.random.default_rng(0)), [[0, 1]], 1)
    assert (found["verdict"], found["model"]) == ("better", "smooth")
    for name in ("policy_value", "importance_sampling", "doubly_robust"):
        assert found[name] == pytest.approx(0.25, abs=0.03)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.exhaustive
def test_a_region_without_the_action_counts_as_unsupported(evaluate):
    found = evaluate(contexts(lambda x: 0.5 * (x < 0.3), np.random.default_rng(0)), [[0, 1]], 1)
    assert (found["verdict"], found["unsupported"]) == ("cannot tell", pytest.approx(0.35, abs=0.1))


@pytest.mark.parametrize("clicks", [0, 1, 2])
def test_a_few_rare_rewards_give_no_verdict(evaluate, clicks):
    """The policy's action has 25 of the 2,000 rows, and the others have 8 clicks."""
    rows = [
        (i, 0, 0, i % 80, (i < 80 * clicks and i % 80 == 0) or i % 250 == 1) for i in range(2000)
    ]
    found = evaluate(load(rows), np.eye(80)[:1], 1)
    assert found["policy_value"] == pytest.approx(clicks / 25, abs=0.005)
    assert found["verdict"] == "cannot tell"


@pytest.mark.slow
def test_a_run_without_held_out_episodes_is_refused():
    run = bellmax.train("bc", data=load(two_states([0])), updates=1, holdout=0, progress=False)
    with pytest.raises(UserError, match="larger --holdout"):
        bellmax.ope(run)


def test_proposed_actions_get_the_estimate_of_the_same_policy(evaluate):
    names = ("episode", "step", "state", "action", "reward")
    table = dict(zip(names, zip(*two_states([0, 1]), strict=True), strict=True))
    roles = {name: name for name in names if name != "state"}
    table["rule"] = table["state"]
    options = {"obs": "state", "categorical": "state", "proposed": "rule", "out": "data"}
    data = bellmax.import_data(table, **roles, **options)
    found = bellmax.ope(data=data, gamma=0.9)
    assert found["interval"] == evaluate(data, [[1, 0], [0, 1]], 0.9)["interval"]
    assert found["policy_value"] == pytest.approx(0.9, abs=1e-4)


def test_importance_sampling_on_a_few_episodes_gives_no_number(evaluate):
    found = evaluate(load([(i, 0, 0, i % 80, 1) for i in range(400)]), np.eye(80)[:1], 1)
    assert found["effective_sample_size"] == pytest.approx(5)
    assert (found["importance_sampling"], found["doubly_robust"]) == (None, None)


def test_importance_sampling_gives_no_number_if_it_misses_the_long_episodes(evaluate):
    """Half of the episodes last one step. None of the others keeps to one action."""
    rows = [(e, 0, 0, e % 2, 0) for e in range(400)]
    rows += [(e, t, 1 + t, (e + t) % 2, t == 11) for e in range(400, 800) for t in range(12)]
    found = evaluate(load(rows), [[1, 0]] * 13, 1)
    assert (found["effective_sample_size"], found["policy_value"]) == pytest.approx((200, 0.5))
    assert (found["importance_sampling"], found["doubly_robust"]) == (None, None)


def test_two_steps_with_the_policys_action_give_a_wide_interval_around_their_mean(evaluate):
    rows = [(i, 0, 0, i < 2, i < 2) for i in range(100)]
    rows += [(i, 0, 1, i % 2, 0) for i in range(100, 400)]
    found = evaluate(load([(*row[:3], int(row[3]), row[4]) for row in rows]), [[0, 1]] * 2, 1)
    low, high = found["interval"]
    assert low < 0.05 and high > 0.25


def test_one_logged_self_loop_does_not_trap_the_policy(evaluate):
    """Every episode pays 1 in the end. Action 1 was logged once, and happened to stay."""
    rows = [(0, 0, 0, 1, 0), (0, 1, 0, 0, 1)]
    rows += [(e, t, 0, 0, t == e % 3) for e in range(1, 300) for t in range(e % 3 + 1)]
    assert evaluate(load(rows), [[0, 1]], 1, horizon_steps=100)["policy_value"] == pytest.approx(1)
