"""A plain Flax module as the torso."""

from collections.abc import Callable, Sequence
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium import spaces
from numpy.testing import assert_allclose

import bellmax
from bellmax import UserError, agents, networks
from bellmax.envs.spaces import spec_of
from bellmax.networks.inputs import structure
from bellmax.replay import Batch
from bellmax.replay.device import Ring
from bellmax.settings import flatten
from tests.helpers import ROOT, assert_descends, vector_spec

KEY = jax.random.key(0)
OBS = np.random.default_rng(0).normal(3, 2, (2, 6, 3)).astype(np.float32)
BATCH = Batch(OBS[0], np.arange(6) % 2, np.ones(6, np.float32), np.full(6, 0.9, np.float32), OBS[1])


class Linen(nn.Module):
    rate: float = 0.5

    @nn.compact
    def __call__(self, obs, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.75)(obs)
        x = nn.SpectralNorm(nn.Dense(8))(x, update_stats=train)
        return nn.Dropout(self.rate, deterministic=not train)(nn.tanh(x))


NNX_HAS_SPECTRAL_NORM = hasattr(nnx, "SpectralNorm")  # From Flax 0.12.


class NNX(nnx.Module):
    def __init__(self, obs, rate: float = 0.5, *, rngs):
        self.norm = nnx.BatchNorm(obs.size, momentum=0.75, rngs=rngs)
        dense = nnx.Linear(obs.size, 8, rngs=rngs)
        self.dense = nnx.SpectralNorm(dense, rngs=rngs) if NNX_HAS_SPECTRAL_NORM else dense
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.calls = nnx.Variable(0)

    def __call__(self, obs):
        self.calls[...] += 1
        return self.dropout(nnx.tanh(self.dense(self.norm(obs))))


def named(tree, word):
    """Returns the leaves whose path ends in `word`."""
    leaves = jax.tree.leaves_with_path(tree)
    return [x for path, x in leaves if path[-1].key.replace("/", ".").split(".")[-1] == word]


def build(kind, torso, spec=None, **parts):
    learner = kind(torso=torso, **parts).build(spec or vector_spec(), run_steps=100)
    return learner, jax.jit(learner.init)(KEY)


