"""The Atari presets against plain implementations of what their sources compute."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose

import bellmax
from bellmax import agents
from bellmax.agents.value import microbatches
from bellmax.networks.layers import NoisyDense
from bellmax.presets.resolve import describe_given
from bellmax.replay.device import batch_shapes
from bellmax.replay.priorities import importance_weights
from bellmax.replay.sampling import priorities_of
from bellmax.replay.windows import Window
from bellmax.runs.resume import continue_with
from bellmax.settings import flatten
from bellmax.settings.tree import walk
from bellmax.spaces.steps import Batch
from tests.agents import exhaustive
from tests.agents.test_agents import KEY, build

ACTIONS, SIZE = 6, 2
CONVOLUTIONS = {"Conv_0": (8, 8, 4, 32), "Conv_1": (4, 4, 32, 64), "Conv_2": (3, 3, 64, 64)}
ATOMS = np.linspace(-10, 10, 51)


def configure(preset, **settings):
    return bellmax.configure(preset=preset, env="ALE/Pong-v5", settings=settings)


@functools.cache
def pong():
    return configure("dqn/atari").task().spec


def first_state(preset, **settings):
    learner = configure(preset, **settings).in_steps().agent.bind(pong())
    return learner, jax.jit(learner.init)(KEY)


def xavier(shape):
    return np.sqrt(6 / (np.prod(shape[:-2]) * (shape[-2] + shape[-1])))


def by_fan_in(shape, scale=1 / 3):
    return np.sqrt(3 * scale / np.prod(shape[:-1]))


def assert_uniform(values, bound):
    assert np.abs(values).max() <= bound * (1 + 1e-6)
    rms = np.sqrt(np.square(values).mean())
    assert rms == pytest.approx(bound / 3**0.5, rel=2 / values.size**0.5 + 0.005)


def assert_initial_weights(params, shapes, bound, *, random_biases=()):
    """`shapes` are the kernels'. Noisy layers start as Fortunato et al. have it, at 0.1."""
    found = flatten_dict(params, sep="/")
    assert {name: x.shape for name, x in found.items() if name.endswith("kernel")} == {
        f"{name}/kernel": shape for name, shape in shapes.items()
    }
    for name, shape in shapes.items():
        kernel, bias = np.asarray(found[f"{name}/kernel"]), found.get(f"{name}/bias")
        if name.endswith("spread"):
            assert_allclose(np.append(kernel, bias), 0.1 / shape[0] ** 0.5, 1e-6)
        elif name.endswith("mean") or name in random_biases:
            assert_uniform(kernel, by_fan_in(shape))
            assert_uniform(kernel if bias is None else np.asarray(bias), by_fan_in(shape))
        else:
            assert_uniform(kernel, bound(shape))
            assert bias.shape == shape[-1:] and not bias.any()


def noisy(**shapes):
    return {f"{name}/{half}": x for name, x in shapes.items() for half in ("mean", "spread")}


def fixed_draws(key, shape, *_):
    """In place of random numbers: the same for each row, and so for a batch and for one step."""
    return jnp.broadcast_to((jnp.sin(jnp.arange(shape[-1]) + 1.0) + 1) / 2, shape)


# Dopamine's networks and losses, for one step at a time.


def linear(layer, x):
    if "mean" not in layer:
        return x @ layer["kernel"] + layer["bias"]
    inputs, outputs = layer["mean"]["kernel"].shape
    draws = fixed_draws(None, (inputs + outputs,)) - 0.5
    p, q = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [inputs])
    kernel = layer["mean"]["kernel"] + layer["spread"]["kernel"] * jnp.outer(p, q)
    return x @ kernel + layer["mean"]["bias"] + layer["spread"]["bias"] * q


def features(params, frames):
    x = jnp.moveaxis(frames, 0, -1)[None] / 255
    for name, stride in zip(CONVOLUTIONS, (4, 2, 1), strict=True):
        layout, kernel = ("NHWC", "HWIO", "NHWC"), params[name]["kernel"]
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)
        x = jax.nn.relu(x + params[name]["bias"])
    return x.ravel()


def outputs(params, x):
    return linear(params["actions"], jax.nn.relu(linear(params["Dense_0"], x)))


def quantile_loss(quantiles, targets, levels):
    errors = targets[None] - quantiles[:, None]
    huber = jnp.where(jnp.abs(errors) <= 1, errors**2 / 2, jnp.abs(errors) - 0.5)
    return (jnp.abs(levels[:, None] - (errors < 0)) * huber).sum(axis=0).mean()


def dqn(params, slow, step):
    best = outputs(slow, features(slow, step.next_obs)).max()
    q = outputs(params, features(params, step.obs))[step.action]
    return (step.reward + step.discount * best - q) ** 2


def qrdqn(params, slow, step):
    after = outputs(slow, features(slow, step.next_obs)).reshape(ACTIONS, 200)
    targets = step.reward + step.discount * after[after.mean(axis=1).argmax()]
    taken = outputs(params, features(params, step.obs)).reshape(ACTIONS, 200)[step.action]
    return quantile_loss(taken, targets, (jnp.arange(200) + 0.5) / 200)


