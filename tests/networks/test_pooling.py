import itertools
import math

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bellmax.networks.pooling import adaptive_max_pool, max_pool


def with_ties(rows, columns):
    """Makes images with many equal pixels. They are negative, so that zero padding would show."""
    return np.float32(np.random.default_rng(0).integers(-4, -1, (2, rows, columns, 3)))


def grad_for(shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def with_gradient(pool, image):
    def both(image):
        pooled, pull = jax.vjp(pool, image)
        return pooled, *pull(grad_for(pooled.shape))

    return jax.jit(both)(image)


@pytest.mark.parametrize(("centered", "padding"), [(False, "SAME"), (True, [(1, 1)] * 2)])
@pytest.mark.parametrize("shape", [(8, 7), (1, 6)])
def test_max_pooling_and_its_gradient_match_xla_exactly(shape, centered, padding):
    image = with_ties(*shape)
    found = with_gradient(lambda x: max_pool(x, centered=centered), image)
    expected = with_gradient(lambda x: nn.max_pool(x, (3, 3), (2, 2), padding), image)
    jax.tree.map(assert_array_equal, found, expected)


def windows(side, size):
    count = min(side, size)
    return [(math.floor(i * side / count), math.ceil((i + 1) * side / count)) for i in range(count)]


@pytest.mark.parametrize(("shape", "size"), [((11, 11), 6), ((2, 10), 3), ((4, 3), 1)])
def test_adaptive_pooling_gives_each_window_to_its_first_maximum(shape, size):
    assert windows(11, 6) == [(0, 2), (1, 4), (3, 6), (5, 8), (7, 10), (9, 11)]
    image, (rows, columns) = with_ties(*shape), (windows(side, size) for side in shape)
    pooled, gradient = np.zeros((2, len(rows), len(columns), 3)), np.zeros_like(image)
    grad = grad_for(pooled.shape)
    for b, i, j, c in np.ndindex(pooled.shape):
        pixels = [(b, y, x, c) for y, x in itertools.product(range(*rows[i]), range(*columns[j]))]
        first = max(pixels, key=lambda pixel: image[pixel])
        pooled[b, i, j, c] = image[first]
        gradient[first] += grad[b, i, j, c]
    found = with_gradient(lambda x: adaptive_max_pool(x, size), image)
    assert_array_equal(found[0], pooled)
    assert_allclose(found[1], gradient, atol=1e-6)
