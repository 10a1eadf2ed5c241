import dataclasses
import itertools

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
import scipy.special
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents, losses
from bellmax.agents.value import microbatches
from bellmax.networks import MLP
from bellmax.replay import Batch
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.helpers import assert_descends, assert_identical, vector_spec

KEY = jax.random.key(0)
SPEC = vector_spec(3, actions=4)


def random_batch(spec=SPEC, size=6, **changes):
    rng = np.random.default_rng(0)
    obs, next_obs = (3 * rng.random((2, size, *spec.obs_shape))).astype(spec.obs_dtype)
    action = rng.integers(spec.num_actions, size=size, dtype=np.int32)
    discount = np.float32(np.arange(size) % 3 > 0) * 0.9
    reward = rng.normal(size=size).astype(np.float32)
    return Batch(obs, action, reward, discount, next_obs)._replace(**changes)


def build(kind, spec=SPEC, **parts):
    """A learner whose target network differs from its online one."""
    learner = kind(**{"torso": MLP(sizes=[8, 8])} | parts).build(spec, run_steps=100)
    init = jax.jit(learner.init)
    state = init(KEY)
    if state.target_params:
        state = state._replace(target_params=init(jax.random.key(1)).weights.params)
    return learner, state


def outputs(learner, params, obs, levels=None):
    embedding = None if levels is None else losses.cosine_embedding(levels)
    return learner.network.apply(agents.Weights(params, None), obs, embedding).outputs


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
def test_dqn_agrees_with_rlax(double):
    learner, state = build(agents.DQN, double=double, optimizer=optax.sgd(1.0))
    b = random_batch(weight=np.linspace(0.2, 1, 6, dtype=np.float32))

    def loss(params):
        q, slow = (
            outputs(learner, params, b.obs),
            outputs(learner, state.target_params, b.next_obs),
        )
        chooser = outputs(learner, params, b.next_obs) if double else slow
        errors = jax.vmap(rlax.double_q_learning)(
            q[..., 0], b.action, b.reward, b.discount, slow[..., 0], chooser[..., 0]
        )
        return (b.weight * rlax.huber_loss(errors)).mean()

    assert_descends(learner, state, b, loss)


class FixedLevels(agents.Implicit):
    def levels(self, role, batch_size, key):
        return super().levels(role, batch_size, None)


@pytest.mark.slow
@pytest.mark.parametrize("implicit", [False, True])
def test_quantile_agents_agree_with_rlax(implicit):
    head = FixedLevels(prediction_samples=5, target_samples=7, score_samples=3)
    head = head if implicit else agents.Quantile(num_quantiles=5)
    learner, state = build(agents.QRDQN, head=head, optimizer=optax.sgd(1.0))
    b = random_batch()

    def z(params, obs, count):
        levels = jnp.tile(losses.quantile_levels(count), (6, 1)) if implicit else None
        return outputs(learner, params, obs, levels).swapaxes(1, 2)

    def loss(params):
        return jax.vmap(rlax.quantile_q_learning, (0, None, 0, 0, 0, 0, 0, None))(
            *(z(params, b.obs, 5), losses.quantile_levels(5), b.action, b.reward, b.discount),
            *(z(state.target_params, b.next_obs, 3), z(state.target_params, b.next_obs, 7), 1.0),
        ).mean()

    assert_descends(learner, state, b, loss)


@pytest.mark.parametrize("double", [False, True])
def test_c51_agrees_with_rlax(double):
    head = agents.Categorical(num_atoms=7, low=-1, high=2)
    learner, state = build(agents.C51, head=head, double=double, optimizer=optax.sgd(1.0))
    b, atoms = random_batch(), np.linspace(-1, 2, 7, dtype=np.float32)

    def loss(params):
        slow = outputs(learner, state.target_params, b.next_obs)
        chooser = outputs(learner, params, b.next_obs) if double else slow
        return jax.vmap(rlax.categorical_double_q_learning, (None, 0, 0, 0, 0, None, 0, 0))(
            *(atoms, outputs(learner, params, b.obs), b.action, b.reward, b.discount),
            *(atoms, slow, jax.nn.softmax(chooser) @ atoms),
        ).mean()

    assert_descends(learner, state, b, loss)