def iqn(params, slow, step):
    def quantiles(params, obs, count):
        cosines = jnp.cos(jnp.pi * jnp.arange(1, 65) * fixed_draws(None, (count,))[:, None])
        gates = jax.nn.relu(linear(params["levels"], cosines))
        return outputs(params, features(params, obs) * gates)

    best = quantiles(slow, step.next_obs, 32).mean(axis=0).argmax()
    targets = step.reward + step.discount * quantiles(slow, step.next_obs, 64)[:, best]
    taken = quantiles(params, step.obs, 64)[:, step.action]
    return quantile_loss(taken, targets, fixed_draws(None, (64,)))


def rainbow(params, slow, step):
    def logits(params, obs):
        hidden = jax.nn.relu(linear(params["NoisyDense_0"], features(params, obs)))
        advantages = linear(params["actions"], hidden).reshape(ACTIONS, 51)
        return linear(params["value"], hidden) + advantages - advantages.mean(axis=0)

    best = (jax.nn.softmax(logits(params, step.next_obs)) @ ATOMS).argmax()
    moved = jnp.clip(step.reward + step.discount * ATOMS, -10, 10)
    shares = jnp.clip(1 - jnp.abs(moved[None] - ATOMS[:, None]) / 0.4, 0)
    target = shares @ jax.nn.softmax(logits(slow, step.next_obs))[best]
    return -target @ jax.nn.log_softmax(logits(params, step.obs)[step.action])


def distributional(shape):
    return by_fan_in(shape, 3**-0.5)


