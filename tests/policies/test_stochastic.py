"""Evaluation with `eval_stochastic`, which samples actions as training does."""

import gymnasium
import numpy as np
import pytest

import bellmax


class Count(gymnasium.Env):
    """It pays 1 for each of 50 steps in which action 1 is taken. Action 2 is never allowed."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0])}

    def step(self, action):
        assert action < 2
        self.time += 1
        info = {"action_mask": np.array([1, 1, 0])}
        return np.ones(1, np.float32), float(action), self.time == 50, False, info


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"agent": "dqn", "agent.noise": 100}, marks=pytest.mark.exhaustive),
        {"agent": "recurrent_ac", "num_envs": 1},
    ],
    ids=["noise", "sampling"],
)
def test_an_untrained_agent_takes_both_actions_only_if_it_is_stochastic(settings):
    run = bellmax.train(env=Count, steps=2, eval_episodes=0, out="run", settings=settings)
    greedy, sampled = (
        bellmax.evaluate(run, episodes=4, settings={"eval_stochastic": flag})
        for flag in (False, True)
    )
    assert 15 < sampled["mean_return"] < 35 and sampled["std_return"] > 0
    assert greedy["std_return"] == 0