def test_observations_come_in_the_environments_own_structure_and_values():
    space = spaces.Dict(
        camera=spaces.Box(0, 255, (3, 16, 16), np.uint8),
        table=spaces.Box(-9, 9, (2, 3)),
        more=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 5]]))),
        inner=spaces.Dict(flags=spaces.MultiBinary(4)),
        seed=0,
    )
    spec, raw = spec_of(space, spaces.Discrete(2)), [space.sample() for _ in range(5)]
    packed = np.stack([spec.pack(obs) for obs in raw])
    expected = jax.tree.map(lambda *rows: np.stack(rows), *raw)
    found = jax.jit(lambda obs: structure(spec, obs))(packed)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
    dtypes = jax.tree.map(lambda x: x.dtype.name, found)
    assert dtypes["more"] == ("int32", "int32") and dtypes["camera"] == "float32"

    @jax.jit
    def scaled_and_mirrored(obs):
        scaler = networks.Scaler.fit(spec, obs)
        mirrored = structure(spec, obs, scaler, lambda images: [images[0][:, :, ::-1]])
        return mirrored, networks.unpack(spec, obs, scaler)

    found, ([image], vector) = scaled_and_mirrored(packed)
    assert_allclose(found["table"].reshape(5, 6), vector[:, :6], atol=1e-6)
    assert_allclose(found["camera"][..., ::-1], np.moveaxis(image, -1, 1), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("torso", [Linen, NNX])
def test_batch_statistics_change_only_in_updates_and_the_target_has_its_own(torso):
    learner, first = build(agents.DQN, torso, target=agents.Polyak(rate=0.5), double=True)
    update = jax.jit(learner.update)
    second = update(first, BATCH, KEY, 1).state
    third = update(second, BATCH, KEY, 2).state
    mean = OBS[0].mean(axis=0)
    assert_allclose(named(second.weights.collections, "mean"), [0.25 * mean], 1e-5)
    assert_allclose(named(third.weights.collections, "mean"), [(1 - 0.75**2) * mean], 1e-5)
    assert_allclose(named(third.target_collections, "mean"), [0.125 * mean], 1e-5)
    if torso is Linen or NNX_HAS_SPECTRAL_NORM:
        (before,), (after,) = (named(state.weights.collections, "u") for state in (first, second))
        assert np.linalg.norm(after) == pytest.approx(1, 1e-4) != np.linalg.norm(before)
    kernels = (named(state.weights.params["torso"], "kernel")[0] for state in (first, second))
    assert np.abs(np.subtract(*kernels)).max() > 1e-4
    if torso is NNX:
        assert named(third.weights.collections, "calls") == [2]
        assert named(third.target_collections, "calls") == [1]


@pytest.mark.slow
@pytest.mark.parametrize("torso", [Linen, NNX])
def test_dropout_draws_from_the_key_in_training_and_is_off_in_acting(torso):
    learner, state = build(agents.DQN, torso)

    @jax.jit
    def features(weights):
        keys = None, KEY, jax.random.key(1)
        return [learner.network.apply(weights, OBS[0], train_key=key).features for key in keys]

    acting, one, other = map(np.asarray, features(state.weights))
    assert acting.all() and 0.25 < (one == 0).mean() < 0.75 and ((one == 0) != (other == 0)).any()


class Projecting(nnx.Module):
    def __init__(self, rngs):
        self.fixed, self.total = jax.random.normal(rngs.params(), (3, 4)), jnp.zeros(3)

    def __call__(self, obs, train):
        if train:
            self.total += obs.sum(axis=0)
        return obs @ self.fixed


def test_plain_arrays_in_an_nnx_module_are_initialised_once_and_stored():
    learner, state = build(agents.DQN, Projecting)
    acting, training = (
        learner.network.apply(state.weights, OBS[0], train_key=key) for key in (None, KEY)
    )
    (fixed,) = named(state.weights.collections, "fixed")
    assert_allclose([acting.features, training.features], [OBS[0] @ fixed] * 2, atol=1e-5)
    assert_allclose(named(training.collections, "total"), [OBS[0].sum(axis=0)], 1e-6)


class Plain(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.tanh(nn.Dense(5)(obs))


class PlainNNX(nnx.Module):
    def __init__(self, inputs, *, rngs):
        self.dense = nnx.Linear(inputs, 5, rngs=rngs)

    def __call__(self, obs):
        return nnx.tanh(self.dense(obs))


@pytest.mark.slow
@pytest.mark.parametrize("torso", [{"torso": Plain}, {"torso": PlainNNX, "torso.inputs": 3}])
def test_an_update_is_gradient_descent_on_the_written_out_loss(torso):
    plain = agents.DQN(optimizer=optax.sgd(1.0), head=agents.Scalar(kappa=None), target=None)
    learner = bellmax.settings.override(plain, torso).build(vector_spec(), run_steps=9)
    state = jax.jit(learner.init)(KEY)

    def q(params, obs):
        (kernel,), (bias,) = (named(params["torso"], name) for name in ("kernel", "bias"))
        return (
            jnp.tanh(obs @ kernel + bias) @ params["actions"]["kernel"] + params["actions"]["bias"]
        )

    def loss(params):
        target = 1 + 0.9 * q(state.weights.params, OBS[1]).max(axis=1)
        return ((q(params, OBS[0])[np.arange(6), BATCH.action] - target) ** 2 / 2).mean()

    assert_descends(learner, state, BATCH, loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [agents.BC, agents.PQN, pytest.param(agents.RecurrentAC, marks=pytest.mark.exhaustive)]
)
def test_other_agents_update_batch_statistics(kind):
    passes = {
        agents.PQN: {"epochs": 2, "minibatches": 1},
        agents.RecurrentAC: {"memory": agents.GRUMemory(size=4)},
    }
    learner, state = build(kind, Linen, **passes.get(kind, {}))
    batch = BATCH
    if kind is not agents.BC:
        zeros = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), Ring.shapes(learner.spec, (2, 3))
        )
        steps = zeros.steps._replace(obs=OBS[0].reshape(2, 3, 3))
        batch = agents.Rollout(steps, learner.initial_memory(3), learner.initial_carry(3))
    weights = jax.jit(learner.update)(state, batch, KEY, 1).state.weights
    share, copies = (1 - 0.75**2, 1) if kind is agents.PQN else (0.25, 1 + (kind is not agents.BC))
    assert_allclose(
        named(weights.collections, "mean"), [share * OBS[0].mean(axis=0)] * copies, 1e-5
    )


class Configurable(nn.Module):
    sizes: Sequence[int] = (3, 4)
    layer_norm: bool = False
    features: int = 7
    scale: float = 1
    limit: "int | None" = None
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, obs):
        return self.activation(nn.Dense(self.features)(obs))


