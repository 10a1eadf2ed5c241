"""Turns packed observations into a network's inputs, and standardises them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.networks import feature_scales
from bellmax.networks.feature_scales import fit_image, fit_reals
from bellmax.spaces.fields import Field, nest
from bellmax.spaces.spec import Spec

_BACKGROUND_IMAGES = 64  # The background is the median of at most this many images.
_FARTHEST = 1e9  # Keeps a placeholder finite even if standardising it overflows.

Augment: TypeAlias = Callable[[list[Array]], list[Array]]  # Changes images, each [B, H, W, C].


class Inputs(NamedTuple):
    """A batch of observations in the form that its torso reads.

    Attributes:
      images: the images that `unpack` returns, for a `Torso`.
      vector: the vector that `unpack` returns, for a `Torso`.
      structured: the result of `structure`, for a plain Flax module.
    """

    images: Sequence[Array] = ()
    vector: Any = None
    structured: Any = None


class Scaler(NamedTuple):
    """Standardises the real-valued features, and after them the pixels: `(x - shift) * scale`.

    Attributes:
      shift: each real feature's mean, then each pixel's background, [N].
      scale: the reciprocals of their standard deviations, [N].
      limit: standardised real features beyond this size are compressed. None leaves them alone.
    """

    shift: Array
    scale: Array
    limit: Array | None = None

    @classmethod
    def identity(cls, spec: Spec) -> "Scaler":
        """Returns a scaler that leaves `spec`'s observations unchanged."""
        size = sum(field.size for field in spec.fields if field.kind in ("real", "image"))
        return cls(jnp.zeros(size), jnp.ones(size))

    @classmethod
    def fit(cls, spec: Spec, obs: Array, *, robust: bool = False) -> "Scaler":
        """Fits a scaler to packed observations, [B, ...], ignoring missing values.

        A `robust` one also ignores outliers, and has a `limit`.
        """
        few, reals = obs[:: math.ceil(len(obs) / _BACKGROUND_IMAGES)], real_features(spec, obs)
        parts = [fit_reals(feature_scales.without_outliers(reals) if robust else reals)]
        parts += [fit_image(x / f.scale) for f, x in _split(spec, few) if f.kind == "image"]
        scaler = cls(*map(jnp.concatenate, zip(*parts, strict=True)))
        return scaler.robust() if robust else scaler

    def robust(self) -> "Scaler":
        """Returns a copy that compresses real features beyond 6 standard deviations."""
        return self._replace(limit=jnp.full((), feature_scales.LIMIT, jnp.float32))

    def apply(self, x: Array, start: int) -> Array:
        """Standardises `x` [B, F] with the F statistics from index `start` on."""
        own = slice(start, start + x.shape[-1])
        return (x - self.shift[own]) * self.scale[own]

    def compress(self, x: Array) -> Array:
        """Makes standardised features grow only logarithmically beyond the `limit`, if any."""
        if self.limit is None:
            return x
        within = jnp.clip(x, -self.limit, self.limit)
        return within + jnp.sign(x) * jnp.log(1 + jnp.minimum(jnp.abs(x - within), _FARTHEST))


def real_features(spec: Spec, obs: Array) -> Array:
    """Concatenates the unscaled real features of packed observations [B, ...] into [B, F]."""
    reals = [value for field, value in _split(spec, obs) if field.kind == "real"]
    return jnp.concatenate([jnp.zeros((len(obs), 0)), *reals], axis=-1)


def widen(scaler: Scaler, seen: Array, sample: Array) -> tuple[Scaler, Array]:
    """Adapts a scaler to more real features, [B, F]. `seen` is their range so far, [2, F]."""
    size, is_robust = seen.shape[1], scaler.limit is not None
    shift, scale, seen = feature_scales.widened(
        scaler.shift[:size], scaler.scale[:size], seen, sample, is_robust=is_robust
    )
    shift, scale = scaler.shift.at[:size].set(shift), scaler.scale.at[:size].set(scale)
    return scaler._replace(shift=shift, scale=scale), seen


