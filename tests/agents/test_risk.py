"""Risk at each step and over whole episodes, on tasks that can be enumerated."""

import numpy as np
import pytest

import bellmax
from bellmax import UserError, agents
from bellmax.exporting.runtime import Policy as Exported
from bellmax.policies.evaluation import describe_risk
from tests import device_tasks, tasks
from tests.agents import exhaustive
from tests.agents.test_known_answers import learn
from tests.helpers import TINY, assert_identical, outcome, train

SAFE, GAMBLE = 0, 1
HEAD = agents.Quantile(num_quantiles=16, kappa=0)
STATIC = {"agent": "qrdqn", "agent.risk": "static_cvar", "agent.risk.level": 0.5}


def second_choices(policy, starts=(0, 0), second=1):
    """What the policy does in the second round, after the first has paid 0 and after 3."""
    choices = []
    for start, paid in zip(starts, (0, 3), strict=True):
        policy.reset()
        policy.act(start)
        policy.remember(paid)
        choices.append(policy.act(second))
    return choices


def exact_cvar(choices):
    """At 0.5, of the four equally likely returns."""
    pays = {SAFE: (1, 1), GAMBLE: (0, 4)}
    returns = [paid + more for paid, one in zip((0, 3), choices, strict=True) for more in pays[one]]
    return np.mean(sorted(returns)[:2])


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    ("risk", "expected"), [(agents.CVaR(level=0.5), 1), (agents.Neutral(), 1.5)]
)
def test_risk_at_each_step_can_be_worse_than_none(risk, expected):
    policy = learn(tasks.two_rounds, agents.QRDQN, head=HEAD, risk=risk, gamma=1)
    assert exact_cvar(second_choices(policy)) == expected


@pytest.mark.exhaustive
@pytest.mark.slow
def test_one_threshold_serves_all_start_states():
    """From each start alone, the safe choice has the better CVaR."""
    head, risk = agents.Implicit(kappa=0, cosines=16), agents.StaticCVaR(level=0.5)
    policy = learn(tasks.two_starts, agents.IQN, head=head, risk=risk, gamma=1)
    assert exact_cvar(second_choices(policy, starts=(0, 1), second=2)) == 2


@pytest.mark.slow
def test_static_cvar_from_training_to_evaluation_and_export(cli):
    settings = STATIC | {"env": "tests.tasks:two_rounds", "steps": 6000, "eval_episodes": 0}
    run = bellmax.train(
        out="run", settings=settings | {"agent.torso.sizes": (64, 64)}, progress=False
    )
    policy, exported = bellmax.load(run), Exported(bellmax.export(run, out="policy"))
    assert second_choices(policy) == second_choices(exported) == [GAMBLE, SAFE]

    first = exported.predict([0, 0], memory=None)
    with pytest.raises(ValueError, match=r"policy\.remember"):
        exported.predict([1, 1], memory=first.memory)
    second = exported.predict([1, 1], memory=exported.remember([0, 3], first.memory))
    assert second.actions.tolist() == [GAMBLE, SAFE]
    np.testing.assert_allclose(second.q_values, [[1, 2], [1, 2]], atol=0.3)
    with pytest.raises(UserError, match=r"policy\.remember"):
        policy.act(1)

    result = bellmax.evaluate(run, episodes=600)
    assert set(result["returns"]) == {0, 4}
    assert (result["cvar_level"], result["cvar"]) == (0.5, pytest.approx(2, abs=0.4))
    assert "mean of the worst 50% (CVaR)" in cli("eval", "run")[1]
    assert second_choices(bellmax.load(run, risk=agents.StaticCVaR(level=1))) == [GAMBLE] * 2
    with pytest.raises(UserError, match="cannot be chosen or dropped"):
        bellmax.load(run, risk="neutral")


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["host", exhaustive("compiled")])
def test_each_loop_tells_the_actor_its_rewards_and_resumes(loop):
    settings = STATIC | {"env": device_tasks.TimeLimit, "loop": loop, "agent.gamma": 0.5}
    settings |= {"schedule_steps": 100}
    train("parts", settings, steps=50)
    found = outcome(train("parts", settings, steps=104))
    assert_identical(found, outcome(train("whole", settings, steps=104)))
    # The run ends four steps into an episode that pays 0, 1, 1 and 1.
    saved, expected = found["loop"].get("actors"), [[0.5 + 0.25 + 0.125, 4]]
    if loop == "host":  # It adds the last reward when it chooses the next action.
        saved, expected = found["loop"]["actor"]["previous"], [[0.5 + 0.25, 3]]
    assert expected in [leaf.tolist() for leaf in saved]


def test_choosing_a_risk_measure_sets_the_defaults_that_it_needs(caplog):
    def configured(**changes):
        return bellmax.configure(agent="iqn", env=tasks.small_stakes, settings=changes).agent

    assert configured(preset="iqn/acrobot").head.kappa == 1
    assert configured(preset="iqn/acrobot", **{"agent.risk": "cvar"}).head.kappa == 0
    assert configured(**{"agent.risk": "cvar", "agent.regularizer": "cql"}).head.with_mean
    assert configured(**{"agent.risk": "cvar"}).head.kappa == 0
    assert configured(**{"agent.risk": "static_cvar"}).n_step == 1
    blunt = configured(**{"agent.risk": "cvar", "agent.head.kappa": 1})
    blunt.build(bellmax.envs.Task(tasks.small_stakes).spec, run_steps=100)
    assert "Train with --agent.head.kappa=0" in caplog.text


@pytest.mark.exhaustive
@pytest.mark.slow
def test_cvar_sees_a_risk_that_is_smaller_than_1():
    settings = {"agent.risk": "cvar", "steps": 6000}
    run = bellmax.train("iqn", tasks.small_stakes, settings=settings, progress=False)
    assert run.summary["evaluation"]["returns"] == [0.15] * 10


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"agent": "c51"}, "needs a quantile head"),
        ({"agent.n_step": 3}, "Use --agent.n_step=1"),
        ({"agent": "miqn"}, "Use --agent.backup=greedy"),
    ],
)
def test_what_static_cvar_cannot_use_is_refused(changes, words):
    with pytest.raises(UserError, match=words):
        bellmax.configure(settings=TINY | STATIC | changes)


def test_the_cvar_of_returns_counts_a_part_of_an_episode():
    found = describe_risk([10, 0, 4, 2], 0.375)
    assert found["cvar"] == pytest.approx((0 + 0.5 * 2) / 1.5)
    assert found["quantiles"] == {"0.05": 0, "0.25": 0, "0.5": 2, "0.75": 4, "0.95": 10}


def test_a_head_without_scores_refuses_a_risk_measure():
    class Samples(agents.Head):
        def loss(self, prediction, target, levels):
            return prediction[:, 0], prediction[:, 0]

    agents.DQN(head=Samples())
    with pytest.raises(bellmax.UserError, match="Give that head a `scores` method"):
        agents.DQN(head=Samples(), risk=agents.CVaR())
