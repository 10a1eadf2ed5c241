"""Estimates the centre and the scale of real-valued features and of images."""

import math

import jax.numpy as jnp
from jax import Array

# The largest magnitude of a standardised feature: when the scale is fitted, and later on.
_LIMIT_AT_FIT, LIMIT = 3, 6
_OUTLIER_DEVIATIONS = 20  # In median absolute deviations. For a Gaussian that is 13 sigma.
_SORTED_ROWS = 256
_SHARE_BEYOND_LIMIT = 0.1  # A robust scale widens while more than this lies beyond the limit.


def varies(low: Array, high: Array) -> Array:
    """Checks whether a range is wider than rounding error."""
    return high - low > 1e-6 * jnp.abs(high) + 1e-12


def without_outliers(sample: Array) -> Array:
    """Replaces the outliers in each column of `sample` [B, F] by NaN.

    The median and the deviation are those of a column's distinct values, so a placeholder such as
    -9999 is an outlier however often it occurs, and a rare flag is none.
    """
    ordered = jnp.sort(sample[:: math.ceil(len(sample) / _SORTED_ROWS)], axis=0)
    distinct = jnp.where(jnp.diff(ordered, axis=0, prepend=-jnp.inf) > 0, ordered, jnp.nan)
    median = jnp.nanmedian(distinct, axis=0)
    deviation = jnp.nanmedian(jnp.abs(distinct - median), axis=0)
    is_far = jnp.abs(sample - median) > _OUTLIER_DEVIATIONS * deviation
    return jnp.where(is_far & varies(median, median + deviation), jnp.nan, sample)


def fit_reals(sample: Array) -> tuple[Array, Array]:
    """Returns the mean and the reciprocal standard deviation of each column. NaN is ignored."""
    mean = jnp.nan_to_num(jnp.nanmean(sample, axis=0))
    # A feature that has hardly moved yet may do so later, and must not be blown up then.
    farthest = jnp.nan_to_num(jnp.abs(sample - mean)).max(axis=0)
    std = jnp.maximum(jnp.nanstd(sample, axis=0), farthest / _LIMIT_AT_FIT)
    has_moved = varies(jnp.nanmin(sample, axis=0), jnp.nanmax(sample, axis=0))
    std = jnp.where(has_moved, std, jnp.maximum(jnp.abs(mean), 1))
    # Inputs that are all 0 would leave every ReLU at 0, where it has no gradient.
    return jnp.where(has_moved.any(), mean, mean - std), 1 / std


def fit_image(sample: Array) -> tuple[Array, Array]:
    """Returns the background, and one scale for all pixels, since a convolution treats them alike.

    Without its background, most of a game's screen is zero, and what moves stands out.
    """
    background = jnp.median(sample, axis=0)
    moved = jnp.abs(sample - background)
    std = jnp.maximum(jnp.sqrt(jnp.square(moved).mean()), moved.max() / _LIMIT_AT_FIT)
    std = jnp.maximum(std, 0.1)
    background = jnp.where(moved.any(), background, background - std)  # As in `fit_reals`.
    return background, jnp.full_like(background, 1 / std)


def widened(
    shift: Array, scale: Array, seen: Array, sample: Array, *, is_robust: bool
) -> tuple[Array, Array, Array]:
    """Adapts to features that begin to vary, or that go far beyond their range.

    Args:
      shift: each feature's centre, [F].
      scale: the reciprocal of its standard deviation, [F].
      seen: its lowest and highest value so far, [2, F].
      sample: more values, [B, F].
      is_robust: whether values beyond `LIMIT` are compressed. If not, the scale must cover all.

    Returns:
      The new `shift`, `scale` and `seen`.
    """
    least, most = jnp.nanmin(sample, axis=0), jnp.nanmax(sample, axis=0)
    low, high = jnp.fmin(seen[0], least), jnp.fmax(seen[1], most)
    begins = varies(low, high) & ~varies(*seen)
    shift = jnp.where(begins, seen[0], shift)
    farthest = jnp.maximum(high - shift, shift - low)
    scale = jnp.where(begins, _LIMIT_AT_FIT / farthest, scale)
    if is_robust:  # A placeholder is the sample's least or greatest value, so it never counts.
        is_beyond = (jnp.abs(sample - shift) * scale > LIMIT) & (least < sample) & (sample < most)
        scale *= jnp.exp(jnp.minimum(_SHARE_BEYOND_LIMIT - is_beyond.mean(axis=0), 0))
    else:
        scale = jnp.where(varies(low, high), jnp.minimum(scale, LIMIT / farthest), scale)
    return shift, scale, jnp.stack([low, high])