def torso_settings(**given):
    flat = flatten(bellmax.configure(agent="dqn", env="LunarLander-v3", settings=given))
    own = {k.removeprefix("agent.torso."): v for k, v in flat.items() if "torso." in k}
    return own, flat["agent.normalize"]


def test_module_fields_become_settings_and_presets_change_neither_them_nor_the_inputs():
    defaults = {"sizes": [3, 4], "layer_norm": False, "features": 7, "scale": 1, "limit": None}
    assert torso_settings(**{"agent.torso": f"{__name__}:Configurable"}) == (defaults, False)
    flags = {"agent.torso.sizes": "5", "agent.torso.scale": "0.5", "agent.torso.limit": "2"}
    found = torso_settings(**{"agent.torso": Configurable, "agent.normalize": True}, **flags)
    assert found == (defaults | {"sizes": [5], "scale": 0.5, "limit": 2}, True)
    assert torso_settings(**{"agent.torso": Configurable(features=2)})[0]["features"] == 2


def test_a_table_comes_as_one_standardised_vector():
    table = {"age": [20.0, 40, 60], "town": ["a", "b", "a"], "do": [0, 1, 0], "gain": [1, 2, 3]}
    data = bellmax.import_data(table, out="data", obs="age,town", action="do", reward="gain")
    assert bellmax.configure(agent="bc", data=data, settings={"agent.torso": Plain}).agent.normalize
    found = structure(data.spec, jnp.asarray(data.spec.pack({"age": 30, "town": "b"}))[None])
    assert found.tolist() == [[30, 0, 1]]


@pytest.mark.slow
def test_loading_says_that_the_network_has_been_edited(caplog):
    source = (ROOT / "examples/linen_torso.py").read_text()
    Path("edited_net.py").write_text(source)
    settings = {"agent.torso": "edited_net:Net", "steps": 4, "eval_episodes": 0}
    run = bellmax.train("dqn", "CartPole-v1", settings=settings, progress=False)
    bellmax.load(run)
    assert "edited" not in caplog.text
    Path("edited_net.py").write_text(source.replace("nn.relu", "nn.sigmoid"))
    bellmax.load(run)
    assert "edited_net:Net has been edited" in caplog.text


def module(call):
    """A Linen module whose `__call__` is `call(self, obs)`."""
    return type("Faulty", (nn.Module,), {"__call__": nn.compact(lambda self, obs: call(self, obs))})


class HidesNNX(networks.Torso):
    def encode(self, images, vector):
        return nnx.Linear(3, 4, rngs=nnx.Rngs(0))(vector)


class Bridged(networks.Torso):
    def encode(self, images, vector):
        return nnx.bridge.to_linen(nnx.Linear, 3, 4)(vector)


class Misnamed(nn.Module):
    def __call__(self, obs, eval_mode=True):
        return obs


def sow(self, obs):
    self.sow("extra", "size", obs.mean())
    return obs


@pytest.mark.parametrize(
    ("torso", "words"),
    [
        (module(lambda _, obs: nn.BatchNorm(use_running_average=False)(obs)), "take `train`"),
        (module(lambda _, obs: nn.Dropout(0.5, deterministic=False)(obs)), "random numbers"),
        (module(lambda _, obs: obs[:, None]), r"features, \[B, F\]"),
        (module(lambda _, obs: (obs, obs)), "a tuple"),
        (module(lambda _, obs: nnx.Linear(3, 4, rngs=nnx.Rngs(0))(obs)), "never train"),
        (module(sow), "--agent.auxiliary"),
        (Misnamed, "eval_mode would stay True"),
        (module(lambda _, obs: obs["position"]), r"observations of shape \[B, 3\]"),
        (HidesNNX, "never train"),
        (PlainNNX, "inputs has no default"),
        (PlainNNX(3, rngs=nnx.Rngs(0)), "Give the class"),
        (Configurable(activation=nn.tanh), "cannot record"),
        (nn.Sequential, "No flag can give"),
    ],
)
def test_torso_that_would_not_train_is_refused(torso, words):
    with pytest.raises(UserError, match=words):
        learner = agents.DQN(torso=torso).build(vector_spec(), run_steps=9)
        jax.eval_shape(lambda: learner.update(learner.init(KEY), BATCH, KEY, 1))


def test_flaxs_own_bridge_is_accepted():
    learner = agents.DQN(torso=Bridged(sizes=())).build(vector_spec(), run_steps=9)
    result = jax.eval_shape(lambda: learner.update(learner.init(KEY), BATCH, KEY, 1))
    assert (3, 4) in [leaf.shape for leaf in jax.tree.leaves(result.state.weights.params)]