def unpack(spec: Spec, obs: Array, scaler: Scaler | None = None) -> tuple[list[Array], Array]:
    """Turns packed observations into the inputs of a `Torso`.

    Before `scaler`, pixels run from 0 to 1. In the vector, real features come first, then flags
    and one-hot categories. A missing number becomes 0, which after scaling is the mean, and sets
    a flag of its own.

    Args:
      spec: the task.
      obs: packed observations, [B, ...].
      scaler: standardises the real features and the pixels, if it is given.

    Returns:
      The images, each [B, H, W, C], and one vector of all other features, [B, F].
    """
    chex.assert_shape(obs, (None, *spec.obs_shape))
    images, reals, flags = [], [jnp.zeros((len(obs), 0))], []
    start = sum(field.size for field in spec.fields if field.kind == "real")
    for field, value in _split(spec, obs):
        if field.kind == "image":
            pixels = value.astype(jnp.float32) / field.scale
            if scaler is not None:
                pixels, start = scaler.apply(pixels, start), start + field.size
            images.append(_to_channels_last(field, pixels.reshape(len(obs), *field.shape)))
        elif field.kind == "category":
            dimension = np.repeat(np.arange(field.size), field.sizes)
            category = np.concatenate([np.arange(size) for size in field.sizes])
            repeated = value if field.size == 1 else value[:, dimension]
            flags.append((repeated == category).astype(jnp.float32))
        else:
            (reals if field.kind == "real" else flags).append(value)
            if field.gaps:
                flags.append(jnp.isnan(value).astype(jnp.float32))
    real = jnp.concatenate(reals, axis=-1)
    if scaler is not None:
        real = scaler.compress(scaler.apply(real, 0))
    if any(field.gaps for field in spec.fields):
        real = jnp.nan_to_num(real)
    return images, jnp.concatenate([real, *flags], axis=-1)


def flat_features(spec: Spec, obs: Array, scaler: Scaler | None = None) -> Array:
    """Concatenates everything that `unpack` returns into one vector.

    Args:
      spec: the task.
      obs: packed observations, [B, ...].
      scaler: standardises the real features and the pixels, if it is given.

    Returns:
      The flattened images and then the vector, [B, F].
    """
    images, vector = unpack(spec, obs, scaler)
    return jnp.concatenate([*(image.reshape(len(obs), -1) for image in images), vector], axis=-1)


def structure(
    spec: Spec, obs: Array, scaler: Scaler | None = None, augment: Augment | None = None
) -> Any:
    """Unpacks observations [B, ...] into the environment's own structure and values.

    Categories are int32, and all else is float32. A table has no such structure, and comes as the
    vector of `unpack`.
    """
    if spec.columns:
        return unpack(spec, obs, scaler)[1]
    chex.assert_shape(obs, (None, *spec.obs_shape))
    leaves = {}
    # The index in the scaler of the next field of each kind.
    starts = {"real": 0, "image": sum(field.size for field in spec.fields if field.kind == "real")}
    for field, stored in _split(spec, obs):
        if field.kind == "category":
            value = stored.astype(jnp.int32) + np.array(field.starts, np.int32)
        else:
            value = stored.astype(jnp.float32)
        if scaler is not None and field.kind in starts:
            value = scaler.apply(value / field.scale, starts[field.kind])
            value = scaler.compress(value) if field.kind == "real" else value
            starts[field.kind] += field.size
        leaves[field.path] = value.reshape(len(obs), *field.shape)
    if augment:
        fields = [field for field in spec.fields if field.kind == "image"]
        images = augment([_to_channels_last(field, leaves[field.path]) for field in fields])
        for field, image in zip(fields, images, strict=True):
            leaves[field.path] = _from_channels_last(field, image)
    return nest(leaves)


def _to_channels_last(field: Field, image: Array) -> Array:
    """Converts [B, *field.shape] to [B, H, W, C]. Stacked frames become consecutive channels."""
    if image.ndim == 3:
        return image[..., None]
    if field.channels_first:
        return jnp.moveaxis(image.reshape(len(image), -1, *image.shape[-2:]), 1, -1)
    if image.ndim == 5:
        return jnp.moveaxis(image, 1, 3).reshape(len(image), *image.shape[2:4], -1)
    return image


def _from_channels_last(field: Field, image: Array) -> Array:
    if field.channels_first:
        image = jnp.moveaxis(image, -1, 1)
    elif len(field.shape) == 4:
        image = jnp.moveaxis(image.reshape(*image.shape[:3], field.shape[0], -1), 3, 1)
    return image.reshape(len(image), *field.shape)


def _split(spec: Spec, obs: Array) -> Iterator[tuple[Field, Array]]:
    """Yields each field with its flat values, [B, size]. This is `Spec.split` in JAX."""
    flat = jnp.reshape(obs, (len(obs), -1))
    for field, part in zip(spec.fields, spec.slices, strict=True):
        value = flat[:, part]
        if (width := np.dtype(field.dtype).itemsize // spec.obs_dtype.itemsize) > 1:
            value = jax.lax.bitcast_convert_type(value.reshape(len(obs), -1, width), field.dtype)
        yield field, value
