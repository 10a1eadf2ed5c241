"""How observations are packed and actions numbered. Exported policies carry a copy of this file."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bellmax.columns import Column, encode_row
from bellmax.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of an observation.

    Attributes:
      path: the keys and indices that lead to it in a raw observation.
      kind: numbers, flags, indices that the network turns into one-hot vectors, or a picture.
      shape: its shape in a raw observation.
      starts: of categories, each element's lowest value.
      sizes: of categories, each element's number of values.
      dtype: the type that it is stored in.
      scale: of an image, the value of full brightness.
      channels_first: of an image with three axes, whether it is [C, H, W].
      gaps: of numbers, whether NaN marks a missing one, which the network is then told of.
    """

    path: tuple[str | int, ...] = ()
    kind: Literal["real", "binary", "category", "image"] = "real"
    shape: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()
    dtype: str = "float32"
    scale: float = 1.0
    channels_first: bool = False
    gaps: bool = False

    @property
    def size(self) -> int:
        """Its number of elements."""
        return math.prod(self.shape)

    def find(self, obs: Any) -> Any:
        """This field of a raw observation, as it is there."""
        for key in self.path:
            obs = obs[key]
        return obs

    def read(self, obs: Any) -> np.ndarray:
        """This field of a raw observation, flat, with categories counted from 0."""
        value = np.asarray(obs := self.find(obs))
        if value.size != self.size or (self.kind == "image" and value.shape != self.shape):
            raise ValueError(f"expected shape {self.shape}, got {value.shape}")
        value = value.ravel()
        if self.kind == "category":
            index = value - np.asarray(self.starts)
            if not all(0 <= i < n for i, n in zip(index.tolist(), self.sizes, strict=True)):
                raise ValueError(f"{obs} is outside the observation space")
            value = index
        return value.astype(self.dtype, copy=False)

    def loses(self, rows: np.ndarray) -> np.ndarray:
        """Which of B pictures, [B, size], would turn into others when they are stored as bytes."""
        if self.dtype != "uint8" or rows.dtype == np.uint8 or rows.dtype.kind not in "iuf":
            return np.zeros(len(rows), bool)
        outside = ((rows < 0) | (rows >= 256)).any(axis=1)
        is_rescaled = (rows <= 1).all(axis=1) & (rows % 1 != 0).any(axis=1)
        return outside | is_rescaled


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The observations and actions of a task.

    Any observation is packed into one array, so replays and loops never see its structure.
    A lone image keeps its shape and type. Other fields are laid end to end as float32, or as
    bytes if an image is among them.

    Attributes:
      fields: the leaves of an observation.
      action_sizes: the number of values of each element of an action. Agents choose an index
        into all their combinations.
      action_starts: the lowest value of each element.
      action_shape: the shape of the environment's own action; () for a plain integer.
      masked: whether the environment says which actions are legal.
      frame_stack: above 1, an observation's first axis holds this many frames, newest last,
        with zeros before an episode's start.
      left_out: the names of fields that a network cannot read, such as text.
      columns: for a table, the column behind each element of a packed observation.
      action_labels: for logs whose actions are not 0, 1, 2, ..., the label of each index.
    """

    fields: tuple[Field, ...]
    action_sizes: tuple[int, ...]
    action_starts: tuple[int, ...] = (0,)
    action_shape: tuple[int, ...] = ()
    masked: bool = False
    frame_stack: int = 1
    left_out: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    action_labels: tuple[Any, ...] = ()

    @cached_property
    def num_actions(self) -> int:
        """A, the number of actions that an agent chooses among."""
        return math.prod(self.action_sizes)

    @cached_property
    def has_images(self) -> bool:
        """Whether any field is a picture."""
        return any(field.kind == "image" for field in self.fields)

    @cached_property
    def packs_bytes(self) -> bool:
        """Whether a packed observation is the bytes of a picture and of other fields."""
        return self.has_images and len(self.fields) > 1

    @cached_property
    def obs_shape(self) -> tuple[int, ...]:
        """The shape of a packed observation."""
        if self.packs_bytes:
            return (sum(field.size * np.dtype(field.dtype).itemsize for field in self.fields),)
        if self.has_images:
            return self.fields[0].shape
        return (sum(field.size for field in self.fields),)

    @cached_property
    def obs_dtype(self) -> np.dtype:
        """The type of a packed observation."""
        return np.dtype("uint8" if self.packs_bytes else self.fields[0].dtype)

    @cached_property
    def _packed_form(self) -> tuple[tuple[int, ...], np.dtype] | None:
        """The shape and type of a raw observation that is its own packed form, if one can be."""
        first = self.fields[0]
        if self.columns or len(self.fields) > 1 or first.path or first.kind == "category":
            return None
        return self.obs_shape, self.obs_dtype

    def pack(self, obs: Any) -> np.ndarray:
        """A raw observation as one array.

        Args:
          obs: as the environment gives it or, for a table, a row: a mapping from column names to
            values, or the values in the order of `columns`.

        Returns:
          An array of `obs_shape` and `obs_dtype`.
        """
        if type(obs) is np.ndarray and (obs.shape, obs.dtype) == self._packed_form:
            return obs
        if self.columns:
            return encode_row(self.columns, obs)
        if len(self.fields) == 1:
            return self.fields[0].read(obs).reshape(self.obs_shape)
        return np.concatenate([field.read(obs).view(self.obs_dtype) for field in self.fields])

    def pack_checked(self, obs: Any) -> np.ndarray:
        """`pack` for a user's input.

        Raises:
          UserError: if that is no observation, or is not finite.
        """
        try:
            packed = self.pack(obs)
            for field in self.fields:
                if field.kind == "image" and field.loses(np.reshape(field.find(obs), (1, -1)))[0]:
                    raise ValueError(f"a picture holds whole numbers from 0 to {field.scale:g}")
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(f"Give one observation, in its raw form ({error}).") from error
        if self.columns:
            is_finite = not np.isinf(packed).any()  # NaN is a missing value.
        elif self.packs_bytes:
            is_finite = all(np.isfinite(field.read(obs)).all() for field in self.fields)
        else:
            is_finite = bool(np.isfinite(packed).all())
        if not is_finite:
            raise UserError("The observation holds NaN or infinity.")
        return packed

    def mask_checked(self, mask: Any) -> np.ndarray:
        """A user's mask as flags, [A].

        Raises:
          UserError: if it has another shape, or allows no action.
        """
        legal = np.asarray(mask, bool)
        if legal.shape != (self.num_actions,) or not legal.any():
            raise UserError(
                f"The mask must hold {self.num_actions} flags, in the order of the policy's "
                "`actions`, and at least one must be true."
            )
        return legal

    def action(self, index: Any, xp: Any = np) -> Any:
        """The environment's own action for an agent's index.

        Args:
          index: from 0 to A - 1. The last element of an action varies fastest.
          xp: the array library; `jax.numpy` under `jit`.

        Returns:
          An integer, an array of `action_shape`, or a label.
        """
        if self.action_labels:
            return self.action_labels[index]
        if not self.action_shape:
            return index + self.action_starts[0]
        digits = xp.array(xp.unravel_index(index, self.action_sizes))
        return (digits + xp.array(self.action_starts)).reshape(self.action_shape)

    def action_array(self, indices: np.ndarray) -> np.ndarray:
        """`action` for indices [B], as one array [B, ...]."""
        if self.action_labels:
            return self._label_array[indices]
        if not self.action_shape:
            return indices + self.action_starts[0]
        digits = np.stack(np.unravel_index(indices, self.action_sizes), axis=1)
        return (digits + self.action_starts).reshape(len(indices), *self.action_shape)

    @cached_property
    def _label_array(self) -> np.ndarray:
        is_mixed = len(set(map(type, self.action_labels))) > 1
        return np.array(self.action_labels, object if is_mixed else None)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Spec":
        """Undoes `dataclasses.asdict` and a trip through JSON."""

        def tuples(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in items.items()}

        fields = tuple(Field(**tuples(field)) for field in record["fields"])
        columns = tuple(Column(**tuples(column)) for column in record.get("columns", ()))
        return cls(**tuples({**record, "fields": fields, "columns": columns}))
