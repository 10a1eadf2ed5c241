"""Defaults that do not depend on the units of a task, and returns that exploring does not bias."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.agents.normalization import RewardStatistics
from bellmax.envs.device.classic import CartPole
from bellmax.networks import Scaler
from bellmax.networks.inputs import widen
from bellmax.training import CompiledLoop, HostLoop
from tests import tasks
from tests.agents import exhaustive
from tests.agents.test_known_answers import CHAIN, learn, values
from tests.helpers import vector_spec

RATE = "agent.optimizer.learning_rate"
SMALL = {"steps": 320, "agent.torso.sizes": 8}
REPLAYING = SMALL | {"warmup_steps": 64, "batch_size": 8, "agent.target.period_steps": 50}
ROLLING = SMALL | {"num_envs": 4, "agent.segment_steps": 8}


class Rescaled(CartPole):
    def __init__(self, factor: float = 1.0, zoom: float = 1.0):
        super().__init__()
        self.factor, self.zoom = factor, zoom

    def step(self, state, action, key):
        state, reward, terminated = super().step(state, action, key)
        return state, reward * self.factor, terminated

    def observe(self, state):
        return super().observe(state) * self.zoom


class Arms(gymnasium.Env):
    """Action 1 pays 1 if the last feature is positive, and action 0 otherwise."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, level: float = 7.0, size: float = 0.0):
        self.level, self.size, self.episodes = level, size, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.cue = self.size * self.np_random.choice([-1, 1]) * (self.episodes > 200)
        return np.float32([self.level, self.cue]), {}

    def step(self, action):
        return np.zeros(2, np.float32), float(action == (self.cue > 0)), True, False, {}


def trained(**settings):
    config = bellmax.configure(settings=settings)
    with (CompiledLoop if config.loop == "compiled" else HostLoop)(config) as loop:
        loop.advance(config.steps)
        return bellmax.Policy(loop.learner, loop.state.weights), loop.drain()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        REPLAYING | {"agent": "qrdqn"},
        exhaustive(REPLAYING | {"agent": "c51"}),
        exhaustive(ROLLING | {"agent": "pqn", "loop": "compiled"}),
        exhaustive(
            ROLLING | {"agent": "recurrent_ppo", "agent.memory.size": 4, "agent.dense_size": 4}
        ),
    ],
    ids=lambda settings: settings["agent"],
)
def test_other_units_give_the_same_network_and_values_in_those_units(settings):
    factor, obs = 2.0**12, np.float32([0.1, 0.2, 0, -0.3])  # A power of two scales exactly.
    # A policy gradient acts on raw observations until its first update.
    zoom = 1 if settings["agent"] == "recurrent_ppo" else 1 / factor
    plain, plain_log = trained(**settings, env=Rescaled)
    scaled, scaled_log = trained(
        **settings, env=Rescaled, env_args={"factor": factor, "zoom": zoom}
    )
    assert_close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(assert_close, scaled.weights.params, plain.weights.params)
    if "q" in plain_log:
        assert_close(scaled.q_values(obs * zoom) / factor, plain.q_values(obs))
        assert_close(scaled.scores(obs * zoom), scaled.q_values(obs * zoom))
        assert_close(scaled_log["q"] / factor, plain_log["q"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [agents.DQN, exhaustive(agents.C51)])
@pytest.mark.usefixtures("optimised")
def test_reward_normalization_learns_a_chain_that_pays_thousands(kind):
    def env():
        return gymnasium.wrappers.TransformReward(tasks.chain(), lambda reward: 1000 * reward)

    policy = learn(env, kind, normalize_returns=10)
    assert_allclose(values(policy, 4), 1000 * np.array(CHAIN), atol=15)


def test_the_statistics_are_plain_means_until_their_window_is_full():
    rng, statistics = np.random.default_rng(0), RewardStatistics(*jnp.zeros(6))
    reward, discount = rng.normal(size=30), 0.9 * (rng.random(30) < 0.8)
    for part in np.split(np.arange(30), [4, 20]):
        statistics = statistics.add(jnp.array(reward[part]), jnp.array(discount[part]), None)
    mean = np.abs(reward).mean() / (1 - discount).mean()
    deviation = np.sqrt(np.square(reward).mean() / (1 - discount**2).mean())
    assert_allclose(statistics.return_bound(), 2 * mean + 3 * deviation, 1e-5)


def test_the_bound_covers_a_rare_prize():
    statistics = RewardStatistics(*jnp.zeros(6))
    statistics = statistics.add(jnp.zeros(10_000).at[0].set(5), jnp.full(10_000, 0.9), None)
    assert 5 < statistics.return_bound() < 10


BANDIT = {"agent": "dqn", "env": Arms, "steps": 2_000, "warmup_steps": 100, "steps_per_update": 2}
BANDIT |= {"agent.torso.sizes": 32, RATE: 0.02, "batch_size": 16}


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("level", [0.0, 7.0])
def test_a_constant_observation_does_not_kill_the_network(level):
    policy, _ = trained(**BANDIT, env_args={"level": level})
    assert_allclose(policy.q_values(np.float32([level, 0])), [1, 0], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e-5, exhaustive(1e5)])
