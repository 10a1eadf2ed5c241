"""Outliers, offsets and huge penalties must not set the scales, nor change the best policy."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from bellmax import agents
from bellmax.agents.normalization import denormalized, normalized, unit_of
from bellmax.agents.robust_rewards import RobustRewards
from bellmax.agents.units import forget_other_rewards
from bellmax.agents.value.learner import ValueState
from bellmax.networks import Scaler
from bellmax.networks.inputs import widen
from tests.agents import exhaustive
from tests.agents.test_normalization import trained
from tests.helpers import vector_spec

RNG = np.random.default_rng(0)
DISCOUNT = jnp.full(64, 0.9)


@pytest.mark.parametrize("share", [0.002, 0.2, 0.7])
def test_a_placeholder_is_left_out_of_the_scale_however_often_it_occurs(share):
    obs = np.random.default_rng(0).uniform(0, 10, (1000, 2)).astype(np.float32)
    count = int(1000 * share)
    obs[:count, 0] = -9999
    scaler = Scaler.fit(vector_spec(2), obs, robust=True)
    assert_allclose(scaler.shift, [obs[count:, 0].mean(), obs[:, 1].mean()], 1e-5)
    assert_allclose(1 / scaler.scale, [obs[count:, 0].std(), obs[:, 1].std()], 1e-5)
    later, _ = widen(scaler, jnp.stack([obs.min(axis=0), obs.max(axis=0)]), obs)
    assert_array_equal(later.scale, scaler.scale)


def test_clean_features_and_rare_flags_get_their_plain_scales():
    obs = np.float32([RNG.normal(size=1000), RNG.random(1000) < 0.01, np.full(1000, 7)]).T
    plain, robust = (Scaler.fit(vector_spec(3), obs, robust=x) for x in (False, True))
    assert_array_equal(plain[:2], robust[:2])


def test_compression_keeps_the_order_of_values_and_leaves_usual_ones_alone():
    x = jnp.array([-jnp.inf, -1e6, -7, -6, 0.5, 6, 9999])
    compressed = Scaler.identity(vector_spec(1)).robust().compress(x)
    assert (np.diff(compressed) > 0).all() and np.abs(compressed).max() < 30
    assert_array_equal(compressed[3:6], x[3:6])


def test_a_robust_scale_follows_a_feature_that_spreads_out():
    scaler, seen = Scaler.identity(vector_spec(1)).robust(), jnp.array([[-1.0], [1.0]])
    wide, step = RNG.normal(0, 1000, (64, 1)), jax.jit(widen)
    for _ in range(100):
        scaler, seen = step(scaler, seen, wide)
    assert 0.05 < (np.abs(scaler.apply(wide, 0)) > 6).mean() < 0.15


def observed(*batches, discount=DISCOUNT):
    """Returns the weights of a robust agent that has seen these batches of rewards."""
    agent = agents.DQN(normalize_returns=100, robust_scaling=True)
    learner = agent.build(vector_spec(), run_steps=100)
    weights = learner.normalizer.init(agents.Weights({}, None))
    for reward in batches:
        weights = learner.normalizer.observe(weights, None, jnp.resize(reward, 64), discount)
    return weights


def test_removing_an_offset_keeps_the_returns_of_episodes_that_end_or_go_on():
    reward = np.float32(1000 + RNG.normal(size=64))
    weights = observed(reward)
    assert unit_of(weights) < 2 * unit_of(observed(reward - 1000))
    ends = jnp.array([0.9, 0.9, 0])
    # An end forgoes the offset, like a huge penalty. If it is unavoidable, the clip lifts.
    weights.collection("reward_statistics")["robust"]["clip"] = jnp.float32(1e9)
    unclipped = normalized(weights, reward[:3], ends) @ np.float32([1, 0.9, 0.81])
    assert_allclose(denormalized(weights, unclipped), reward[:3] @ [1, 0.9, 0.81], 1e-5)


def test_fine_tuning_keeps_the_offset_only_for_rewards_that_have_it_too():
    state = ValueState(observed(np.float32([1e4, 1e4 + 1])), None, None, None)
    agent = agents.DQN(gamma=0.9)
    assert denormalized(forget_other_rewards(state, agent, 1e4 + 1).weights, 0) > 9e4
    assert denormalized(forget_other_rewards(state, agent, 1).weights, 0) == 0


@pytest.mark.parametrize(
    ("batches", "lowest"),
    [
        ([[1, 0.5, -1e6]], -20),  # Twice the largest ordinary reward, times the horizon of 10.
        ([[0, -1e6], [1, -1e6]], -20),  # The first gain shows what is ordinary.
        ([[-1, -1e6]], -20),
        ([[-1, -30, -900]], -900),  # There is no gap.
        ([[1, 1e6, -1e6]], -1e6),  # A gain can make up for this penalty.
    ],
)
def test_only_penalties_far_beyond_all_other_rewards_are_clipped(batches, lowest):
    weights = observed(*map(np.float32, batches))
    last = jnp.float32(batches[-1])
    found = normalized(weights, last, 0.9) * unit_of(weights)
    assert_allclose(found, np.maximum(last, lowest), 1e-4)
    assert 100 * unit_of(weights) < 30 * abs(lowest)


def test_the_clip_loosens_only_while_greedy_actions_meet_it():
    is_clipped, step = jnp.arange(64) < 8, jax.jit(RobustRewards.loosened)
    avoided = met = RobustRewards.initial()
    for _ in range(200):
        avoided, met = step(avoided, is_clipped, ~is_clipped), step(met, is_clipped, is_clipped)
    assert avoided.slack == 0 and met.slack > np.log(1e6)
    assert step(met, is_clipped, ~is_clipped).slack == met.slack


def test_a_penalty_that_is_avoided_does_not_hide_a_rarer_one_that_is_met():
    state, steps, step = RobustRewards.initial(), jnp.arange(64), jax.jit(RobustRewards.loosened)
    for _ in range(2_000):
        state = step(state, steps < 21, (steps >= 20) & (steps < 45))
    assert state.slack > np.log(1e6)


class Gauge(gymnasium.Env):
    """Action 0 or 1 pays 1 if it matches the sign of a gauge. Action 2 pays 2, or the `fine`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3)

    def __init__(self, fine=1e6, odds=1.0, offset=0.0):
        self.fine, self.odds, self.offset = fine, odds, offset

    def _look(self):
        self.reading = 9999 if self.np_random.random() < 0.01 else self.np_random.uniform(-1, 1)
        return np.float32([self.reading])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._look(), {}

    def step(self, action):
        reward, self.time = float(action == (self.reading > 0)), self.time + 1
        if action == 2:
            reward = -self.fine if self.np_random.random() < self.odds else 2.0
        return self._look(), reward + self.offset, False, self.time == 10, {}