DOPAMINE = {
    dqn: (xavier, {"Dense_0": (7744, 512), "actions": (512, ACTIONS)}),
    qrdqn: (distributional, {"Dense_0": (7744, 512), "actions": (512, ACTIONS * 200)}),
    iqn: (
        distributional,
        {"levels": (64, 7744), "Dense_0": (7744, 512), "actions": (512, ACTIONS)},
    ),
    rainbow: (
        xavier,
        noisy(NoisyDense_0=(7744, 512), actions=(512, ACTIONS * 51), value=(512, 51)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("plain", [dqn, exhaustive(qrdqn), exhaustive(iqn), exhaustive(rainbow)])
def test_dopamines_initial_weights_loss_and_gradient(plain, monkeypatch):
    rate = 1_000  # So that the step dwarfs the rounding of the weights.
    learner, state = first_state(f"{plain.__name__}/atari", **{"agent.optimizer": optax.sgd(rate)})
    params, (bound, shapes) = jax.device_get(state.weights.params), DOPAMINE[plain]
    assert_initial_weights(params, CONVOLUTIONS | shapes, bound)

    def one_draw_for_the_batch(key, shape):
        assert shape[0] == 1
        return fixed_draws(key, shape) - 0.5

    monkeypatch.setattr(jax.random, "normal", one_draw_for_the_batch)
    monkeypatch.setattr(jax.random, "uniform", fixed_draws)
    monkeypatch.setattr(microbatches, "count", lambda *_: 1)
    rng = np.random.default_rng(0)
    slow = jax.tree.map(lambda x: x * rng.uniform(0.5, 1.5, x.shape).astype(x.dtype), params)
    obs, next_obs = rng.integers(256, size=(2, SIZE, 4, 84, 84), dtype=np.uint8)
    steps = Batch(obs, np.int32([1, 4]), np.float32([2, -1]), np.float32([0.97, 0]), next_obs)
    weight = np.float32([1, 0.4] if plain is rainbow else [1, 1])

    def loss(params, slow):
        each = jax.vmap(plain, (None, None, 0))(params, slow, steps)
        return (weight * each).mean(), each

    (value, each), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(params, slow)
    state, batch = state._replace(target_params=slow), steps._replace(weight=weight)
    result = jax.jit(learner.update)(state, batch, KEY, 1)
    assert_allclose(result.metrics["loss"], value, 1e-4)
    if plain is not dqn:
        assert_allclose(result.errors, each, 1e-4)
    trees = params, jax.device_get(result.state.weights.params), jax.device_get(gradient)
    for before, after, expected in zip(*map(jax.tree.leaves, trees), strict=True):
        assert np.linalg.norm((before - after) / rate - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("preset", ["rainbow/atari", "rainbow/atari-100k"])
def test_dopamines_rainbow_explores_by_its_noise_alone(preset):
    explore = configure(preset).in_steps().agent.explore
    assert not np.any(explore.epsilon(np.full(1, explore.floor), np.array([[0], [500]]), 0))


@pytest.mark.parametrize(("preset", "weights"), [("qrdqn", [1, 1]), ("rainbow", [1, 3**-0.5])])
def test_dopamines_priorities_and_importance_weights(preset, weights):
    sampling = configure(f"{preset}/atari").in_steps().agent.replay
    priorities = priorities_of(sampling).of(np.array([1e-6, 9e-6]))
    assert_allclose(priorities, [1e-3, 3e-3], 1e-4)
    beta = sampling.sample_options(10**7)["beta"]
    assert_allclose(importance_weights(priorities, beta), weights, 1e-4)


@pytest.mark.slow
def test_drq_chooses_and_values_the_next_action_in_one_image():
    draws = []

    class Recorded(agents.Augmentation):
        def apply(self, images, key):
            draws.append(jax.random.uniform(key))
            return images

    agent = configure("dqn/atari-100k-eps", **{"agent.augment": Recorded()}).in_steps().agent
    learner = agent.bind(pong())
    shapes = batch_shapes(pong(), Window.of(learner.window_options()), (SIZE,), None)

    @jax.jit
    def draws_of_the_target(key):
        weights = learner.init(key).weights
        learner.target(weights, weights, jax.tree.map(jnp.zeros_like, shapes), key)
        return draws

    assert len(np.unique(draws_of_the_target(KEY))) == 1 and agent.target.period_steps == 1


@pytest.mark.slow
def test_dqn_zoos_biases():
    plain = CONVOLUTIONS | {"Dense_0": (3136, 512), "actions": (512, ACTIONS)}
    params = first_state("dqn/atari-double")[1].weights.params
    shared = params.pop("actions_bias")
    assert_initial_weights(params, plain, None, random_biases=plain)
    assert shared.shape == (1,) and 0 < abs(shared[0]) < 512**-0.5
    assert "bias" not in params["actions"]

    hidden = dict.fromkeys(("NoisyDense_0", "NoisyDense_1"), (3136, 512))
    shapes = CONVOLUTIONS | noisy(**hidden, actions=(512, ACTIONS * 51), value=(512, 51))
    params = first_state("rainbow/atari-paper")[1].weights.params
    assert_initial_weights(params, shapes, None, random_biases=CONVOLUTIONS)
    assert [set(params[name]["mean"]) for name in ("actions", "value")] == [{"kernel"}] * 2


def test_a_shared_bias_moves_all_values_alike():
    learner, state = build(agents.DQN, output_bias="shared")
    weights, obs = state.weights, np.ones((1, *learner.spec.obs_shape), learner.spec.obs_dtype)
    raised = weights._replace(params=weights.params | {"actions_bias": jnp.full(1, 3.0)})
    q_values = jax.jit(learner.q_values)
    assert_allclose(q_values(raised, obs) - q_values(weights, obs), 3, 1e-6)


def test_noise_is_cut():
    layer, x = NoisyDense(1, 1.0, cut=2, use_bias=False), np.zeros((5_000, 1), np.float32)
    noise = jax.jit(lambda: layer.init_with_output({"params": KEY, "noise": KEY}, x)[0])()
    assert 1.9 < np.square(noise).max() <= 2


@pytest.mark.exhaustive
@pytest.mark.slow
def test_cleanrls_pqn():
    config, (_, state) = configure("pqn/atari"), first_state("pqn/atari")
    assert config.protocol == bellmax.envs.NoopStarts() and config.agent.loss_scale == 2
    params = jax.device_get(state.weights.params)
    maps = [params[f"LayerNorm_{depth}"]["scale"].shape for depth in range(4)]
    assert maps == [(20, 20, 32), (9, 9, 64), (7, 7, 64), (512,)]
    for name in (*CONVOLUTIONS, "Dense_0", "actions"):
        kernel = params[name]["kernel"].reshape(-1, len(params[name]["bias"]))
        assert_allclose(kernel.T @ kernel, 2 * np.eye(kernel.shape[1]), atol=1e-4)
    assert bellmax.configure(preset="pqn/atari", env="CartPole-v1").protocol is None


@pytest.mark.parametrize(
    ("preset", "then"),
    [
        ("qrdqn/atari", {"agent.replay.beta": 0.5, "agent.replay.eps": 1e-3}),
        ("rainbow/atari", {"agent.noise": 0.5, "agent.explore.floor": 0.01}),
        ("rainbow/atari-paper", {"eval_epsilon": 0.001}),
        ("pqn/atari", {"protocol": "sticky"}),
    ],
)
def test_a_run_from_before_these_settings_resumes_as_it_began(preset, then, tmp_path):
    given = {"preset": preset, "env": "ALE/Pong-v5"}
    known = flatten(configure(preset))
    newer = ("eval_stochastic", "shared_noise", "shared_streams", "noise_cut", "output_bias")
    newer += (
        "loss_scale",
        "max_error",
        "uniform_share",
        "init_scheme",
        "norm_whole_maps",
        "padded",
    )
    old = {
        name: field.formerly
        for name, field, value in walk(configure(preset))
        if name.endswith(newer) and value != field.formerly
    }
    began = configure(preset, **old | then | {"agent.torso.init_scale": 1 / 3})
    settings = {name: x for name, x in flatten(began).items() if name not in old}
    record = {"settings": settings, "given": describe_given(given)}
    resumed = continue_with(configure(preset), record, tmp_path, given=describe_given(given))
    assert flatten(resumed) == flatten(began) != known