def test_a_feature_that_begins_to_vary_is_learned(size):
    policy, _ = trained(**BANDIT, env_args={"size": size})
    q = policy.predict(np.float32([[7, -size], [7, size]])).q_values
    assert_allclose(q, np.eye(2), atol=0.05)


def test_only_features_that_leave_their_range_are_rescaled():
    first = jnp.array([[-1.0, -1, 5, 5], [1, 1, 5, 5]])
    scaler = Scaler.fit(vector_spec(4), first)
    later = jnp.array([[2.0, 600, 5, 5.5], [0, 0, jnp.nan, 5]])
    wider, seen = jax.jit(widen)(scaler, first, later)
    assert_allclose(wider.apply(later, 0)[0], [2, 6, 0, 3], 1e-6)
    assert_allclose(seen, [[-1, -1, 5, 5], [2, 600, 5, 5.5]])


@pytest.mark.slow
def test_switching_to_one_step_returns_reaches_the_optimal_values_under_random_actions():
    assert abs(values(learn(tasks.chain, n_step=3), 4) - CHAIN).max() > 0.1
    policy = learn(tasks.chain, n_step=3, n_step_stop_steps="40%")
    assert_allclose(values(policy, 4), CHAIN, atol=0.01)


@pytest.mark.slow
def test_cut_traces_reach_the_optimal_values_under_random_actions():
    settings = {"agent.gamma": 0.9, "agent.trace_lambda": 1, "agent.normalize_returns": 5}
    settings |= {"agent.torso.sizes": 16, RATE: 0.02, "agent.segment_steps": 8}
    policy, _ = trained(agent="pqn", env=tasks.chain, epsilon=1, steps=40_000, **settings)
    assert_allclose(values(policy, 4), CHAIN, atol=0.015)


@pytest.mark.parametrize(
    ("given", "bound", "stop"),
    [
        ({}, 100, "50%"),
        ({"agent.reward_scale": 0.1}, None, "50%"),
        ({"agent.head.high": 5000}, None, "50%"),
        ({"agent.head": agents.Categorical(high=5000)}, None, "50%"),
        ({"agent.head.high": 50, "agent.normalize_returns": 30}, 30, "50%"),
        ({"agent.n_step": 5}, 100, None),
    ],
)
def test_a_setting_in_the_tasks_own_units_keeps_its_meaning(given, bound, stop):
    agent = bellmax.configure(agent="c51", env=tasks.chain, settings=given).agent
    assert agent.normalize_returns == bound
    assert (agent.n_step_stop_steps and str(agent.n_step_stop_steps)) == stop