READINGS = np.float32([[-0.8], [-0.3], [0.3], [0.8], [9999]])
QUICK = {"env": Gauge, "steps": 12_000, "agent.gamma": 0.9, "agent.torso.sizes": 32}
ON_POLICY = {"env": Gauge, "steps": 60_000, "agent.gamma": 0.9}


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    "settings",
    [
        QUICK | {"agent": "dqn"},
        exhaustive(QUICK | {"agent": "dqn", "env_args": {"fine": 1, "offset": 1e4}}),
        exhaustive(QUICK | {"agent": "iqn"}),
        exhaustive(ON_POLICY | {"agent": "pqn"}),
        exhaustive(ON_POLICY | {"agent": "recurrent_ppo", "agent.memory": None}),
    ],
)
def test_the_defaults_learn_small_rewards_beside_extreme_numbers(settings):
    policy, _ = trained(**settings)
    assert_array_equal(policy.predict(READINGS).actions, [0, 0, 1, 1, 1])
    if offset := settings.get("env_args", {}).get("offset"):
        assert_allclose(policy.q_values(READINGS[0]).max(), (offset + 1) / 0.1, atol=5)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimised")
def test_a_rare_fine_is_avoided_although_the_first_clip_makes_it_look_worthwhile():
    policy, _ = trained(**QUICK, agent="dqn", env_args={"odds": 0.01})
    assert 2 not in policy.predict(READINGS).actions
