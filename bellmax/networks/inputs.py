"""From packed observations to a network's inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.spec import Field, Spec


class Scaler(NamedTuple):
    """Standardises the real-valued features: `(x - shift) * scale`."""

    shift: Array
    scale: Array

    @classmethod
    def identity(cls, spec: Spec) -> "Scaler":
        size = sum(field.size for field in spec.fields if field.kind == "real")
        return cls(jnp.zeros(size), jnp.ones(size))

    @classmethod
    def fit(cls, spec: Spec, obs: Array) -> "Scaler":
        """From a sample of packed observations, [B, ...]."""
        reals = [value for field, value in _split(spec, obs) if field.kind == "real"]
        if not reals:
            return cls.identity(spec)
        sample = jnp.concatenate(reals, axis=-1)
        mean = jnp.nan_to_num(jnp.nanmean(sample, axis=0))
        # A feature that has hardly moved yet may do so later, and must not be blown up then.
        reach = jnp.nan_to_num(jnp.abs(sample - mean)).max(axis=0)
        spread = jnp.maximum(jnp.nanstd(sample, axis=0), reach / 3)
        constant = reach <= 1e-4 * jnp.abs(mean) + 1e-12
        return cls(mean, 1 / jnp.where(constant, jnp.maximum(jnp.abs(mean), 1), spread))


def unpack(spec: Spec, obs: Array, scaler: Scaler | None = None) -> tuple[list[Array], Array]:
    """Packed observations, [B, ...], as images, [B, H, W, C] in [0, 1], and one vector, [B, F].

    In the vector, real features come first, then flags and one-hot categories. A missing number
    becomes 0, which after scaling is the mean, and sets a flag of its own.
    """
    chex.assert_shape(obs, (None, *spec.obs_shape))
    images, reals, flags = [], [jnp.zeros((len(obs), 0))], []
    for field, value in _split(spec, obs):
        if field.kind == "image":
            image = value.reshape(len(obs), *field.shape)
            if image.ndim == 3:
                image = image[..., None]
            elif field.channels_first:
                image = jnp.moveaxis(image, 1, -1)
            images.append(image.astype(jnp.float32) / field.scale)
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
        real = (real - scaler.shift) * scaler.scale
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
