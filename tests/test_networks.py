import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bellmax.networks import Auto, ValueNetwork
from bellmax.networks.convolution import as_matmul
from bellmax.networks.recurrent import GRU

KEY = jax.random.key(0)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (4, 2), (6, 3), (3, 2)])
def test_the_matmul_form_is_a_convolution(size, stride):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(2, 13, 17, 3)), rng.normal(size=(size, size, 3, 5))
    layout = ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        image, kernel, (stride,) * 2, "VALID", None, None, layout
    )
    found = jax.jit(as_matmul, static_argnames="stride")(image, kernel, stride=stride)
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(32, 35), (70, 81)])
def test_convolutions_see_every_pixel(shape):
    network = ValueNetwork(Auto(sizes=[4], activation="tanh"), 1)

    def value(image):
        return network.init_with_output(KEY, [image], jnp.zeros((1, 0)))[0].sum()

    assert jax.jit(jax.grad(value))(jnp.zeros((1, *shape, 1))).all()


def test_the_gru_is_flaxs():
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
