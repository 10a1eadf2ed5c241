"""The updates of the actor-critics and of PQN, against RLax and against their own acting."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.envs.spaces import spec_of
from bellmax.networks import MLP
from bellmax.replay import Transition
from tests.agents import exhaustive
from tests.helpers import assert_descends, assert_identical, vector_spec

KEY = jax.random.key(0)
SPEC = vector_spec(3, actions=4, masked=True)
T, E = 7, 2
SMALL = {"memory": agents.GRUMemory(size=5), "dense_size": 6, "gamma": 0.9, "trace_lambda": 0.5}


def random_steps():
    """Each environment has one termination and one truncation."""
    rng = np.random.default_rng(0)
    obs, final = np.float32(rng.normal(size=(2, T + 1, E, 3)))
    ends, cuts = np.zeros((2, T, E), bool)
    ends[1, 0] = ends[6, 1] = cuts[4, 0] = cuts[2, 1] = True
    mask = np.tile([True, True, False, True], (T, E, 1))
    next_obs = np.where((ends | cuts)[..., None], final[1:], obs[1:])
    reward, action = np.float32(2 * rng.normal(size=(T, E))), rng.choice([0, 1, 3], (T, E))
    return Transition(obs[:-1], action, reward, next_obs, ends, cuts, None, mask, mask)


def build(kind, **parts):
    """A learner with large random weights, and a rollout with starting states."""
    learner, rng = kind(**parts).build(SPEC, run_steps=100), np.random.default_rng(1)
    state = jax.jit(learner.init)(KEY)
    blank = state.weights, learner.initial_memory(E), learner.initial_carry(E)
    weights, *starts = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 2), blank)
    return learner, state._replace(weights=weights), agents.Rollout(random_steps(), *starts)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{}, {"shared": True, "torso": MLP(sizes=[4])}], ids=str)
def test_acting_and_training_give_the_same_logits_across_episode_ends(parts):
    learner, state, rollout = build(agents.RecurrentAC, **SMALL, **parts, epsilon=0.1)
    seen, memory, actor = rollout.steps, rollout.memory, learner.actor_weights(state)
    trained = jax.jit(learner.unroll)(state.weights, rollout).logits
    observe, logits = jax.jit(learner.observe), jax.jit(learner.logits)
    for t in range(T):
        memory = observe(actor, seen.obs[t], memory)
        assert_allclose(
            logits(actor, seen.obs[t], mask=seen.mask[t], memory=memory), trained[t], 1e-4
        )
        memory = learner.forget(memory, seen.terminated[t] | seen.truncated[t])
    assert not memory[1].any() and memory[0].all()


@pytest.mark.slow
@pytest.mark.parametrize("ppo", [exhaustive(False), True])
def test_the_actor_critic_agrees_with_rlax(ppo):
    parts = SMALL | {"negative_scale": 0.5, "epsilon": 0.1, "optimizer": optax.sgd(1.0)}
    parts |= {"entropy": agents.ConstantEntropy(weight=0.3)}
    kind, passes = (
        (agents.RecurrentPPO, {"epochs": 1, "minibatches": 1}) if ppo else (agents.RecurrentAC, {})
    )
    learner, state, rollout = build(kind, **parts, **passes)
    rollout = rollout._replace(log_prob=np.full((T, E), -1, np.float32))
    seen, unroll = rollout.steps, jax.jit(learner.unroll)

    def value_after(t):
        """The critic's value had the episode gone on to the true successor of step t."""
        longer = jax.tree.map(lambda x: np.concatenate([x, x[:1]]), seen)
        longer.obs[t + 1], longer.terminated[t], longer.truncated[t] = seen.next_obs[t], 0, 0
        return unroll(state.weights, rollout._replace(steps=longer)).values[t + 1]

    reward = seen.reward.clip(-2, 2) * np.where(seen.reward < 0, 0.5, 1)
    next_values = np.array([value_after(t) for t in range(T)])
    returns = jax.vmap(rlax.lambda_returns, 1, 1)(
        reward, 0.9 * ~seen.terminated, next_values, 0.5 * ~seen.truncated
    ).ravel()

    def loss(params):
        now = unroll(state.weights._replace(params=params), rollout)
        logits, action = now.logits.reshape(-1, 4)[:, [0, 1, 3]], np.minimum(seen.action.ravel(), 2)
        advantage, ones = returns - now.values.ravel(), np.ones(T * E)
        actor = rlax.policy_gradient_loss(logits, action, advantage, ones)
        if ppo:
            ratio = jnp.exp(logits[np.arange(T * E), action] + 1)
            actor = rlax.clipped_surrogate_pg_loss(ratio, advantage, 0.2)
        return rlax.l2_loss(advantage).mean() + actor + 0.3 * rlax.entropy_loss(logits, ones)

    result = assert_descends(learner, state, rollout, loss)
    critic = unroll(state.weights, rollout).critic.outputs[-1]
    assert_allclose(result.carry, critic * np.array([[1], [0]]), atol=1e-6)


