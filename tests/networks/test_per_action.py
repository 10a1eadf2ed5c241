"""A user's module that gives a row for each action."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from tests.helpers import vector_spec

KEY, SPEC = jax.random.key(0), vector_spec(size=6, actions=3)
OBS = np.random.default_rng(0).normal(size=(4, 3, 2)).astype(np.float32)  # Three items.


class ItemFeatures(nn.Module):
    gives = "action_features"

    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(5)(obs.reshape(len(obs), -1, 2)))


class ItemValues(nn.Module):
    gives = "action_outputs"

    @nn.compact
    def __call__(self, obs):
        scale = self.param("scale", nn.initializers.ones, ())
        return scale * obs.reshape(len(obs), -1, 2).sum(axis=-1)


def scores_of(agent, obs, spec=SPEC):
    learner = agent.build(spec, run_steps=10)
    return jax.jit(lambda obs: learner.scores(learner.init(KEY).weights, obs))(obs.reshape(4, 6))


@pytest.mark.parametrize(
    "agent",
    [
        agents.IQN(torso=ItemFeatures, dueling=True),
        agents.C51(torso=ItemFeatures),
        agents.PQN(torso=ItemFeatures),
        agents.RecurrentPPO(torso=ItemFeatures, memory=None),
    ],
    ids=lambda agent: agent.choice_name,
)
def test_reordering_the_items_reorders_their_scores(agent):
    order, scores = [2, 0, 1], scores_of(agent, OBS)
    assert jnp.ptp(scores, axis=1).min() > 0
    assert_allclose(scores_of(agent, OBS[:, order]), scores[:, order], atol=1e-6)


@pytest.mark.parametrize(
    "agent", [agents.DQN(torso=ItemValues), agents.RecurrentAC(torso=ItemValues, memory=None)]
)
def test_a_module_can_give_the_action_outputs_itself(agent):
    assert_allclose(scores_of(agent, OBS), OBS.sum(axis=-1), atol=1e-6)


class TwoArrays(ItemValues):
    def __call__(self, obs):
        return obs[:, :3], obs


class NoBatchAxis(ItemValues):
    def __call__(self, obs):
        return obs[0, :3]


@pytest.mark.parametrize(
    ("agent", "spec", "message"),
    [
        (agents.DQN(torso=TwoArrays), SPEC, r"\[B, A, F\], and gave a tuple"),
        (agents.DQN(torso=NoBatchAxis), SPEC, r"\[B, A, F\], and gave the shape \(3,\)"),
        (agents.DQN(torso=ItemFeatures), vector_spec(6, 2), r"\[B, 2, F\], with a row for each"),
        (agents.QRDQN(torso=ItemValues), SPEC, "needs 32 output"),
        (agents.IQN(torso=ItemValues), SPEC, "leaves no layer"),
        (agents.R2D2(torso=ItemFeatures), SPEC, "--agent.memory=none"),
    ],
)
def test_rows_that_do_not_fit_the_agent_are_refused(agent, spec, message):
    with pytest.raises(bellmax.UserError, match=message):
        scores_of(agent, OBS, spec)