@pytest.mark.slow
@pytest.mark.parametrize("backup", ["greedy", "mellowmax", "munchausen"])
@pytest.mark.parametrize(
    "head",
    [
        agents.Scalar(),
        agents.Categorical(num_atoms=41, low=-20, high=20),
        agents.Quantile(num_quantiles=5),
        FixedLevels(target_samples=4, score_samples=4),
    ],
    ids=lambda head: type(head).__name__,
)
def test_the_mean_of_each_target_is_the_papers_scalar_target(head, backup):
    learner, state = build(agents.ValueAgent, head=head, backup=backup)
    b = random_batch()
    b = b._replace(discount=b.discount / 2)  # Nothing falls beyond the atoms.
    slow = state.weights._replace(params=state.target_params)

    def compute():
        target = learner.target(state.weights, slow, b, KEY)
        if isinstance(head, agents.Categorical):
            mean = head.probabilities(target) @ head.support
        else:
            mean = target.outcomes().mean(axis=1)
        return mean, learner.q_values(slow, b.obs), learner.q_values(slow, b.next_obs)

    found, q, next_q = map(np.float64, jax.jit(compute)())
    reward, value = b.reward, next_q.max(axis=1)
    if backup == "mellowmax":
        value = np.log(np.exp(10 * next_q).mean(axis=1)) / 10
    if backup == "munchausen":
        log_pi, next_log_pi = (scipy.special.log_softmax(x / 0.03, axis=1) for x in (q, next_q))
        reward = reward + 0.9 * np.clip(0.03 * log_pi[np.arange(6), b.action], -1, 0)
        value = (np.exp(next_log_pi) * (next_q - 0.03 * next_log_pi)).sum(axis=1)
    assert_allclose(found, reward + b.discount * value, atol=2e-5)


@pytest.mark.slow
def test_noisy_layers_explore_in_training_and_are_off_in_a_trained_policy():
    learner, state = build(agents.Rainbow, noise=2.0)
    obs = np.ones((200, 3), np.float32)
    assert len(set(jax.jit(learner.act)(state.weights, obs, KEY).tolist())) == 4
    assert np.ptp(jax.jit(learner.scores)(state.weights, obs), axis=0).max() < 1e-5
    after = jax.jit(learner.update)(state, random_batch(), KEY, 1).state
    assert np.ptp(after.weights.params["actions"]["spread"]["kernel"]) > 0


def test_a_random_shift_is_one_of_the_padded_images_crops():
    image = np.arange(30, dtype=np.float32).reshape(5, 6, 1) + 1
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "edge")
    crops = {padded[i : i + 5, j : j + 6].tobytes() for i in range(3) for j in range(3)}
    images = np.tile(image, (300, 1, 1, 1))
    shifted = jax.jit(agents.RandomShift(pixels=1, intensity=0).apply)(images, KEY)
    assert {np.asarray(one).tobytes() for one in shifted} == crops
    factors = jax.jit(agents.RandomShift(pixels=0).apply)(images, KEY) / images
    assert np.ptp(factors, axis=(1, 2, 3)).max() < 1e-6
    assert np.abs(factors - 1).max() == pytest.approx(0.1, abs=1e-5)


@pytest.mark.slow
def test_microbatches_give_the_same_update(monkeypatch):
    spec = Spec(fields=(Field(kind="image", shape=(5, 5)),), action_sizes=(4,))
    learner, state = build(agents.CQL, spec, optimizer=optax.sgd(1.0))
    b, results = random_batch(spec, weight=np.linspace(0.2, 1, 6, dtype=np.float32)), []
    for largest, count in ((10**6, 1), (1200, 3)):
        monkeypatch.setattr(microbatches, "_LARGEST_BYTES", largest)
        assert microbatches.count(learner, state.weights, b) == count
        results.append(jax.jit(lambda *given: learner.update(*given, KEY, 1))(state, b))
    jax.tree.map(lambda x, y: assert_allclose(x, y, 1e-5, 1e-5), *results)


