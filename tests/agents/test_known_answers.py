"""Tasks with exact answers, learned through the public loop."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.networks import MLP
from bellmax.replay import Prioritized, Transition, Uniform
from bellmax.training import HostLoop
from tests import tasks
from tests.agents import exhaustive
from tests.helpers import vector_spec

COMMON = {
    "gamma": 0.9,
    "torso": MLP(sizes=[32]),
    "optimizer": agents.Adam(learning_rate=0.02, decay_steps="90%", decay_to=0.005),
}
FAST_TARGET = agents.Hard(period_steps=20)
CHAIN = [(0.5, 0.855), (0.95, 0.81), (0.2, 0.9), (0, 1)]
ATOMS = agents.Categorical(num_atoms=21, low=-0.5, high=1.5)
MUNCHAUSEN = agents.Munchausen(temperature=1, scale=0.5, floor=-10)
SQUARED = agents.Scalar(kappa=None)


def learn(env, kind=agents.DQN, *, steps=4000, run=None, **parts):
    if kind is not agents.DeepMellow:
        parts = {"target": FAST_TARGET} | parts
    config = bellmax.configure(
        agent=kind(**COMMON | parts),
        env=env,
        steps=steps,
        epsilon=1,
        warmup_steps=100,
        steps_per_update=steps / 2000,
        updates_per_cycle=20,
        batch_size=128,
        settings=run,
    )
    with HostLoop(config) as loop:
        loop.advance(steps)
        return bellmax.Policy(loop.learner, loop.state.weights)


def values(policy, states):
    return np.array([policy.q_values(state) for state in range(states)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "parts",
    [
        {},
        exhaustive({"run": {"num_envs": 8}}),
        {"double": True, "dueling": True, "replay": Prioritized()},
        exhaustive({"target": None, "reward_scale": 2}),
        {"target": agents.Polyak(rate=0.1)},
        exhaustive({"kind": agents.QRDQN, "head": agents.Quantile(num_quantiles=4)}),
        exhaustive(
            {
                "kind": agents.IQN,
                "head": agents.Implicit(score_samples=4, cosines=8),
                "dueling": True,
            }
        ),
    ],
    ids=lambda parts: "-".join(parts),
)
def test_value_agents_learn_the_chain(parts):
    assert_allclose(values(learn(tasks.chain, **parts), 4), CHAIN, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [agents.C51, exhaustive(agents.Rainbow)])
@pytest.mark.usefixtures("optimised")
def test_categorical_agents_learn_the_chain(kind):
    assert_allclose(values(learn(tasks.chain, kind, head=ATOMS, n_step=1), 4), CHAIN, atol=0.01)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.accelerator(1)
@pytest.mark.parametrize(
    ("env", "parts", "expected"),
    [
        (tasks.chain, {"n_step": 1, "backup": agents.Greedy()}, CHAIN),
        (tasks.time_limit, {}, [[9], [10]]),  # With one action, the Munchausen terms are 0.
    ],
    ids=["chain", "time_limit"],
)
@pytest.mark.usefixtures("optimised")
def test_btr_learns_exact_values(env, parts, expected):
    head = dataclasses.replace(agents.BTR.head, cosines=4)
    optimizer = dataclasses.replace(COMMON["optimizer"], learning_rate=0.01)
    policy = learn(env, agents.BTR, head=head, optimizer=optimizer, **parts)
    assert_allclose(values(policy, len(expected)), expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("n", [exhaustive(1), 3, exhaustive(7)])
def test_n_step_returns_bootstrap_at_a_time_limit(n):
    assert_allclose(values(learn(tasks.time_limit, n_step=n), 2)[:, 0], [9, 10], atol=0.02)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_rainbow_bootstraps_at_a_time_limit():
    policy = learn(
        tasks.time_limit, agents.Rainbow, head=agents.Categorical(num_atoms=13, high=12, low=0)
    )
    assert_allclose(values(policy, 2)[:, 0], [9, 10], atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("n", [exhaustive(1), 3, exhaustive(7)])
def test_n_step_returns_stop_at_a_termination(n):
    expected = [4.5883, 3.987, 4.43, 2.7, 3]
    assert_allclose(values(learn(tasks.corridor, n_step=n), 5)[:, 0], expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kappa", "expected"), [(0.01, (0, 1, 2, 3)), exhaustive(1, (0.5143, 1.1032, 1.8968, 2.4857))]
)
def test_qrdqn_learns_the_quantiles_of_two_coins(kappa, expected):
    head = agents.Quantile(num_quantiles=4, kappa=kappa)
    policy = learn(tasks.two_coins, agents.QRDQN, head=head, gamma=0.5, steps=20_000)
    assert_allclose(policy.quantiles(0, [1 / 8, 3 / 8, 5 / 8, 7 / 8])[:, 0], expected, atol=0.05)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("kind", [agents.C51, agents.Rainbow])
@pytest.mark.usefixtures("optimised")
def test_categorical_agents_learn_the_distribution_of_two_coins(kind):
    head = agents.Categorical(num_atoms=7, low=-1, high=5)
    policy = learn(tasks.two_coins, kind, head=head, gamma=0.5, steps=20_000)
    assert policy.quantiles(0, [1 / 8, 3 / 8, 5 / 8, 7 / 8])[:, 0].tolist() == [0, 1, 2, 3]
    assert policy.q_values(0)[0] == pytest.approx(1.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        (agents.QRDQN, agents.Quantile(num_quantiles=64, kappa=0.01)),
        exhaustive(agents.IQN, agents.Implicit(kappa=0.01, cosines=16)),
        exhaustive(agents.C51, agents.Categorical(num_atoms=41)),
    ],
    ids=["qrdqn", "iqn", "c51"],
)
@pytest.mark.parametrize(("risk_in_target", "root"), [(True, 0.45), exhaustive(False, 1.8)])
@pytest.mark.usefixtures("optimised")
def test_risk_measures_score_a_gamble_as_their_formulas_say(kind, head, risk_in_target, root):
    options = {"head": head, "risk": agents.CVaR(level=0.25), "risk_in_target": risk_in_target}
    if kind is agents.IQN:  # Its levels are random, which adds noise.
        options["optimizer"] = dataclasses.replace(COMMON["optimizer"], learning_rate=0.007)
    policy = learn(tasks.safe_or_gamble, kind, steps=20_000, **options)
    assert_allclose(policy.q_values(0), root, atol=0.03 if risk_in_target else 0.3)
    assert policy.act(1) == 0
    spec = bellmax.envs.Task(tasks.safe_or_gamble).spec
    for risk, worth in [
        (agents.Neutral(), 2),
        (agents.CVaR(level=0.25), -4),
        (agents.Wang(eta=-0.75), -1.28),
        (agents.Pow(eta=-2), -2.5),
        (agents.CPW(eta=0.71), 1.28),
    ]:
        learner = kind(**COMMON, head=head, risk=risk).build(spec, run_steps=1)
        scores = jax.jit(learner.scores)(policy.weights, spec.pack(1)[None])
        assert_allclose(scores[0], [0.5, worth], atol=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"kind": agents.DeepMellow, "backup": agents.Mellowmax(omega=1)}, (6.581, 5.581)),
        exhaustive(
            {"kind": agents.DeepMellow, "backup": agents.Mellowmax(omega=5)}, (8.764, 7.764)
        ),
        exhaustive(
            {"head": agents.Quantile(num_quantiles=4), "backup": agents.Mellowmax(omega=1)},
            (6.581, 5.581),
        ),
        exhaustive(
            {
                "head": agents.Categorical(num_atoms=11, low=0, high=10),
                "backup": agents.Mellowmax(omega=1),
            },
            (6.581, 5.581),
        ),
        exhaustive({"kind": agents.MDQN, "backup": MUNCHAUSEN}, (10.508, 8.508)),
        exhaustive(
            {
                "kind": agents.MIQN,
                "head": agents.Implicit(score_samples=8, cosines=4),
                "backup": MUNCHAUSEN,
                "optimizer": dataclasses.replace(COMMON["optimizer"], learning_rate=0.01),
            },
            (10.508, 8.508),
        ),
        exhaustive(
            {
                "kind": agents.BTR,
                "head": dataclasses.replace(agents.BTR.head, cosines=4),
                "backup": dataclasses.replace(MUNCHAUSEN, online=True),
                "n_step": 1,
                "optimizer": dataclasses.replace(COMMON["optimizer"], learning_rate=0.01),
            },
            (10.508, 8.508),
        ),
    ],
)
@pytest.mark.usefixtures("optimised")
def test_soft_backups_reach_their_fixed_points(parts, expected):
    assert_allclose(learn(tasks.loop, **parts).q_values(0), expected, atol=0.02)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_importance_weights_remove_the_bias_of_prioritized_replay():
    replay = Prioritized(beta=1, beta_steps=None)
    policy = learn(tasks.rare_prize, head=SQUARED, replay=replay, steps=20_000)
    assert policy.q_values(0)[0] == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(
    ("backup", "value"), [(agents.Greedy(), 3), (agents.Mellowmax(omega=1), 2.4338)]
)
def test_masks_hold_in_acting_exploring_and_the_target(backup, value):
    def both_starts():
        env = tasks.masked()
        env.starts = (0, 2)
        return env

    policy = learn(
        both_starts,
        backup=backup,
        head=SQUARED,
        torso=MLP(sizes=[]),
        optimizer=agents.Adam(learning_rate=0.3, decay_steps="90%", decay_to=0.001),
    )
    assert policy.q_values(1)[1] > 20  # The prize of state 2 leaks in through the bias.
    assert policy.q_values(0)[0] == pytest.approx(0.9 * value, abs=0.02)
    assert policy.act(1, mask=[1, 0, 1]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "replay", [Uniform(), exhaustive(Prioritized())], ids=["uniform", "prioritized"]
)
@pytest.mark.parametrize(
    ("alpha", "expected"),
    [(0.1, (0.0564, 0.4926)), exhaustive(0.5, (0.1518, -0.3664)), exhaustive(0.225, (0.1, 0.1))],
)
def test_cql_reaches_its_fixed_point_on_an_offline_bandit(replay, alpha, expected):
    """Also shows that the parts fit together in a loop of one's own."""
    agent = agents.CQL(
        **COMMON, head=SQUARED, regularizer=agents.Conservative(alpha=alpha), replay=replay
    )
    learner, obs = agent.build(vector_spec(1), run_steps=1000), np.ones((1, 1), np.float32)
    memory, rng = learner.make_replay(), np.random.default_rng(0)
    for action in [0] * 90 + [1] * 10:
        memory.add(Transition(obs, [action], [action], obs, [True], [False]))
    key, update = jax.random.key(0), jax.jit(learner.update)
    state = jax.jit(learner.init)(key)
    for steps in range(1000):
        slots, batch = memory.sample(512, rng)
        state, _, errors, _ = update(state, batch, key, steps)
        if isinstance(replay, Prioritized):
            memory.update_priorities(slots, errors)
    assert_allclose(learner.q_values(state.weights, obs)[0], expected, atol=0.02)