@pytest.mark.slow
def test_pqn_agrees_with_rlax():
    parts = {"gamma": 0.9, "epochs": 1, "minibatches": 1, "optimizer": optax.sgd(1.0)}
    learner, state, rollout = build(agents.PQN, torso=MLP(sizes=[5], layer_norm=True), **parts)
    seen = rollout.steps

    def loss(params):
        q = jax.vmap(learner.q_values, (None, 0))
        now, after = (
            q(state.weights._replace(params=params), x) for x in (seen.obs, seen.next_obs)
        )
        errors = jax.vmap(rlax.q_lambda, 1)(
            *(now, seen.action, seen.reward, 0.9 * ~seen.terminated),
            *(after[..., [0, 1, 3]].repeat(np.array([2, 1, 1]), -1), 0.65 * ~seen.truncated),
        )
        return rlax.l2_loss(errors).mean()

    assert_descends(learner, state, rollout, loss)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [agents.PQN, exhaustive(agents.RecurrentPPO)])
def test_each_epoch_takes_every_step_once(kind):
    """With a tiny rate, minibatches add up to the gradient of the whole, once per epoch."""
    sizes = {"torso": MLP(sizes=[4])} if kind is agents.PQN else SMALL
    changes = []
    for rate, epochs, minibatches in ((6e-4, 1, 1), (1e-4, 3, 5)):  # Five is lowered to two.
        learner, state, rollout = build(
            kind, **sizes, optimizer=optax.sgd(rate), epochs=epochs, minibatches=minibatches
        )
        after = jax.jit(learner.update)(state, rollout, KEY, 1).state.weights
        changes.append(optax.tree.sub(after, state.weights))
    assert optax.tree.norm(optax.tree.sub(*changes)) < 0.02 * optax.tree.norm(changes[0])


def test_the_actors_weights_can_be_taken_out_and_put_back():
    learner, trained, _ = build(agents.RecurrentAC, **SMALL)
    fresh = jax.jit(learner.init)(KEY)
    mixed = learner.with_actor_weights(fresh, learner.actor_weights(trained)).weights.params
    assert_identical(mixed["actor"], trained.weights.params["actor"])
    assert_identical(mixed["critic"], fresh.weights.params["critic"])


def test_a_scheduled_entropy_weight():
    line = agents.ScheduledEntropy(weight=0.5, final_weight=0.1, decay_steps=100)
    assert_allclose([line.current(None, steps) for steps in (0, 25, 500)], [0.5, 0.4, 0.1], 1e-6)


def test_the_categories_of_the_novelty_bonus():
    pair = spec_of(spaces.MultiDiscrete([3, 4], start=[1, 1]), spaces.Discrete(2))
    discrete = agents.DiscreteNovelty()
    assert (discrete.count(pair), *discrete.categorize(pair, pair.pack([3, 2])[None], None)) == (
        12,
        9,
    )
    one_hot, obs = agents.OneHotNovelty(start=1, stop=3), np.float32([[9, 0, 1], [9, 1, 0]])
    assert (one_hot.count(SPEC), *one_hot.categorize(SPEC, obs, None)) == (2, 1, 0)
    far = np.float32(np.random.default_rng(0).normal(size=(2000, 3)) * 50)
    first, nearby = (agents.HashNovelty().categorize(SPEC, x, None) for x in (far, far + 1e-3))
    assert (first == nearby).mean() > 0.98 and len(np.unique(first)) > 250
    for part in (discrete, agents.OneHotNovelty(stop=4)):
        with pytest.raises(bellmax.UserError, match="novelty=hash"):
            part.count(SPEC)
