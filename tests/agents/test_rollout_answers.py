"""Tasks with exact answers, learned from rollouts through the public loop."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.networks import MLP
from bellmax.replay import Transition
from bellmax.training import HostLoop
from tests import tasks
from tests.agents import exhaustive

COMMON = {
    "gamma": 0.9,
    "segment_steps": 4,
    "reward_clip": None,
    "optimizer": agents.Adam(learning_rate=0.02, decay_steps="90%", decay_to=0.005),
}
SIZES = {
    agents.RecurrentAC: {"memory": agents.GRUMemory(size=16), "dense_size": 16},
    agents.RecurrentPPO: {
        "memory": agents.GRUMemory(size=16),
        "dense_size": 16,
        "epochs": 2,
        "minibatches": 2,
    },
    agents.PQN: {"torso": MLP(sizes=[32], layer_norm=True), "minibatches": 1},
}


def learn(env, kind=agents.RecurrentAC, *, steps=12_000, run=None, **parts):
    agent = kind(**COMMON | SIZES[kind] | parts)
    settings = {"num_envs": 4, "log_steps": "10%"} | (run or {})
    with HostLoop(bellmax.configure(agent=agent, env=env, steps=steps, settings=settings)) as loop:
        *_, (state, metrics) = loop
    return loop.learner, state, metrics


def values_along(states, learner, state, _):
    """The values of an episode that visits `states`."""
    obs, no = np.float32(states)[:, None], np.zeros((len(states), 1), bool)
    if isinstance(learner.agent, agents.PQN):
        return learner.q_values(state.weights, obs)[:, 0]
    steps = Transition(obs[:, None], None, None, None, no, no)
    rollout = agents.Rollout(steps, learner.initial_memory(1), learner.initial_carry(1))
    return jax.jit(learner.unroll)(state.weights, rollout).values[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("trace", [exhaustive(0), 0.5, exhaustive(1)])
@pytest.mark.parametrize("kind", [agents.RecurrentAC, exhaustive(agents.PQN)])
def test_lambda_returns_learn_the_corridor(kind, trace):
    values = values_along(range(5), *learn(tasks.corridor, kind, trace_lambda=trace))
    assert_allclose(values, [4.5883, 3.987, 4.43, 2.7, 3], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("trace", [exhaustive(0), 1])
@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        exhaustive(agents.RecurrentAC, {}),
        exhaustive(agents.RecurrentPPO, {"memory": None}),
        (agents.PQN, {}),
    ],
)
def test_lambda_returns_bootstrap_at_a_time_limit(kind, parts, trace):
    # Adam must forget the large first gradients, or the last steps are too small.
    optimizer = dataclasses.replace(COMMON["optimizer"], beta2=0.9)
    learned = learn(tasks.time_limit, kind, optimizer=optimizer, trace_lambda=trace, **parts)
    values = values_along([0, 1, 1], *learned)
    assert_allclose(values, [9, 10, 10], atol=0.05)


@pytest.mark.slow
@pytest.mark.accelerator(1)
def test_pqn_learns_the_chain():
    learner, state, _ = learn(tasks.chain, agents.PQN, trace_lambda=0, run={"epsilon": 1})
    expected = [(0.5, 0.855), (0.95, 0.81), (0.2, 0.9), (0, 1)]
    assert_allclose(learner.q_values(state.weights, np.arange(4.0)[:, None]), expected, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "parts", "expected"),
    [
        (agents.RecurrentAC, {}, 0.75),
        exhaustive(agents.RecurrentPPO, {"shared": True}, 0.75),
        exhaustive(agents.RecurrentAC, {"memory": None}, 0.5),
    ],
)
def test_only_a_recurrent_agent_remembers_a_cue(kind, parts, expected):
    slower = agents.Adam(learning_rate=0.005)
    options = {
        "segment_steps": 12,
        "optimizer": slower,
        "entropy": agents.ConstantEntropy(weight=0.1),
    }
    learner, state, _ = learn(tasks.cue, kind, steps=20_000, **options, **parts)
    policy, total = bellmax.Policy(learner, state.weights), 0
    for cue, prize in ((0, 1), (1, 0.5), (1, 0.5), (0, 1)):
        policy.reset()
        *_, choice = (policy.act(obs) for obs in (cue, 2, 2, 2, 2, 3))
        total += prize * (choice == cue)
    assert total / 4 == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "trace"),
    [
        exhaustive(agents.RecurrentAC, 0),
        (agents.RecurrentAC, 0.5),
        exhaustive(agents.RecurrentPPO, 1),
    ],
)
def test_the_entropy_bonus_gives_a_softmax_policy_on_a_bandit(kind, trace):
    entropy = agents.ConstantEntropy(weight=0.5)
    learner, state, _ = learn(tasks.bandit, kind, trace_lambda=trace, entropy=entropy)
    assert_allclose(bellmax.Policy(learner, state.weights).probabilities(0)[0], 0.8808, atol=0.025)


@pytest.mark.slow
def test_a_tuned_weight_finds_the_one_that_gives_its_target():
    """The bandit's policy has an entropy of 0.3653 when the weight is 0.5."""
    entropy = agents.TunedEntropy(weight=2, target=0.3653, learning_rate=0.01)
    optimizer = agents.Adam(learning_rate=0.003)
    _, _, metrics = learn(
        tasks.bandit, entropy=entropy, optimizer=optimizer, segment_steps=8, steps=20_000
    )
    assert metrics["entropy/mean"] == pytest.approx(0.3653, abs=0.05)
    assert metrics["entropy/weight"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_novelty_bonus_converges_to_each_categorys_surprise():
    novelty = agents.DiscreteNovelty(scale=1, rate=0.7)
    parts = {"novelty": novelty, "segment_steps": 50, "memory": None, "gamma": 0}
    learned = _, state, metrics = learn(tasks.categories, steps=160_000, **parts)
    expected = np.array([0, 0.1823, 0.9808, 3.1781])
    logits = state.weights.collections["novelty"]["logits"]
    assert_allclose(novelty.bonus(logits, np.arange(4)), expected, atol=0.1)
    # It is the state reached that pays, so every state is worth the same.
    assert_allclose(values_along(range(3), *learned), expected @ [0.7, 0.2, 0.09, 0.01], atol=0.02)
    assert metrics["return"] == 0


def test_the_novelty_model_follows_its_formulas():
    novelty, logits = agents.DiscreteNovelty(), np.log([0.7, 0.2, 0.09, 0.01])
    bonus = novelty.bonus(logits, np.arange(4))
    assert_allclose(bonus / 0.0015, [0, 0.1823, 0.9808, 3.1781], atol=1e-4)
    moved = novelty.learn(logits, np.array([0, 1, 1, 3])) - logits
    assert_allclose(moved, 2 * np.array([0.25 - 0.7, 0.5 - 0.2, -0.09, 0.25 - 0.01]), 1e-5)


@pytest.mark.slow
def test_the_prediction_loss_converges_to_the_next_observations_variance():
    _, _, metrics = learn(tasks.categories, prediction_weight=1, segment_steps=25)
    p = np.array([0.7, 0.2, 0.09, 0.01])
    assert metrics["prediction_loss"] == pytest.approx((p * (1 - p)).mean() / 2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [exhaustive(agents.RecurrentPPO), agents.PQN])
def test_rollout_agents_respect_action_masks(kind):
    learner, state, _ = learn(tasks.masked, kind, steps=4000, run={"epsilon": 0.3})
    policy = bellmax.Policy(learner, state.weights)
    policy.reset()
    assert policy.act(1, mask=[1, 0, 1]) == 2
