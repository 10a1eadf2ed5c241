"""Beyond The Rainbow against its published setting, and the options that it brought."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.agents.value import microbatches
from bellmax.config import Config
from bellmax.networks import MLP, Impala
from bellmax.networks.layers import Conv
from bellmax.runs.resume import continue_with
from bellmax.settings import flatten
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from tests.agents.test_agents import KEY, SPEC, FixedLevels, build, random_batch
from tests.agents.test_lowering import lowered_update, scatters
from tests.helpers import assert_identical


@pytest.fixture(scope="module")
def published():
    return bellmax.configure(agent="btr", env="ALE/BeamRider-v5").in_steps()


def test_the_atari_preset_has_the_published_settings(published):
    expected = {
        "steps": 50_000_000,
        "num_envs": 64,
        "batch_size": 256,
        "steps_per_update": 64,
        "warmup_steps": 200_000,
        "eval_steps": 250_000,
        "eval_episodes": 100,
        "protocol.sticky_chance": 0.25,
        "protocol.noop_max": 30,
        "protocol.life_loss_terminal": False,
        "agent.torso.centered_pooling": True,
        "agent.reward_clip": 1,
        "agent.gamma": 0.997,
        "agent.n_step": 3,
        "agent.double": False,
        "agent.noise": 0.5,
        "agent.shared_noise": True,
        "agent.target.period_steps": 32_000,
    }
    found, agent = flatten(published), published.agent
    assert {name: found[name] for name in expected} == expected
    assert agent.optimizer == agents.Adam(learning_rate=1e-4, eps=0.005 / 256, clip_norm=10)
    assert agent.backup == agents.Munchausen(scale=0.9, temperature=0.03, floor=-1, online=True)
    levels = {f"{role}_samples": 8 for role in ("prediction", "target", "score")}
    assert agent.head == agents.Implicit(**levels, first_cosine=0, priority_from="error")
    assert agent.replay == bellmax.replay.Prioritized(
        capacity_steps=2**20, alpha=0.2, eps=1e-6, beta=0.2, beta_steps=None
    )


@pytest.mark.parametrize("xp", [np, jnp])
def test_epsilon_is_the_published_one_after_the_warm_up(published, xp):
    steps = np.array([200_000, 2_000_000, 10_000_000, 24_999_900, 25_000_000])[:, None]
    found = published.agent.explore.epsilon(xp.full(1, 0.01), steps - published.warmup_steps, 0)
    assert_allclose(found, (0.01 + 0.99 * np.exp(-steps / 2e6)) * (steps < 25e6), rtol=1e-4)


def test_a_constant_epsilon_does_not_stop():
    config = bellmax.configure(agent="btr", env="CartPole-v1", epsilon=0.3).in_steps()
    assert config.agent.explore.epsilon(np.full(1, 0.3), config.steps, 0) == 0.3


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_atari_network_has_the_published_shapes_and_lowers(published):
    def layer(*shape):
        return {"kernel": shape, "bias": shape[-1:]}

    def noisy(*shape):
        return {"mean": layer(*shape), "spread": layer(*shape)}

    params = {"levels": layer(64, 2304), "actions": noisy(512, 9), "value": noisy(512, 1)}
    params |= {"NoisyDense_0": noisy(2304, 512), "NoisyDense_1": noisy(2304, 512)}
    vectors = {}
    for first, inputs, width in ((0, 4, 32), (5, 32, 64), (10, 64, 64)):
        params[f"Conv_{first}"] = layer(3, 3, inputs, width)
        for number in range(first + 1, first + 5):
            params[f"Conv_{number}"] = layer(3, 3, width, width)
            vectors[f"Conv_{number}"] = {"vector": (width,)}

    spec = published.task().spec
    weights = jax.eval_shape(published.agent.bind(spec).init, KEY).weights
    assert jax.tree.map(jnp.shape, weights) == (params, None, {"power_iteration": vectors})
    assert scatters(lowered_update(published.agent, spec)) == []


@pytest.mark.slow
def test_spectral_norm_and_its_gradient_are_those_of_an_svd():
    image = np.random.default_rng(0).normal(size=(2, 4, 4, 2))
    layer, plain = Conv(3, 3, spectral_norm=True), Conv(3, 3)
    variables = jax.jit(layer.init)(KEY, image)
    params = variables["params"]

    def ours(params, vectors):
        given = {"params": params, **vectors}
        output, vectors = layer.apply(given, image, mutable="power_iteration")
        return jnp.sin(output).sum(), vectors

    def exact(params):
        largest = jnp.linalg.svd(params["kernel"].reshape(18, 3), compute_uv=False)[0]
        normalized = params | {"kernel": params["kernel"] / largest}
        return jnp.sin(plain.apply({"params": normalized}, image)).sum()

    step = jax.jit(jax.value_and_grad(ours, has_aux=True))
    vectors = {"power_iteration": {"vector": jnp.array([1.0, 0, 0])}}
    (_, moved), _ = step(params, vectors)
    matrix = np.asarray(params["kernel"]).reshape(18, 3)
    once = (matrix.T @ matrix)[0]
    assert_allclose(moved["power_iteration"]["vector"], once / np.linalg.norm(once), atol=1e-6)
    for _ in range(300):
        (value, vectors), gradient = step(params, vectors)
    expected = jax.jit(jax.value_and_grad(exact))(params)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), (value, gradient), expected)


@pytest.mark.slow
def test_spectral_norm_takes_one_power_iteration_per_update_with_microbatches(monkeypatch):
    spec = Spec(fields=(Field(kind="image", shape=(6, 6)),), action_sizes=(4,))
    torso = Impala(channels=[3], sizes=[4], spectral_norm=True)
    learner = agents.DQN(torso=torso, optimizer=optax.sgd(1.0)).build(spec, run_steps=1)
    rng, shapes = np.random.default_rng(0), jax.eval_shape(learner.init, KEY)
    state = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes)
    state, batch = state._replace(steps=np.int32(0)), random_batch(spec)
    monkeypatch.setattr(microbatches, "_LARGEST_BYTES", 1200)
    assert microbatches.count(learner, state.weights, batch) == 3

    update = jax.jit(learner.update)
    early, copied = (update(state, batch, KEY, steps).state for steps in (499, 500))
    assert_identical(early.target_collections, state.target_collections)
    assert_identical(copied.target_collections, state.weights.collections)
    for name, before in state.weights.collections["power_iteration"].items():
        matrix = state.weights.params[name]["kernel"].reshape(-1, 3)
        once = matrix.T @ matrix @ before["vector"]
        after = early.weights.collections["power_iteration"][name]["vector"]
        assert_allclose(after, once / np.linalg.norm(once), atol=1e-5)


@pytest.mark.slow
def test_the_priority_and_the_online_bonus_are_the_published_formulas():
    head = FixedLevels(target_samples=5, score_samples=5, priority_from="error")
    learner, state = build(agents.BTR, head=head, noise=None)
    b, online, rows = random_batch(), state.weights, np.arange(6)
    slow = online._replace(params=state.target_params)

    def compute():
        eight, five = ((np.arange(count) + 0.5) / count for count in (8, 5))
        return (
            learner.update(state, b, KEY, 1).errors,
            learner.q_values(online, b.obs),
            learner.quantiles(online, b.obs, eight),
            learner.quantiles(slow, b.next_obs, five),
        )

    found, q, z, next_z = map(np.float64, jax.jit(compute)())
    log_pi = scipy.special.log_softmax(q / 0.03, axis=1)[rows, b.action]
    next_log_pi = scipy.special.log_softmax(next_z.mean(axis=1, keepdims=True) / 0.03, axis=2)
    soft = (np.exp(next_log_pi) * (next_z - 0.03 * next_log_pi)).sum(axis=2)
    y = (b.reward + 0.9 * np.clip(0.03 * log_pi, -1, 0))[:, None] + b.discount[:, None] * soft
    errors = sum(np.abs(y - z[rows, level, b.action, None]).mean(axis=1) for level in range(8))
    assert_allclose(found, errors, atol=1e-4)


@pytest.mark.slow
def test_shared_noise_is_one_draw_for_the_batch():
    agent = agents.Rainbow(head="scalar", torso=MLP(sizes=[]), noise=50, shared_noise=True)
    learner, obs = agent.build(SPEC, run_steps=1), np.ones((9, 3), np.float32)

    def act(key):
        return learner.act(learner.init(KEY).weights, obs, key)

    actions = np.asarray(jax.jit(jax.vmap(act))(jax.random.split(KEY, 20)))
    assert (actions == actions[:, :1]).all() and len(np.unique(actions)) == 4


@pytest.mark.parametrize(
    ("name", "value"), [("agent.shared_noise", True), ("agent.head.priority_from", "error")]
)
def test_an_option_that_would_do_nothing_is_refused(name, value):
    with pytest.raises(bellmax.UserError, match=f"--{name} has no effect without"):
        bellmax.configure(agent="iqn", env="CartPole-v1", settings={name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("agent.backup.online", True),
        ("agent.explore.schedule.asymptotic", True),
        ("agent.explore.stop_steps", 5),
        ("agent.head.priority_from", "error"),
        ("agent.shared_noise", True),
        ("agent.torso.centered_pooling", True),
        ("agent.torso.pooled_size", 6),
        ("agent.torso.spectral_norm", True),
    ],
)
def test_a_run_from_before_an_option_continues_only_without_it(name, value, tmp_path):
    explore = agents.EpsilonGreedy(schedule="exponential")
    agent = agents.MIQN(torso="impala", noise=0.5, replay="prioritized", explore=explore)
    config = Config(agent=agent, env="ALE/Pong-v5", schedule_steps=9)
    record = {"settings": {key: old for key, old in flatten(config).items() if key != name}}
    assert continue_with(config, record, tmp_path) == config
    with pytest.raises(bellmax.UserError, match=name):
        continue_with(bellmax.settings.override(config, {name: value}), record, tmp_path)
