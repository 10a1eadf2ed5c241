"""The defaults for large action spaces: interactions between dimensions, and the split head."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

from bellmax import agents
from tests import tasks
from tests.agents import exhaustive
from tests.agents.test_known_answers import CHAIN, learn, values
from tests.agents.test_normalization import trained

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


class Pairs(gymnasium.Env):
    """The pair (0, 0) pays most, but each dimension alone suggests the choice 10."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([11, 11])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0 if max(action) == 0 else 0.05 * max(action), True, False, {}


class RandomEnds(Pairs):
    """Three dials pay for being high, and no action affects when the episode ends."""

    observation_space, action_space = spaces.Box(0, 1, (8,)), spaces.MultiDiscrete([5] * 3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(8, np.float32), {}

    def step(self, action):
        ends = bool(self.np_random.random() < 0.25)
        return self.np_random.random(8, np.float32), 1 + sum(action) / 10, ends, False, {}


def test_the_best_combination_is_found_although_no_sum_of_dimensions_ranks_it_first():
    settings = {"agent.torso.sizes": 32, "agent.optimizer.learning_rate": 0.01}
    policy, _ = trained(agent="dqn", env=Pairs, steps=6_000, epsilon=1, **settings)
    assert_array_equal(policy.act(0), [0, 0])


@pytest.mark.parametrize("parts", [{}, exhaustive({"double": True, "dueling": True})])
def test_the_split_head_keeps_real_effects_on_the_future(parts):
    policy = learn(tasks.chain, head=agents.Split(kappa=None), **parts)
    assert_allclose(values(policy, 4), CHAIN, atol=0.03)


@pytest.mark.exhaustive
def test_the_split_head_drops_effects_that_are_only_noise():
    policy, log = trained(agent="dqn", env=RandomEnds, steps=30_000)
    actions = policy.predict(np.random.default_rng(0).random((200, 8), np.float32)).actions
    assert log["split/slope"] < 0.2 and np.mean(actions) > 3.8