def test_augmentation_changes_updates_and_not_acting():
    class Blank(agents.Augmentation):
        def apply(self, images, key):
            return 0 * images

    spec = Spec(fields=(Field(kind="image", shape=(5, 5)),), action_sizes=(4,))
    (plain, state), (changed, _) = (build(agents.DQN, spec, augment=a) for a in (None, Blank()))
    b = random_batch(spec)
    blank = b._replace(obs=0 * b.obs, next_obs=0 * b.obs)
    expected = jax.jit(plain.update)(state, blank, KEY, 1).errors
    assert_allclose(jax.jit(changed.update)(state, b, KEY, 1).errors, expected)
    assert_identical(*(jax.jit(x.act)(state.weights, b.obs, KEY) for x in (plain, changed)))
    with pytest.raises(bellmax.UserError, match="hold none"):
        build(agents.DQN, augment="shift")


@pytest.mark.slow
def test_mellowmax_has_no_target_network_and_no_gradient_through_its_target():
    learner, state = build(agents.DeepMellow, optimizer=optax.sgd(1.0))
    b = random_batch()
    next_q = outputs(learner, state.weights.params, b.next_obs)[..., 0]
    y = b.reward + b.discount * (jax.nn.logsumexp(10 * next_q, axis=1) - np.log(4)) / 10

    def loss(params):
        return rlax.huber_loss(
            y - outputs(learner, params, b.obs)[np.arange(6), b.action, 0]
        ).mean()

    assert state.target_params is None
    assert_descends(learner, state, b, loss)


@pytest.mark.slow
def test_cql_adds_a_weighted_penalty_that_stays_out_of_the_priorities():
    b = random_batch(weight=np.linspace(0.2, 1, 6, dtype=np.float32))
    results = {}
    for alpha in (None, 0, 2):
        penalty = None if alpha is None else agents.Conservative(alpha=alpha)
        learner, state = build(agents.CQL, regularizer=penalty)
        results[alpha] = jax.jit(learner.update)(state, b, KEY, 1)
    q = learner.q_values(state.weights, b.obs)
    penalty = jax.nn.logsumexp(q, axis=1) - q[np.arange(6), b.action]
    assert_identical(results[0].state, results[None].state)
    assert_identical(results[2].errors, results[None].errors)
    expected = results[None].metrics["loss"] + 2 * (b.weight * penalty).mean()
    assert_allclose(results[2].metrics["loss"], expected, 1e-5)
    assert_allclose(results[2].metrics["penalty"], penalty.mean(), 1e-5)


def test_the_target_network_starts_as_a_copy():
    state = agents.DQN().build(SPEC, run_steps=1).init(KEY)
    assert_identical(state.target_params, state.weights.params)


@pytest.mark.slow
def test_every_combination_works_or_is_refused_with_a_reason():
    heads = [agents.Scalar(), agents.Quantile(num_quantiles=2), agents.Implicit(target_samples=1)]
    heads += [agents.Categorical(num_atoms=3)]
    b = random_batch(mask=np.ones((6, 4), bool), next_mask=np.ones((6, 4), bool))
    for number, (head, backup, risk, in_target, target, double) in enumerate(
        itertools.product(heads, agents.Backup.choices, ["neutral", "wang"], *[(True, False)] * 3)
    ):
        risky, soft = risk != "neutral", backup != "greedy"
        invalid = (
            (risky and head is heads[0])
            or (risky and in_target and soft)
            or (not target and (double or backup == "munchausen"))
            or (double and backup == "munchausen")
        )
        parts = {"head": head, "backup": backup, "risk": risk, "risk_in_target": in_target}
        parts |= {"target": "polyak" if target else None, "double": double}
        parts |= {"dueling": number % 2, "regularizer": "cql" if number % 3 else None}
        if invalid:
            with pytest.raises(bellmax.UserError, match=r"--agent"):
                agents.ValueAgent(**parts)
        elif risky or in_target:
            learner = agents.ValueAgent(**parts, torso=MLP(sizes=[4])).build(SPEC, run_steps=9)
            state = jax.eval_shape(learner.init, KEY)
            result = jax.eval_shape(learner.update, state, b, KEY, 1)
            assert (result.state, result.errors.shape) == (state, (6,))


