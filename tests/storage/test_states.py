"""Any state of JAX arrays is saved, and resumes bit for bit."""

import dataclasses
import io
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zstandard

import bellmax
from bellmax import UserError, agents
from bellmax.agents import states
from bellmax.checking import agent as agent_trials
from bellmax.hardware import keys
from bellmax.hardware.packing import Packing
from bellmax.storage import files
from tests.helpers import TINY, assert_identical, train, train_and_resume


def saved_and_loaded(state):
    return states.from_plain(state, files.decode(files.encode(states.to_plain(state))))


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "float16"])
def test_arrays_keep_their_type_and_bits(name):
    array = np.arange(6).reshape(2, 3).astype(jnp.dtype(name))
    for given in (array, array.T, array[1, 2], array[:0]):
        (found,) = files.decode(files.encode([given]))
        assert (found.dtype, found.shape) == (array.dtype, given.shape)
        assert found.tobytes() == given.tobytes()


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "philox2x32"])
def test_saved_key_gives_the_same_random_bits(generator):
    state = {"keys": jax.random.split(jax.random.key(7, impl=generator), 3)}
    packing = Packing(state)
    on_host = packing.unpack(packing.pack_host(jax.device_get(state)))
    for found in (saved_and_loaded(state), on_host, packing.unpack(packing.pack(state))):
        assert jax.random.bits(found["keys"][2]) == jax.random.bits(state["keys"][2])


@pytest.mark.parametrize(("words", "shape"), [(1, ()), (1, (3,)), (4, (2, 3))])
def test_the_keys_of_another_generator_seed_distinct_new_ones(words, shape):
    data = np.arange(np.prod(shape, dtype=int) * words, dtype=np.uint32).reshape(*shape, words) ** 3
    template = {"keys": jax.random.split(jax.random.key(0), shape)}
    found = states.from_plain(template, {"keys": data})["keys"]
    assert (found.shape, found.dtype) == (shape, template["keys"].dtype)
    assert len(set(jax.vmap(jax.random.bits)(found.ravel()).tolist())) == found.size
    with pytest.raises(UserError, match="shape"):
        states.from_plain(template, {"keys": data[None]})


def test_key_from_an_integer_seed_uses_philox():
    found = keys.key(jnp.uint32(2**32 - 1))
    assert jax.random.key_data(found).tolist()[-1] == 2**32 - 1
    assert jax.random.key_impl(found) == "philox2x32"


def test_archive_holds_only_its_arrays_and_their_tree():
    data = zstandard.ZstdDecompressor().stream_reader(files.encode([np.ones(2)])).readall()
    assert np.load(io.BytesIO(data)).files == ["0", "tree"]


@pytest.mark.parametrize(
    ("plain", "message"),
    [
        ({"x": np.zeros(3, np.float32)}, "shape"),
        ({"x": np.zeros(2, np.int32)}, "type int32 should be float32"),
        ({"x": None}, "0 arrays"),
        ({}, "does not fit"),
    ],
)
def test_state_that_does_not_fit_is_refused(plain, message):
    with pytest.raises(UserError, match=message):
        states.from_plain({"x": jnp.zeros(2)}, plain)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Unnamed:
    """A node that Flax does not know."""

    keys: Any
    weak: Any


class OddState(NamedTuple):
    inner: Unnamed
    pair: tuple


def odd(learning_rate):
    """Adam in bfloat16, with noise and a wobble that depend on every kind of leaf."""

    def init(params):
        keys = [jax.random.key(1, impl="rbg"), jax.random.key(2)]
        return OddState(Unnamed(keys, 0.5), (jnp.ones((), jnp.float8_e4m3fn), False, ()))

    def update(changes, state, params=None):
        keys = [jax.random.fold_in(key, 1) for key in state.inner.keys]
        small, flag, _ = state.pair
        wobble = sum(map(jax.random.uniform, keys)) + state.inner.weak + small.astype(float) + flag
        state = OddState(Unnamed(keys, 0.9 * state.inner.weak), (-small, ~flag, ()))
        return jax.tree.map(lambda change: change * wobble, changes), state

    adam = optax.adam(learning_rate, mu_dtype="bfloat16")
    return optax.chain(adam, optax.GradientTransformation(init, update))


ODD = {"agent.optimizer": f"{__name__}:odd"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        ODD,
        pytest.param(ODD | {"overlap": True}, marks=pytest.mark.exhaustive),
        pytest.param(ODD | {"loop": "compiled"}, marks=pytest.mark.exhaustive),
        pytest.param(
            {"agent.optimizer": "optax:noisy_sgd", "agent.optimizer.args": {"key": 0}},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["host", "overlap", "compiled", "noisy_sgd"],
)
def test_an_optimizers_state_resumes_bit_for_bit(changes):
    train_and_resume(TINY | {"checkpoint_steps": 250} | changes)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_unusual_optimizer_state_resumes_offline():
    data = bellmax.collect(env="CartPole-v1", steps=60, out="data", progress=False)
    settings = {"agent": "bc", "data": data, "updates": 60, "checkpoint_steps": 40}
    train_and_resume(settings | ODD | {"agent.torso.sizes": 8, "log_steps": 20})


@pytest.mark.slow
@pytest.mark.exhaustive
def test_unusual_optimizer_passes_bellmax_check():
    trials = dict(agent_trials.trials({"agent": "dqn", **ODD}, agents.Optimizer))
    for name in ("shapes", "jit", "finite gradients", "vmap"):
        assert trials[name]()


def test_keeping_keys_as_data_changes_no_step():
    plain = optax.noisy_sgd(0.1, key=3)
    optimizer = agents.Optimizer.adopt(plain)
    ours = theirs = grads = {"w": jnp.ones(3)}
    our_state, their_state = optimizer.init(ours), plain.init(theirs)
    for steps in range(3):
        ours, our_state = optimizer.step(ours, grads, our_state, steps)
        changes, their_state = plain.update(grads, their_state)
        theirs = optax.apply_updates(theirs, changes)
    assert_identical(ours, theirs)


@pytest.mark.parametrize("name", ["lbfgs", "polyak_sgd"])
def test_an_optimizer_that_needs_the_loss_is_explained(name):
    with pytest.raises(UserError, match="line search"):
        train(changes={"agent.optimizer": f"optax:{name}"})
