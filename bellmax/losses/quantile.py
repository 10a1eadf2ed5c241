"""Quantile regression, and IQN's embedding of quantile levels."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bellmax.losses.actions import as_float

_BLOCK = 20  # Targets per pass over the predictions; the fastest of 4 to 40 on a CPU.


def quantile_levels(count: int) -> Array:
    """Returns QR-DQN's quantile levels: the midpoints `(i + 0.5) / count` of slices of [0, 1].

    Args:
      count: the number of quantiles, N.

    Returns:
      The levels in increasing order, [N].
    """
    return (jnp.arange(count) + 0.5) / count


def cosine_embedding(levels: ArrayLike, size: int = 64, *, first: int = 1) -> Array:
    """Embeds a quantile level tau as IQN does: `cos(pi * i * tau)` for `size` consecutive i.

    From Dabney et al. (2018, https://arxiv.org/abs/1806.06923).

    Args:
      levels: quantile levels from 0 to 1, [...].
      size: the number of cosines.
      first: the first i. At 0, the first feature is the constant 1.

    Returns:
      The features, [..., size].
    """
    half_turns = jnp.arange(first, first + size) * as_float(levels)[..., None]
    # XLA's cosine is not vectorised on a CPU, and would take a quarter of IQN's update. This is
    # the sine's series after an exact reduction to [-pi / 2, pi / 2], good to 1e-9.
    angle = jnp.pi * (0.5 - jnp.abs(half_turns - 2 * jnp.floor(half_turns / 2 + 0.5)))
    series = jnp.zeros_like(angle)
    for k in reversed(range(7)):
        series = series * angle**2 + (-1) ** k / math.factorial(2 * k + 1)
    return angle * series


def quantile_huber(
    quantiles: ArrayLike,
    targets: ArrayLike,
    levels: ArrayLike | None = None,
    *,
    kappa: float | Array = 1.0,
) -> Array:
    """Computes the quantile Huber loss of QR-DQN and IQN.

        u_ij = targets_j - quantiles_i
        loss = sum_i mean_j |levels_i - 1[u_ij < 0]| * huber(u_ij, kappa) / kappa

    The loss is a sum over the predictions, so it grows with N. Only `quantiles` gets a gradient.
    The minimiser is the true quantile only as `kappa` nears 0 (Dabney et al., 2018,
    https://arxiv.org/abs/1710.10044).

    Args:
      quantiles: predictions, [..., N].
      targets: equally likely outcomes, [..., N'].
      levels: the predictions' levels, [N] or [..., N]; by default `quantile_levels(N)`.
      kappa: the Huber threshold. At 0, `|u|` takes the place of `huber / kappa`. A JAX scalar must
        be positive.

    Returns:
      The loss, [...].

    Raises:
      ValueError: if `kappa` is negative.
    """
    if isinstance(kappa, Array):
        return kappa * quantile_huber(
            as_float(quantiles) / kappa, as_float(targets) / kappa, levels
        )
    if kappa < 0:
        raise ValueError(f"kappa must be at least 0, not {kappa}.")
    quantiles, targets = as_float(quantiles), as_float(targets)
    chex.assert_shape(targets, (*quantiles.shape[:-1], None))
    levels = quantile_levels(quantiles.shape[-1]) if levels is None else as_float(levels)
    chex.assert_equal_shape_suffix([quantiles, levels], levels.ndim)
    dtype = jnp.result_type(quantiles, targets, jnp.float32)
    return _loss(quantiles.astype(dtype), targets.astype(dtype), levels.astype(dtype), kappa)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _loss(quantiles: Array, targets: Array, levels: Array, kappa: float) -> Array:
    return _loss_and_gradient(quantiles, targets, levels, kappa)[0]


@_loss.defjvp
def _loss_jvp(kappa: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    quantiles, targets, levels = primals
    loss, gradient = _loss_and_gradient(quantiles, targets, levels, kappa)
    return loss, (gradient * tangents[0]).sum(axis=-1)


def _loss_and_gradient(
    quantiles: Array, targets: Array, levels: Array, kappa: float
) -> tuple[Array, Array]:
    loss, grad = jax.lax.platform_dependent(
        quantiles,
        jax.lax.stop_gradient(targets),
        levels,
        cpu=functools.partial(_sums_in_blocks, kappa=kappa),
        default=functools.partial(_sums_at_once, kappa=kappa),
    )
    scale = 1 / (2 * targets.shape[-1] * (kappa or 1))
    return scale * loss.sum(axis=-1), -scale * grad


def _terms(error: Array, levels: Array, kappa: float) -> tuple[Array, Array]:
    """Computes each prediction-target pair's loss, and its derivative with respect to the error.

    The caller halves both, and divides them by `kappa` unless that is 0.
    """
    clipped = jnp.clip(error, -kappa, kappa) if kappa else jnp.sign(error)
    # Weighted by twice |level - 1[error < 0]|. It is faster without a comparison.
    grad = clipped + (2 * levels - 1) * jnp.abs(clipped)
    return grad * (error - clipped / 2 if kappa else error), grad


def _sums_at_once(
    quantiles: Array, targets: Array, levels: Array, kappa: float
) -> tuple[Array, Array]:
    loss, grad = _terms(targets[..., None, :] - quantiles[..., None], levels[..., None], kappa)
    return loss.sum(axis=-1), grad.sum(axis=-1)


def _sums_in_blocks(
    quantiles: Array, targets: Array, levels: Array, kappa: float
) -> tuple[Array, Array]:
    """Computes the sums of `_sums_at_once` without the [..., N, N'] array of all pairs.

    XLA would write that array to memory on a CPU. The two sums are carried as one complex number,
    because a CPU kernel has a single output.
    """

    def add(sums: Array, block: Array) -> tuple[Array, None]:
        loss, grad = sums.real, sums.imag
        for target in block:
            more_loss, more_grad = _terms(target - quantiles, levels, kappa)
            loss, grad = loss + more_loss, grad + more_grad
        return jax.lax.complex(loss, grad), None

    columns = jnp.moveaxis(targets, -1, 0)[..., None]
    rest = len(columns) % _BLOCK
    zeros = jnp.zeros_like(quantiles)
    sums, _ = add(jax.lax.complex(zeros, zeros), columns[:rest])
    if len(columns) > rest:
        sums, _ = jax.lax.scan(add, sums, columns[rest:].reshape(-1, _BLOCK, *columns.shape[1:]))
    return sums.real, sums.imag
