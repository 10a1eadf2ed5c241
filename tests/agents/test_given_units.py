"""Whatever a user gives in units of reward is in the user's own units."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents
from bellmax.agents.normalization import REWARDS
from bellmax.agents.parts.heads import Target
from bellmax.replay import Batch
from bellmax.settings import override
from tests.agents.test_normalization import trained
from tests.helpers import vector_spec

OMEGA = "agent.backup.omega"


class TwoLevers(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action == 0), False, False, {}


def listed(agent="mellowmax", **settings):
    config = bellmax.configure(agent=agent, env=TwoLevers, settings=settings)
    return config.agent.names_in_reward_units()


def test_only_what_the_user_gives_is_converted():
    assert listed() == set()
    assert listed(**{OMEGA: 100}) == {"backup.omega"}
    assert listed(**{"agent.backup": agents.Mellowmax()}) == {"backup.omega"}
    assert listed(**{OMEGA: 1, "agent.reward_scale": 0.1}) == set()
    assert listed(**{OMEGA: 1, "agent.in_reward_units": ""}) == set()
    assert listed(agents.DQN(normalize_returns=10, head=agents.Scalar(kappa=3))) == {"head.kappa"}
    with pytest.raises(UserError, match=r"backup.omga, which is not a hyperparameter"):
        listed(**{"agent.in_reward_units": "backup.omga"})


def test_an_alpha_is_converted_by_the_reward_scale_that_was_fitted_to_the_data():
    data = bellmax.collect(env="CartPole-v1", steps=200, out="data", progress=False)
    settings = {"agent.regularizer.alpha": 2}
    agent = bellmax.configure(agent="cql", data=data, settings=settings).agent
    assert agent.reward_scale != 1 and agent.names_in_reward_units() == {"regularizer.alpha"}


@pytest.mark.parametrize(
    ("changes", "power"),
    [
        ({"head.kappa": 0.3}, 2),
        ({"head.kappa": None, "demo_margin": 0.7}, None),
        ({"head.kappa": None, "regularizer": "cql", "regularizer.alpha": 2}, 2),
        ({"head": "quantile", "head.kappa": 0.3, "regularizer": "cql", "regularizer.alpha": 2}, 1),
    ],
)
def test_the_loss_on_normalized_rewards_is_the_loss_on_the_users_rewards(changes, power):
    names, rng = (
        [name for name in changes if "." in name or "margin" in name],
        np.random.default_rng(0),
    )
    agent = override(agents.DQN(normalize_returns=10, in_reward_units=tuple(names)), changes)
    learner = agent.build(vector_spec(), run_steps=10)
    outputs, outcomes = rng.normal(size=(4, 2, agent.head.outputs)), rng.normal(size=(4, 1))
    zeros = jnp.zeros(4, int)
    batch = Batch(None, zeros, None, None, None)._replace(is_demo=zeros == 0)

    def loss(unit):
        weights = agents.Weights({}, None, {REWARDS: {"unit": jnp.float32(unit)}})
        target = Target.certain(jnp.asarray(outcomes / unit))
        losses, _, metrics = learner.loss(weights, batch, target, jnp.asarray(outputs / unit), None)
        return losses * unit**power if power else metrics["margin_loss"] * unit

    assert_allclose(jax.jit(loss)(0.02), loss(1), 1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_mellowmax_learns_the_values_of_the_users_omega():
    settings = {OMEGA: 1, "agent.gamma": 0.5, "agent.n_step": 1, "agent.torso.sizes": 16}
    settings |= {"agent.optimizer.learning_rate": 0.03}
    policy, _ = trained(agent="mellowmax", env=TwoLevers, steps=6_000, **settings)
    later = 0.5 * np.log((np.e + 1) / 2) / (1 - 0.5)
    assert_allclose(policy.q_values(0), [1 + later, later], atol=0.02)


def test_removing_the_noise_that_explored_turns_on_epsilon_greedy():
    config = bellmax.configure(agent="rainbow", env=TwoLevers, settings={"agent.noise": "none"})
    assert isinstance(config.agent.explore, agents.EpsilonGreedy)
