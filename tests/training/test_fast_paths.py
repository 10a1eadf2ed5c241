"""Compares the host loop's fast paths with the plain JAX that they replace."""

import types

import jax
import numpy as np
import pytest
from gymnasium import spaces

from bellmax import agents
from bellmax.envs.spaces import spec_of
from bellmax.hardware.packing import Packing
from bellmax.networks import MLP
from bellmax.spaces.acting import greedy_actions
from bellmax.training.host.actor import Exploration, NumpyNetwork
from bellmax.training.host.numpy_program import UnsuitableError, translate
from tests.helpers import assert_identical, vector_spec

MIXED = spaces.Tuple([spaces.Discrete(5), spaces.Box(-1, 1, (3,))])


def test_packing_keeps_every_bit():
    tree = {
        "floats": np.float32([[np.nan, -0.0], [1e-45, 3]]).T,
        "int": np.array(-7, np.int32),
        "flags": np.array([True, False]),
        "large": np.arange(20_000, dtype=np.float32),
        "empty": np.zeros(0, np.float32),
    }
    packing = Packing(tree)
    packed = packing.pack_host(tree)
    assert (packed.joined.shape, len(packed.alone)) == ((5,), 2)
    assert_identical(packing.unpack(packed), tree)
    assert_identical(jax.jit(lambda p: packing.pack(packing.unpack(p)))(packed), packed)


@pytest.mark.parametrize(
    "agent",
    [
        agents.DQN(torso=MLP(sizes=[8, 8])),
        agents.QRDQN(torso=MLP(sizes=[8], activation="tanh"), dueling=True, normalize=True),
    ],
    ids=["dqn", "qrdqn"],
)
def test_numpy_computes_what_jax_does(agent):
    spec, rng = spec_of(MIXED, spaces.Discrete(3)), np.random.default_rng(0)
    learner = agent.build(spec, run_steps=1)
    shapes = jax.eval_shape(learner.init, jax.random.key(0)).weights
    network = NumpyNetwork(translate(learner.scores, shapes, np.zeros((6, 4), np.float32)))
    for _ in range(2):
        weights = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes)
        obs = np.array([spec.pack((rng.integers(5), rng.random(3))) for _ in range(6)])
        expected = jax.jit(learner.scores)(weights, obs)
        np.testing.assert_allclose(network.scores(weights, obs), expected, atol=1e-5)


@pytest.mark.parametrize("torso", [MLP(sizes=[600, 600]), MLP(sizes=[8], activation="silu")])
def test_large_or_unsupported_networks_are_not_translated(torso):
    learner = agents.DQN(torso=torso).build(vector_spec(), run_steps=1)
    shapes = jax.eval_shape(learner.init, jax.random.key(0)).weights
    with pytest.raises(UnsuitableError):
        translate(learner.scores, shapes, np.zeros((1, 3), np.float32))


def test_ties_break_evenly_among_legal_actions():
    scores, mask = np.tile([2.0, 9, 2, 1], (100, 1)), np.tile([True, False, True, True], (100, 1))
    assert np.bincount(greedy_actions(scores, mask, np.arange(100) / 100)).tolist() == [50, 0, 50]


def test_a_change_of_epsilon_applies_at_once():
    rule = types.SimpleNamespace(epsilon=lambda _, steps, episodes: np.float32([0.25, episodes]))
    exploration, explores = Exploration(rule, np.zeros(2), 0, seed=0, part=slice(0, 2)), []
    for row in range(4000):
        count, which, _ = exploration.at(2 * row, row % 2)
        assert count == which.sum()
        explores.append(which)
    assert np.mean(explores, axis=0)[0] == pytest.approx(0.25, abs=0.02)
    assert [row[1] for row in explores] == [False, True] * 2000
