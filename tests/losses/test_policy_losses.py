import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
import scipy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bellmax import losses

returns = jax.jit(losses.lambda_returns)


def test_lambda_returns_by_hand():
    no = [False] * 3
    found = returns(np.array([1, 0, 2]), np.array([2, 3, 4]), no, no, gamma=0.9, trace_lambda=0.5)
    assert_allclose(found, [3.6415, 3.87, 5.6], 1e-6)


def test_a_time_limit_bootstraps_and_hides_the_next_episode():
    cut = [False, True, False]
    found = losses.lambda_returns([1, 1, 100], [7, 5, 0], [0] * 3, cut, gamma=0.9, trace_lambda=1)
    assert_allclose(found[:2], [5.95, 5.5], 1e-6)


@given(st.integers(0, 2**32), st.sampled_from([0.0, 0.3, 1.0]))
def test_lambda_returns_agree_with_rlax(seed, trace):
    rng = np.random.default_rng(seed)
    reward, value = rng.normal(size=(2, 9, 3))
    ends, cuts = rng.random((2, 9, 3)) < 0.2
    expected = theirs(reward, 0.9 * ~ends, value, trace * ~cuts)
    found = returns(reward, value, ends, cuts, gamma=0.9, trace_lambda=trace)
    assert_allclose(found, expected, atol=1e-5)


theirs = jax.jit(jax.vmap(rlax.lambda_returns, 1, 1))


@pytest.mark.slow
def test_categorical_functions_reduce_over_actions_only():
    first, second = np.random.default_rng(0).normal(size=(2, 2, 3, 4)) * 3
    p, q, action = (
        scipy.special.softmax(first, -1),
        scipy.special.softmax(second, -1),
        np.ones((2, 3), int),
    )
    assert_allclose(losses.categorical_entropy(first), scipy.stats.entropy(p, axis=-1), 1e-4)
    assert_allclose(losses.categorical_kl(first, second), scipy.stats.entropy(p, q, axis=-1), 1e-4)
    assert_allclose(losses.categorical_log_prob(first, action), np.log(p[..., 1]), 1e-4)
    assert_allclose(losses.likelihood_ratio(first, second, action), (p / q)[..., 1], 1e-4)
    drawn = losses.categorical_sample(np.tile(first[0, 0], (50, 200, 1)), jax.random.key(0))
    assert_allclose(np.bincount(drawn.ravel(), minlength=4) / 10_000, p[0, 0], atol=0.015)


@pytest.mark.parametrize("epsilon", [0, 0.2])
def test_the_mixed_policy_honours_a_mask(epsilon):
    def logits(x):
        return losses.mixed_logits(x, epsilon, mask=[True, False, True])

    def objective(x):
        return losses.categorical_entropy(logits(x)) + losses.categorical_log_prob(logits(x), 0)

    x = jnp.log(jnp.array([1.0, 50, 3]))
    expected = (1 - epsilon) * np.array([0.25, 0, 0.75]) + epsilon * np.array([0.5, 0, 0.5])
    assert_allclose(np.exp(logits(x)), expected, 1e-6)
    assert_allclose(losses.categorical_entropy(logits(x)), scipy.stats.entropy(expected), 1e-6)
    assert losses.categorical_kl(logits(x), logits(x)) == 0
    gradient = jax.grad(objective)(x).tolist()
    assert gradient[1] == 0 and gradient[0] == pytest.approx(-gradient[2], 1e-4) != 0


def test_the_clipped_objective_agrees_with_rlax():
    ratio, advantage = jnp.linspace(0.5, 1.5, 12), jnp.tile(jnp.array([1.0, -2]), 6)
    ours = jax.value_and_grad(lambda r: -losses.clipped_objective(r, advantage, 0.2).mean())
    rlaxs = jax.value_and_grad(lambda r: rlax.clipped_surrogate_pg_loss(r, advantage, 0.2))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5), ours(ratio), rlaxs(ratio))