def test_cql_with_risk_warns(caplog):
    agents.CQL(risk="cvar").build(SPEC, run_steps=1)
    assert "lowest quantiles" in caplog.text


def test_greedy_ties_break_at_random_among_legal_actions():
    learner, state = build(agents.DQN)
    flat = jax.tree.map(jnp.zeros_like, state.weights)
    mask = np.tile([True, False, True, True], (3000, 1))
    actions = learner.act(flat, np.zeros((3000, 3), np.float32), KEY, mask=mask)
    assert_allclose(np.bincount(actions) / 3000, [1 / 3, 0, 1 / 3, 1 / 3], atol=0.03)
    policy = bellmax.Policy(learner, flat)
    assert {policy.act(np.zeros(3), mask[0]) for _ in range(50)} == {0, 2, 3}


def test_boltzmann_draws_from_the_softmax():
    scores = jnp.tile(jnp.array([1, -np.inf, 0]), (5000, 1))
    actions = agents.Boltzmann(temperature=0.5).choose(scores, KEY)
    assert_allclose(np.bincount(actions) / 5000, [0.8808, 0, 0.1192], atol=0.015)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize(
    ("schedule", "halfway"),
    [
        (agents.Linear(decay_steps=200), (0.55, 0.8)),
        (agents.LinearInEpisodes(decay_episodes=20), (0.55, 0.8)),
        (agents.Exponential(half_life_steps=100), (0.5, 0.6)),
        (agents.Reciprocal(), (0.5, 0.6)),
    ],
)
def test_epsilon_schedules_decay_to_each_environments_floor(schedule, halfway, xp):
    rule, floors = agents.EpsilonGreedy(schedule=schedule), xp.array([0.1, 0.6])
    for steps, expected in ((0, (1, 1)), (100, halfway), (10**6, (0.1, 0.6))):
        assert_allclose(rule.epsilon(floors, steps, steps // 10), expected, 1e-6)


def test_sampled_epsilon_floors_have_the_published_probabilities():
    floors = agents.EpsilonGreedy(floor="sampled").floors(5000, np.random.default_rng(0))
    assert_allclose([(floors == x).mean() for x in (0.1, 0.01, 0.5)], [0.4, 0.3, 0.3], atol=0.02)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (3, 4)),
        ({"clip_norm": 1}, (0.6, 0.8)),
        ({"clip_value": 3.5}, (3, 3.5)),
        ({"decay_steps": 100, "decay_to": 0.2}, (1.8, 2.4)),
    ],
)
def test_gradient_clipping_and_learning_rate_decay(changes, expected):
    optimizer = agents.Optax(factory="optax:sgd", learning_rate=1, **changes)
    params = jnp.zeros(2)
    new, _ = optimizer.step(params, jnp.array([3.0, 4]), optimizer.init(params), 50)
    assert_allclose(-new, expected, 1e-6)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (agents.Adam(beta2=0.98, eps=0.1), optax.adam(1e-3, b2=0.98, eps=0.1)),
        (agents.Adam(weight_decay=20), optax.adamw(1e-3, weight_decay=20)),
        (agents.RAdam(), optax.radam(1e-3)),
        (agents.RMSProp(), optax.rmsprop(1e-3, decay=0.95, eps=1e-5, centered=True)),
        (agents.Optax(factory=optax.lion, args={"b1": 0.5}), optax.lion(1e-3, b1=0.5)),
    ],
)
def test_optimizers_agree_with_optax(ours, theirs):
    ours = dataclasses.replace(ours, clip_norm=None)
    params = {"a": jnp.ones(2), "b": jnp.ones((1, 2))}
    grads = {"a": jnp.array([3.0, -4]), "b": jnp.array([[0.1, 20]])}
    expected = optax.apply_updates(params, theirs.update(grads, theirs.init(params), params)[0])
    jax.tree.map(assert_allclose, ours.step(params, grads, ours.init(params), 0)[0], expected)


def test_rewards_are_scaled_then_clipped():
    shaped = agents.DQN(reward_scale=0.5, reward_clip=2).shape_reward(np.array([-9.0, 1, 5]))
    assert shaped.tolist() == [-2, 0.5, 2]
