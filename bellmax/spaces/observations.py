"""Packing each observation into one array. Exported policies include a copy of this file."""

import dataclasses
import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.spaces.columns import Column, encode_row
from bellmax.spaces.fields import Field
from bellmax.spaces.notices import Notices


@dataclasses.dataclass(frozen=True, kw_only=True)
class ObservationSpec:
    """The part of a `Spec` that packs observations. `Spec` describes the attributes."""

    fields: tuple[Field, ...]
    frame_stack: int = 1
    left_out: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()

    @cached_property
    def notices(self) -> Notices:
        """The warnings that have been given about this task's observations and masks."""
        return Notices()

    @cached_property
    def has_images(self) -> bool:
        """Whether any field is an image."""
        return any(field.kind == "image" for field in self.fields)

    @cached_property
    def packs_bytes(self) -> bool:
        """Whether observations are packed as raw bytes, because they mix an image with more."""
        return self.has_images and len(self.fields) > 1

    @cached_property
    def obs_dtype(self) -> np.dtype:
        """The type of a packed observation."""
        return np.dtype("uint8" if self.packs_bytes else self.fields[0].dtype)

    @cached_property
    def slices(self) -> list[slice]:
        """The position of each field in a flattened packed observation."""
        sizes = (field.size * np.dtype(field.dtype).itemsize for field in self.fields)
        edges = [0, *itertools.accumulate(size // self.obs_dtype.itemsize for size in sizes)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @cached_property
    def obs_shape(self) -> tuple[int, ...]:
        """The shape of a packed observation."""
        is_lone_image = self.has_images and not self.packs_bytes
        return self.fields[0].shape if is_lone_image else (self.slices[-1].stop,)

    @cached_property
    def _plain_shape(self) -> tuple[int, ...] | None:
        """The shape of a raw observation that packing would at most cast, if there is one."""
        first = self.fields[0]
        if self.columns or len(self.fields) > 1 or first.path or first.kind == "category":
            return None
        return self.obs_shape

    def pack(self, obs: Any) -> np.ndarray:
        """Packs a raw observation into one array.

        Args:
          obs: an observation as the environment gives it. For a table it is a row: a mapping from
            column names to values, or the values in the order of `columns`.

        Returns:
          An array of `obs_shape` and `obs_dtype`.
        """
        if type(obs) is np.ndarray and obs.shape == self._plain_shape:  # Two fast paths.
            if obs.dtype == self.obs_dtype:
                return obs
            if obs.dtype.kind in "biuf" and not self.has_images:
                return obs.astype(self.obs_dtype)
        if self.columns:
            return encode_row(self.columns, obs)
        return self.pack_batch([np.asarray(field.find(obs))[None] for field in self.fields])[0]

    def pack_batch(self, leaves: list[np.ndarray]) -> np.ndarray:
        """Packs B observations, given the raw values of each field as an array [B, ...]."""
        parts = []
        for field, leaf in zip(self.fields, leaves, strict=True):
            try:
                parts.append(field.convert(leaf))
            except ValueError as error:
                raise ValueError(f"{error}{field.where}") from None
        if len(parts) == 1:
            return parts[0].reshape(-1, *self.obs_shape) if self.has_images else parts[0]
        return np.concatenate([part.view(self.obs_dtype) for part in parts], axis=1)

    def require_finite(self, obs: np.ndarray) -> None:
        """Raises a ValueError that names the field, unless `is_finite(obs)`."""
        if not self.is_finite(obs):
            pairs = zip(self.fields, self.split(obs), strict=True)
            field = next(field for field, values in pairs if not np.isfinite(values).all())
            raise ValueError(f"it holds NaN or infinity{field.where}")

    def is_finite(self, obs: np.ndarray) -> bool:
        """Checks packed observations for infinity and NaN. In a table, NaN is a missing value."""
        if self.columns:
            return not np.isinf(obs).any()
        if self.packs_bytes:
            return all(np.isfinite(values).all() for values in self.split(obs))
        if obs.itemsize == 1:
            return True
        # The dot product is the quicker test, but it can overflow on finite numbers.
        return math.isfinite(np.vdot(obs, obs)) or bool(np.isfinite(obs).all())

    def split(self, obs: np.ndarray) -> list[np.ndarray]:
        """Splits packed observations [B, ...] into the stored values of each field, [B, size]."""
        flat = obs.reshape(-1, math.prod(self.obs_shape))
        pairs = zip(self.fields, self.slices, strict=True)
        return [np.ascontiguousarray(flat[:, part]).view(field.dtype) for field, part in pairs]
