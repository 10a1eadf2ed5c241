"""Ensembles with priors, against members that are trained one by one."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents
from bellmax.agents.normalization import denormalized, typical_reward
from bellmax.envs import DeviceEnv
from bellmax.policies.policy import Policy
from bellmax.training import CompiledLoop, HostLoop
from tests.agents.test_agents import KEY, SPEC, build, random_batch
from tests.helpers import assert_descends, assert_identical

pytestmark = pytest.mark.slow

MEMBERS, SCALE = 3, 2.0


def boot(shared=True, **parts):
    ensemble = agents.Bootstrap(members=MEMBERS, prior_scale=SCALE, shared=shared)
    return build(agents.BootDQN, ensemble=ensemble, optimizer=optax.sgd(1.0), **parts)


def member_q(state, params, obs, member):
    """Two plain networks of three layers."""

    def network(params):
        layers = params | jax.tree.map(lambda x: x[..., member, :], params["members"])
        x = obs
        for name in ("Dense_0", "Dense_1"):
            x = jnp.maximum(x @ layers[name]["kernel"] + layers[name]["bias"], 0)
        return x @ layers["actions"]["kernel"] + layers["actions"]["bias"]

    return network(params) + SCALE * network(state.weights.collections["priors"]["params"])


@pytest.mark.parametrize("shared", [False, True])
def test_each_member_learns_from_its_own_target_and_its_own_steps(shared):
    learner, state = boot(shared)
    assert set(state.weights.params) == {"members", *["Dense_0"] * shared}
    masks = 2 * np.random.default_rng(0).integers(2, size=(6, MEMBERS)).astype(np.float32)
    weight = np.linspace(0.2, 1, 6, dtype=np.float32)
    b = random_batch(weight=weight, extras={"member_weights": masks})

    def errors(params):
        def of(member):
            q = member_q(state, params, b.obs, member)
            slow = member_q(state, state.target_params, b.next_obs, member)
            return jax.vmap(rlax.q_learning)(q, b.action, b.reward, b.discount, slow)

        return jnp.stack([of(member) for member in range(MEMBERS)])

    def loss(params):
        return (masks.T * weight * errors(params) ** 2 / 2).mean()

    result = assert_descends(learner, state, b, loss)
    assert_allclose(result.errors, np.abs(jax.jit(errors)(state.weights.params)).mean(axis=0), 1e-5)
    assert_identical(result.state.weights.collections, state.weights.collections)


def test_one_member_acts_and_a_policy_reports_the_mean_and_the_standard_deviation():
    learner, state = boot()
    obs, weights = random_batch().obs, state.weights
    each = np.array([member_q(state, weights.params, obs, member) for member in range(MEMBERS)])
    chosen, act = np.arange(6) % MEMBERS, jax.jit(learner.act)
    best = each.argmax(axis=2)[chosen, range(6)].tolist()
    assert len(set(best)) > 1 and act(weights, obs, KEY, memory={"member": chosen}).tolist() == best
    assert [
        act(weights, obs[[n]], KEY, memory={"member": chosen[[n]]})[0] for n in range(6)
    ] == best
    policy = Policy(learner, weights)
    assert_allclose(policy.predict(obs).q_values, each.mean(axis=0), atol=1e-5)
    assert_allclose(policy.predict(obs).disagreement, each.std(axis=0), atol=1e-5)
    assert_allclose(policy.disagreement(obs[2]), each.std(axis=0)[2], atol=1e-5)
    plain, state = build(agents.DQN)
    with pytest.raises(UserError, match="no ensemble"):
        Policy(plain, state.weights).disagreement(obs[0])


def test_priors_scale_with_the_rewards_and_with_the_cost_of_exploring():
    learner, state = boot(normalize=True, normalize_returns=10)

    @jax.jit
    def typical(reward):
        obs, discount = jnp.zeros((4, 3)), jnp.full(4, 0.9)
        weights = learner.normalizer.observe(state.weights, obs, reward, discount)
        return denormalized(weights, typical_reward(weights))

    assert typical(np.float32([0, 0, 0, 0])) == 1
    assert typical(np.float32([0, 0, 0, 500])) == pytest.approx(500)
    assert typical(np.float32([-3, -3, -3, -3])) == pytest.approx(3)
    # Ten episodes of ten steps that each cost 0.01, times the share of steps that are free.
    assert typical(np.float32([0, 0, -0.01, -0.01])) == pytest.approx(10 * 0.5 * 0.1, 1e-5)
    obs = 1000 * random_batch(size=50).obs
    weights = jax.jit(learner.calibrate)(state, obs).weights
    weights = weights._replace(params=jax.tree.map(jnp.zeros_like, weights.params))
    assert np.square(Policy(learner, weights).predict(obs).disagreement).mean() == pytest.approx(
        SCALE**2, 1e-3
    )


def test_a_prior_moves_the_mean_of_any_head():
    for head in (agents.Scalar(), agents.Quantile(), agents.Categorical()):
        shifted = head.shifted(jnp.zeros((1, SPEC.num_actions, head.outputs)), 0.5)
        assert_allclose(head.mean(shifted), 0.5, 0.01)


class Telling(agents.ValueLearner):
    def act(self, weights, obs, key, *, mask=None, memory=None):
        return memory["member"]


class Tells(agents.BootDQN):
    """Its action is the number of the member that acts."""

    def bind(self, spec):
        return Telling(self, spec)


class Corridor(DeviceEnv):
    observation_space, action_space = gymnasium.spaces.Box(0, 5, ()), gymnasium.spaces.Discrete(10)

    def reset(self, key):
        return 0.0

    def step(self, state, action, key):
        return state + 1, 0.0, state == 4

    def observe(self, state):
        return state


@pytest.mark.parametrize("loop", [HostLoop, CompiledLoop])
def test_one_member_acts_for_a_whole_episode_and_masks_are_drawn_once(loop):
    settings = {"num_envs": 2, "warmup_steps": 900, "agent.replay.capacity_steps": 600}
    kind = "host" if loop is HostLoop else "compiled"
    config = bellmax.configure(agent=Tells(), env=Corridor, loop=kind, settings=settings)
    with loop(config) as running:
        running.advance(600)
        if loop is HostLoop:
            batch = running.replay.get(running.replay.slots())
            action, masks = batch.action, batch.extras["member_weights"]
        else:
            _, action, *_, masks = running.tables["replay"].read_rows(range(300))
    members, masks = action.reshape(60, 5, 2), masks.reshape(600, 10)
    assert (members == members[:, :1]).all() and set(members.ravel()) == set(range(10))
    assert (members[:, 0, 0] == members[:, 0, 1]).mean() < 0.3
    assert set(masks.ravel()) == {0, 2} and masks.mean() == pytest.approx(1, abs=0.05)
    assert len(np.unique(masks, axis=0)) > 400


@pytest.mark.exhaustive
def test_bootdqn_solves_deep_sea(optimised):
    """Random actions reach it once in 4,096 episodes."""
    settings = {"preset": "bootdqn/default", "episodes": 700, "eval_episodes": 1}
    run = bellmax.train(env="bsuite/deep_sea/1", out="run", settings=settings, progress=False)
    assert run.summary["evaluation"]["mean_return"] == pytest.approx(0.99)
