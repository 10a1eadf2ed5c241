"""Auxiliary losses, against the same loss written out."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents
from bellmax.networks import MLP
from bellmax.replay import Batch, Transition
from tests.agents import exhaustive
from tests.helpers import assert_descends, vector_spec

KEY = jax.random.key(0)
OBS = np.random.default_rng(0).normal(size=(2, 6, 3)).astype(np.float32)
REWARD = np.float32([1, 0, 2, -1, 0, 1])
BATCH = Batch(OBS[0], np.arange(6) % 2, REWARD, np.zeros(6, np.float32), OBS[1])


class NextFeatures(agents.Auxiliary):
    def loss(self, features, batch, encoder):
        error = nn.Dense(features.shape[1], name="guess")(features) - encoder.target(batch.next_obs)
        return (error**2).sum(axis=1), {"size": jnp.abs(features)}


def dense(params, x):
    return x @ params["kernel"] + params["bias"]


@pytest.mark.slow
def test_an_auxiliary_loss_trains_the_torso_and_its_own_layers_but_sets_no_priority():
    parts = {"torso": MLP(sizes=[4], activation="tanh"), "optimizer": optax.sgd(1.0)}
    agent = agents.DQN(auxiliary=NextFeatures(weight=0.3), head=agents.Scalar(kappa=None), **parts)
    learner = agent.build(vector_spec(), run_steps=9)
    state, other = (jax.jit(learner.init)(key) for key in (KEY, jax.random.key(1)))
    state = state._replace(target_params=other.weights.params)
    batch = BATCH._replace(weight=np.linspace(0.2, 1, 6, dtype=np.float32))

    def terms(params):
        features = jnp.tanh(dense(params["Dense_0"], OBS[0]))
        target = jnp.tanh(dense(other.weights.params["Dense_0"], OBS[1]))
        error = REWARD - dense(params["actions"], features)[np.arange(6), batch.action]
        guess = dense(params["auxiliary"]["guess"], features)
        return error, ((guess - target) ** 2).sum(axis=1), features

    def loss(params):
        error, auxiliary, _ = terms(params)
        return (batch.weight * (error**2 / 2 + 0.3 * auxiliary)).mean()

    result = assert_descends(learner, state, batch, loss)
    error, auxiliary, features = terms(state.weights.params)
    assert_allclose(result.errors, error, atol=1e-6)
    assert_allclose(result.metrics["auxiliary/loss"], (batch.weight * auxiliary).mean(), 1e-5)
    assert_allclose(result.metrics["auxiliary/size"], np.abs(features).mean(), 1e-5)


class Audit(agents.Auxiliary):
    """Measures what it is given, and keeps statistics of its own."""

    sequence_steps = 2

    def loss(self, features, batch, encoder):
        sequence = batch.sequence
        nn.BatchNorm(use_running_average=False, momentum=0.5)(batch.reward[:, None])
        metrics = {
            "mismatch": jnp.abs(encoder.online(sequence.obs)[:, 0] - features).max(),
            "unpacked": jnp.abs(encoder.structure(batch.obs) - batch.obs),
            "rewards": sequence.reward.sum(axis=1),
            "successors": sequence.next_valid.sum(axis=1),
        }
        return (features**2).mean(axis=1), metrics


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (agents.PQN, {"epochs": 1, "minibatches": 2}),
        (agents.RecurrentAC, {"memory": agents.GRUMemory(size=4)}),
    ],
)
def test_sequences_from_a_rollout_stop_with_their_episodes(kind, own):
    agent = kind(auxiliary=Audit(), torso=MLP(sizes=[4]), reward_clip=None, **own)
    learner = agent.build(vector_spec(), run_steps=9)
    obs, next_obs = OBS.reshape(2, 3, 2, 3)
    terminated, truncated = np.zeros((2, 3, 2), bool)
    terminated[0, 0] = truncated[1, 1] = True
    reward = np.float32([[1, 10], [2, 20], [3, 30]])
    steps = Transition(obs, np.zeros((3, 2), int), reward, next_obs, terminated, truncated)
    rollout = agents.Rollout(steps, learner.initial_memory(2), learner.initial_carry(2))
    result = jax.jit(lambda: learner.update(learner.init(KEY), rollout, KEY, 1))()
    assert result.metrics["auxiliary/mismatch"] < 1e-6 and result.metrics["auxiliary/unpacked"] == 0
    assert result.metrics["auxiliary/rewards"] == pytest.approx((1 + 5 + 3 + 30 + 20 + 30) / 6)
    assert result.metrics["auxiliary/successors"] == pytest.approx((0 + 2 + 1 + 2 + 1 + 1) / 6)
    if kind is agents.RecurrentAC:
        statistics = result.state.weights.collections["auxiliary"]["batch_stats"]["BatchNorm_0"]
        assert_allclose(statistics["mean"], reward.mean() / 2)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["host", exhaustive("compiled"), exhaustive("offline")])
def test_the_example_loss_decreases_in_every_loop(loop):
    settings = {"agent.auxiliary": "examples.auxiliary:SelfPredictive", "agent.torso.sizes": (8, 8)}
    settings |= {"log_steps": 160, "eval_episodes": 0, "batch_size": 8}
    budget, own = "steps", {"agent": "dqn", "env": "CartPole-v1", "loop": loop, "warmup_steps": 32}
    if loop == "offline":
        data = bellmax.collect(env="CartPole-v1", steps=200, out="data", progress=False)
        budget, own = "updates", {"agent": "bc", "data": data}

    first, *_, last = bellmax.train(settings=settings | own | {budget: 640}, progress=False).metrics
    assert last["auxiliary/loss"] < 0.7 * first["auxiliary/loss"]


class Forgetful(agents.Auxiliary):
    def loss(self, features, batch, encoder):
        return batch.sequence.reward[:, 0]


class Averaged(agents.Auxiliary):
    def loss(self, features, batch, encoder):
        return features.mean()


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (agents.DQN(auxiliary=Averaged()), "a loss for each step"),
        (agents.DQN(auxiliary=Forgetful()), "until the class sets sequence_steps"),
        (agents.RecurrentPPO(auxiliary=NextFeatures()), "no layer for"),
    ],
)
def test_an_auxiliary_loss_that_cannot_work_is_refused(agent, words):
    learner = agent.build(vector_spec(), run_steps=9)
    with pytest.raises(UserError, match=words):
        jax.eval_shape(lambda: learner.update(learner.init(KEY), BATCH, KEY, 1))


def test_an_agent_that_calls_no_hooks_refuses_an_auxiliary_loss():
    with pytest.raises(UserError, match=r"--agent\.auxiliary is not used with"):
        given = {"agent.auxiliary": NextFeatures}
        bellmax.configure(agent="examples.agent:Residual", env="CartPole-v1", settings=given)
