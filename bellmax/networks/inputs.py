"""From packed observations to a network's inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.spec import Field, Spec

_BACKGROUND_IMAGES = 64  # The most that a background is the median of.


class Scaler(NamedTuple):
    """Standardises the real-valued features, and after them the pixels: `(x - shift) * scale`."""

    shift: Array
    scale: Array

    @classmethod
    def identity(cls, spec: Spec) -> "Scaler":
        size = sum(field.size for field in spec.fields if field.kind in ("real", "image"))
        return cls(jnp.zeros(size), jnp.ones(size))

    @classmethod
    def fit(cls, spec: Spec, obs: Array) -> "Scaler":
        """From a sample of packed observations, [B, ...]."""
        reals = [value for field, value in _split(spec, obs) if field.kind == "real"]
        few = obs[:: -(-len(obs) // _BACKGROUND_IMAGES)]
        parts = [_fit_reals(jnp.concatenate([jnp.zeros((len(obs), 0)), *reals], axis=-1))]
        parts += [_fit_image(x / f.scale) for f, x in _split(spec, few) if f.kind == "image"]
        return cls(*map(jnp.concatenate, zip(*parts, strict=True)))

    def apply(self, x: Array, start: int) -> Array:
        """Standardises [B, F], whose first column is number `start`."""
        own = slice(start, start + x.shape[-1])
        return (x - self.shift[own]) * self.scale[own]


def _fit_reals(sample: Array) -> tuple[Array, Array]:
    mean = jnp.nan_to_num(jnp.nanmean(sample, axis=0))
    # A feature that has hardly moved yet may do so later, and must not be blown up then.
    reach = jnp.nan_to_num(jnp.abs(sample - mean)).max(axis=0)
    spread = jnp.maximum(jnp.nanstd(sample, axis=0), reach / 3)
    constant = reach <= 1e-4 * jnp.abs(mean) + 1e-12
    return mean, 1 / jnp.where(constant, jnp.maximum(jnp.abs(mean), 1), spread)


def _fit_image(sample: Array) -> tuple[Array, Array]:
    """Without its background, most of a game's screen is zero, and what moves stands out.

    All pixels share one scale, since a convolution treats them alike.
    """
    background = jnp.median(sample, axis=0)
    moved = jnp.abs(sample - background)
    spread = jnp.maximum(jnp.sqrt(jnp.square(moved).mean()), moved.max() / 3)
    return background, jnp.full_like(background, 1 / jnp.maximum(spread, 0.1))


def unpack(spec: Spec, obs: Array, scaler: Scaler | None = None) -> tuple[list[Array], Array]:
    """Packed observations, [B, ...], as images, [B, H, W, C], and one vector, [B, F].

    Before `scaler`, pixels run from 0 to 1. In the vector, real features come first, then flags
    and one-hot categories. A missing number becomes 0, which after scaling is the mean, and sets
    a flag of its own.
    """
    chex.assert_shape(obs, (None, *spec.obs_shape))
    images, reals, flags = [], [jnp.zeros((len(obs), 0))], []
    start = sum(field.size for field in spec.fields if field.kind == "real")
    for field, value in _split(spec, obs):
        if field.kind == "image":
            pixels = value.astype(jnp.float32) / field.scale
            if scaler is not None:
                pixels, start = scaler.apply(pixels, start), start + field.size
            image = pixels.reshape(len(obs), *field.shape)
            if image.ndim == 3:
                image = image[..., None]
            elif field.channels_first:
                image = jnp.moveaxis(image, 1, -1)
            images.append(image)
        elif field.kind == "category":
            owner = np.repeat(np.arange(field.size), field.sizes)
            slot = np.concatenate([np.arange(size) for size in field.sizes])
            flags.append(
                ((value if field.size == 1 else value[:, owner]) == slot).astype(jnp.float32)
            )
        else:
            (reals if field.kind == "real" else flags).append(value)
            if field.gaps:
                flags.append(jnp.isnan(value).astype(jnp.float32))
    real = jnp.concatenate(reals, axis=-1)
    if scaler is not None:
        real = scaler.apply(real, 0)
    if any(field.gaps for field in spec.fields):
        real = jnp.nan_to_num(real)
    return images, jnp.concatenate([real, *flags], axis=-1)


def flat_features(spec: Spec, obs: Array, scaler: Scaler | None = None) -> Array:
    """All that `unpack` gives, end to end: [B, F]."""
    images, vector = unpack(spec, obs, scaler)
    return jnp.concatenate([*(image.reshape(len(obs), -1) for image in images), vector], axis=-1)


def _split(spec: Spec, obs: Array) -> Iterator[tuple[Field, Array]]:
    """Each field's values, flat: [B, size]."""
    flat, start = jnp.reshape(obs, (len(obs), -1)), 0
    for field in spec.fields:
        width = np.dtype(field.dtype).itemsize // spec.obs_dtype.itemsize
        value = flat[:, start : start + field.size * width]
        start += field.size * width
        if width > 1:
            value = jax.lax.bitcast_convert_type(value.reshape(len(obs), -1, width), field.dtype)
        yield field, value
