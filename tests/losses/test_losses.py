import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose
from scipy import special

from bellmax import losses
from bellmax.losses import quantile


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32) * 2


def double_loop(quantiles, targets, levels, kappa):
    total = 0.0
    for theta, tau in zip(quantiles, levels, strict=True):
        for y in targets:
            u = float(y) - float(theta)
            if kappa == 0:
                size = abs(u)
            else:
                size = (u * u / 2 if abs(u) <= kappa else kappa * (abs(u) - kappa / 2)) / kappa
            total += abs(tau - (u < 0)) * size / len(targets)
    return total


@pytest.mark.parametrize("kappa", [0, 0.5, 1, 2])
def test_quantile_huber_equals_a_double_loop(kappa):
    quantiles, targets = normal(3, 2, 5), normal(3, 2, 7)
    levels = np.random.default_rng(0).random((3, 2, 5))
    expected = [
        [double_loop(quantiles[b, a], targets[b, a], levels[b, a], kappa) for a in range(2)]
        for b in range(3)
    ]
    assert_allclose(losses.quantile_huber(quantiles, targets, levels, kappa=kappa), expected, 1e-5)


@pytest.mark.parametrize(
    ("kappa", "targets"),
    [
        (0.5, 47),
        (0, 20),
        pytest.param(1, 200, marks=pytest.mark.exhaustive),
        pytest.param(2, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_quantile_huber_and_its_gradient_agree_with_rlax(kappa, targets):
    theta, y, levels = normal(4, 33), normal(4, targets), losses.quantile_levels(33)

    def theirs(theta):
        each = jax.vmap(rlax.quantile_regression_loss, (0, None, 0, None))(theta, levels, y, kappa)
        return each @ jnp.arange(4.0) / (kappa or 1)

    def ours(theta):
        return losses.quantile_huber(theta, y, kappa=kappa) @ jnp.arange(4.0)

    got, expected = (jax.jit(jax.value_and_grad(f))(theta) for f in (ours, theirs))
    assert_allclose(got[0], expected[0], 1e-5)
    assert_allclose(got[1], expected[1], atol=1e-5)


@pytest.mark.slow
def test_the_accelerator_form_of_quantile_huber_equals_the_cpu_form():
    arguments = jnp.array(normal(4, 9)), jnp.array(normal(4, 45)), losses.quantile_levels(9), 0.7
    assert_allclose(
        quantile._sums_at_once(*arguments), quantile._sums_in_blocks(*arguments), atol=1e-4
    )


@pytest.mark.slow
def test_targets_get_no_gradient():
    x = normal(5)
    assert not jax.grad(lambda y: losses.quantile_huber(x, y))(x + 1).any()
    assert not jax.grad(lambda y: losses.td_loss(x, y).sum())(x + 1).any()


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(AssertionError):
        losses.quantile_huber(normal(3, 5), normal(1, 5))
    with pytest.raises(AssertionError):
        losses.td_loss(normal(3, 1), normal(3))


@pytest.mark.parametrize("kappa", [0.5, 1, None])
def test_td_loss_and_its_gradient_agree_with_rlax(kappa):
    q, y = normal(50), normal(50, seed=1)

    def theirs(q):
        return (rlax.l2_loss(y - q) if kappa is None else rlax.huber_loss(y - q, kappa)).sum()

    got = jax.value_and_grad(lambda q: losses.td_loss(q, y, kappa=kappa).sum())(q)
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5), got, jax.value_and_grad(theirs)(q))


def test_td_error_agrees_with_rlax():
    q, next_q, reward = normal(6, 3), normal(6, 3, seed=1), normal(6)
    action, discount = np.arange(6) % 3, np.float32([0.9, 0, 0.9, 0.9, 0, 0.5])
    got = losses.td_error(q, action, reward, discount, losses.masked_max(next_q))
    assert_allclose(got, jax.vmap(rlax.q_learning)(q, action, reward, discount, next_q), 1e-6)


@pytest.mark.parametrize("first", [0, 1])
def test_cosine_embedding(first):
    levels = np.float32([[0, 0.123], [0.5, 1]])
    expected = np.cos(np.pi * np.arange(first, first + 64) * levels[..., None].astype(float))
    assert_allclose(losses.cosine_embedding(levels, first=first), expected, atol=1e-5)


@pytest.mark.parametrize("omega", [1e-6, 1e-4, 1e-2, 1, 5, 1e2, 1e4, 1e6, -3])
def test_mellowmax_is_accurate_in_float32(omega):
    q = normal(4, 300) + 10
    exact = omega * q.astype(float)
    expected = special.logsumexp(exact, axis=-1, b=1 / 300) / omega
    assert_allclose(losses.mellowmax(q, omega), expected, 1e-6)
    gradient = jax.grad(lambda q: losses.mellowmax(q, omega).sum())(q)
    assert_allclose(gradient, special.softmax(exact, axis=-1), atol=1e-5)


@pytest.mark.slow
def test_mellowmax_at_zero_is_the_mean():
    value, gradient = jax.value_and_grad(losses.mellowmax)(jnp.array([1.0, 2, 6]), 0.0)
    assert value == pytest.approx(3)
    assert_allclose(gradient, 1 / 3, 1e-6)


def test_masks_apply_to_the_max_the_count_and_the_log_sum_exp():
    q, mask = [1, 100, 3], [1, 0, 1]
    assert losses.masked_max(q, mask=mask) == 3
    assert losses.mellowmax(q, 1, mask=mask) == pytest.approx(2.4338, abs=1e-4)
    assert losses.cql_penalty(q, 0, mask=mask) == pytest.approx(np.logaddexp(1, 3) - 1)


def test_a_mask_that_allows_nothing_gives_no_nan():
    def total(q):
        mask = np.zeros(3, bool)
        soft = losses.mellowmax(q, 1, mask=mask) + losses.cql_penalty(q, 0, mask=mask)
        return soft + losses.masked_max(q, mask=mask)

    value, gradient = jax.value_and_grad(total)(jnp.array([1.0, 100, 3]))
    assert np.isfinite([value, *gradient]).all()


def test_cql_penalty():
    assert losses.cql_penalty([1, 2, 3], 0) == pytest.approx(2.4076, abs=1e-4)


@pytest.mark.parametrize(
    ("distortion", "setting", "levels", "gamble"),
    [
        (losses.cvar, 0.25, (0.0625, 0.125, 0.1875), -4),
        (losses.wang, -0.75, (0.0772, 0.2266, 0.4699), -1.28),
        (losses.cpw, 0.71, (0.2929, 0.4606, 0.6389), 1.28),
        (losses.power, -2, (0.0914, 0.2063, 0.3700), -2.5),
        (losses.power, 1, (0.5, 0.7071, 0.8660), 5),
    ],
)
def test_distortions(distortion, setting, levels, gamble):
    assert_allclose(distortion([0.25, 0.5, 0.75], setting), levels, atol=1e-4)
    weights = losses.risk_weights([0.5, 0.5], lambda tau: distortion(tau, setting))
    assert weights @ np.array([-4, 8]) == pytest.approx(gamble, abs=5e-3)


def test_cvar_over_an_interval():
    weights = losses.risk_weights(np.full(4, 0.25), lambda tau: losses.cvar(tau, 0.75, low=0.25))
    assert_allclose(weights, [0, 0.5, 0.5, 0], atol=1e-4)
