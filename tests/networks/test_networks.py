import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bellmax import UserError
from bellmax.networks import MLP, Auto, Impala, Small, ValueNetwork
from bellmax.networks.convolution import convolve
from bellmax.networks.inputs import Inputs
from bellmax.networks.layers import NoisyDense
from bellmax.networks.products import bfloat16_matmul
from bellmax.networks.recurrent import GRU

KEY = jax.random.key(0)


class OnInputs(ValueNetwork):
    """Takes ready-made images and a vector, where a `Network` would unpack them from a task."""

    def __call__(self, images, vector):
        return self.forward(Inputs(images, vector), train=False)[0]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (6, 3), (3, 2), (5, 5)])
def test_convolution_and_its_gradients_match_xla(size, stride):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in ((2, 13, 17, 3), (size, size, 3, 5), (5,))]

    def plain(image, kernel, bias, stride):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        return jax.lax.conv_general_dilated(image, kernel, (stride,) * 2, "VALID", **options) + bias

    def with_gradients(form):
        value, pull = jax.vjp(lambda *arrays: form(*arrays, stride), *arrays)
        return value, *pull(jnp.cos(jnp.arange(value.size)).reshape(value.shape))

    found, expected = jax.jit(lambda: (with_gradients(convolve), with_gradients(plain)))()
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-4), found, expected)


@pytest.mark.slow
def test_impala_is_the_published_network():
    class Reference(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in (2, 3):
                x = nn.max_pool(nn.Conv(width, (3, 3))(x), (3, 3), (2, 2), "SAME")
                for _ in range(2):
                    inner = nn.Conv(width, (3, 3))(nn.relu(x))
                    x = x + nn.Conv(width, (3, 3))(nn.relu(inner))
            return nn.Dense(2, name="actions")(nn.relu(x).reshape(len(x), -1))

    image, vector = np.random.default_rng(0).normal(size=(2, 9, 9, 4)), jnp.zeros((2, 0))
    expected, params = jax.jit(Reference().init_with_output)(KEY, image)
    network = OnInputs(Impala(channels=(2, 3), sizes=()), 2)
    assert_allclose(jax.jit(network.apply)(params, [image], vector)[..., 0], expected, atol=1e-4)
    full = jax.eval_shape(OnInputs(Impala(), 6).init, KEY, [jnp.zeros((2, 84, 84, 4))], vector)
    assert full["params"]["Dense_0"]["kernel"].shape == (11 * 11 * 32, 512)


def test_motion_is_a_reweighting_of_the_frames():
    frames, vector = np.random.default_rng(0).normal(size=(2, 24, 24, 4)), jnp.zeros((2, 0))
    still = frames.mean(axis=-1, keepdims=True)
    plain, stressed = (OnInputs(Small(sizes=(8,), motion=m), 2) for m in (1, 9))
    reweighted = [3 * (frames - still) + still / 3]
    expected, params = jax.jit(plain.init_with_output)(KEY, reweighted, vector)
    assert_allclose(jax.jit(stressed.apply)(params, [frames], vector), expected, atol=1e-5)
    with pytest.raises(UserError, match="motion=1"):
        stressed.init(KEY, [still], vector)


@pytest.mark.slow
def test_noisy_layers_have_the_mean_and_variance_of_factorised_noise():
    layer, x = NoisyDense(3, 0.5), np.tile(np.float32([1, -2, 0, 2]), (20_000, 1))
    params = layer.init(KEY, x[:1])
    mean, noisy = layer.apply(params, x[:1]), layer.apply(params, x, rngs={"noise": KEY})
    assert_allclose(mean, x[:1] @ params["params"]["mean"]["kernel"], atol=1e-6)
    assert_allclose(noisy.mean(axis=0), mean[0], atol=0.02)
    square = np.sqrt(2 / np.pi)  # The mean square of sign(e) sqrt(|e|).
    assert_allclose(noisy.var(axis=0), 0.25**2 * square * (9 * square + 1), 0.06)


@pytest.mark.parametrize("kind", [MLP, Auto])
def test_bfloat16_keeps_parameters_and_outputs_in_float32(kind):
    inputs = [np.random.default_rng(0).random((2, 6, 6, 2))], jnp.ones((2, 1))
    exact, rounded = (OnInputs(kind(sizes=[8], dtype=t), 2) for t in ("float32", "bfloat16"))
    found, params = jax.jit(rounded.init_with_output)(KEY, *inputs)
    grads = jax.jit(jax.grad(lambda params: rounded.apply(params, *inputs).sum()))(params)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((found, params, grads))} == {"float32"}
    assert 0 < np.abs(found - jax.jit(exact.apply)(params, *inputs)).max() < 0.01


@pytest.mark.parametrize("batch", [(3,), (130,), (20, 7)])
@pytest.mark.parametrize(("inputs", "outputs"), [(9, 4), (4, 9)])
def test_a_bfloat16_product_and_its_gradients_are_exact_except_for_one_rounding(
    batch, inputs, outputs
):
    rng = np.random.default_rng(0)
    shapes = (*batch, inputs), (inputs, outputs), (*batch, outputs)
    narrow = [rng.integers(-99, 100, shape).astype(jnp.bfloat16) for shape in shapes]

    def with_grads(x, kernel, grad):
        product, pull = jax.vjp(bfloat16_matmul, x, kernel)
        return product, *pull(grad)

    x, kernel, grad = (array.astype(int) for array in narrow)
    exact = x @ kernel, grad @ kernel.T, x.reshape(-1, inputs).T @ grad.reshape(-1, outputs)
    for found, wanted in zip(jax.jit(with_grads)(*narrow), exact, strict=True):
        np.testing.assert_array_equal(found, wanted.astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize("shape", [(32, 35), (70, 81)])
def test_convolutions_see_every_pixel(shape):
    network = OnInputs(Auto(sizes=[4], activation="tanh"), 1)

    def value(image):
        return network.init_with_output(KEY, [image], jnp.zeros((1, 0)))[0].sum()

    assert jax.jit(jax.grad(value))(jnp.zeros((1, *shape, 1))).all()


@pytest.mark.slow
def test_gru_matches_flax():
    rng = np.random.default_rng(0)
    inputs, memory, done = (
        rng.normal(size=(6, 2, 3)),
        rng.normal(size=(2, 4)),
        rng.random((6, 2)) < 0.3,
    )
    shapes = jax.eval_shape(GRU(4).init, KEY, inputs, memory, done)["params"]
    ours = jax.tree.map(lambda x: rng.normal(size=x.shape), shapes)
    cell = {}
    for gate, name in enumerate("rzn"):
        part = slice(4 * gate, 4 * gate + 4)
        cell[f"i{name}"] = jax.tree.map(lambda x, part=part: x[..., part], ours["inputs"])
        cell[f"h{name}"] = {"kernel": ours["kernel"][:, part]}
    cell["hn"]["bias"] = ours["bias"]
    found = GRU(4).apply({"params": ours}, inputs, memory, done)
    for time in range(6):
        memory, _ = nn.GRUCell(4).apply({"params": cell}, memory, inputs[time])
        assert_allclose(found[time], memory, atol=1e-5)
        memory = memory * ~done[time, :, None]
