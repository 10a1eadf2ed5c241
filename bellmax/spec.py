"""How observations are packed and actions numbered. Exported policies carry a copy of this file."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bellmax.columns import Column, encode_row
from bellmax.errors import UserError


class Notices:
    """Warnings that are given once each.

    Attributes:
      given: the texts so far.
      is_muted: whether they are only collected.
    """

    def __init__(self) -> None:
        self.given: list[str] = []
        self.is_muted = False

    def warn(self, text: str) -> None:
        """Logs a warning, unless it has been given before."""
        if text not in self.given:
            self.given.append(text)
            if not self.is_muted:
                logging.getLogger("bellmax").warning(text)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of an observation, or of a Tuple action.

    Attributes:
      path: the keys and indices that lead to it in a raw observation.
      kind: numbers, flags, indices that the network turns into one-hot vectors, or a picture.
      shape: its shape in a raw observation.
      starts: of categories, each element's lowest value.
      sizes: of categories, each element's number of values.
      dtype: the type that it is stored in.
      scale: of an image, the value of full brightness.
      channels_first: of an image, whether it is [C, H, W], or a stack of those, [T, C, H, W].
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
        """This field of a raw observation, flat, with categories counted from 0.

        Raises:
          ValueError: if it has another shape, or storing it would make it another value.
        """
        value = np.asarray(obs := self.find(obs))
        if value.shape != self.shape and not self._has_same_order(value.shape):
            raise ValueError(f"expected shape {self.shape}, got {value.shape}")
        value = value.ravel()
        if self.kind == "category":
            value = value - np.asarray(self.starts)
            for index, size in zip(value.tolist(), self.sizes, strict=True):
                if not 0 <= index < size:
                    raise ValueError(f"{obs} is outside the observation space")
                if index % 1:
                    raise ValueError(f"{obs} is a fraction, where the space holds whole numbers")
        elif self.kind == "image" and self.loses(value[None])[0]:
            raise ValueError(
                f"a picture holds whole numbers from 0 to {self.scale:g}, and this one has "
                f"{value.dtype} values from {value.min():g} to {value.max():g}"
            )
        return value.astype(self.dtype, copy=False)

    def _has_same_order(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of another shape is this field flattened, or with other axes of 1."""
        if self.kind == "image" or math.prod(shape) != self.size:
            return False
        own, other = ([n for n in axes if n != 1] for axes in (self.shape, shape))
        return own == other or len(own) == 1 or len(other) == 1

    def loses(self, rows: np.ndarray) -> np.ndarray:
        """Which of B pictures, [B, size], would turn into others when they are stored as bytes."""
        if self.dtype != "uint8" or rows.dtype == np.uint8 or rows.dtype.kind not in "iuf":
            return np.zeros(len(rows), bool)
        inside = ((rows >= 0) & (rows < 256)).all(axis=1)
        is_rescaled = (rows <= 1).all(axis=1) & (rows != np.trunc(rows)).any(axis=1)
        return ~inside | is_rescaled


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
      action_dtype: the type of the environment's own action. Comparisons ignore it.
      action_parts: of a Tuple action, its leaves. Their elements are those of `action_sizes`.
      mask_path: the keys that lead to a mask inside the observation, if it holds one.
        Comparisons ignore it.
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
    action_dtype: str = dataclasses.field(default="int64", compare=False)
    action_parts: tuple[Field, ...] = ()
    mask_path: tuple[str | int, ...] = dataclasses.field(default=(), compare=False)

    @cached_property
    def notices(self) -> Notices:
        """The warnings that have been given about this task's observations and masks."""
        return Notices()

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
        values = [field.read(obs) for field in self.fields]
        if self.has_images:
            for field in self.fields:
                self.note_rounding(field, np.asarray(field.find(obs)))
        if len(values) == 1:
            return values[0].reshape(self.obs_shape)
        return np.concatenate([value.view(self.obs_dtype) for value in values])

    def note_rounding(self, field: Field, values: np.ndarray) -> None:
        """Warns once if a field's values, of any shape, lose fractions when stored as bytes."""
        if field.dtype == "uint8" and values.dtype.kind == "f" and (values % 1).any():
            self.notices.warn(
                "The observation has fractions in a picture of bytes, and they are rounded down. "
                "To keep them, give its space the dtype float32."
            )

    def split(self, obs: np.ndarray) -> list[np.ndarray]:
        """Each field's stored values, [B, size], in packed observations, [B, ...]."""
        flat = obs.reshape(len(obs), math.prod(self.obs_shape))
        values, start = [], 0
        for field in self.fields:
            width = field.size * np.dtype(field.dtype).itemsize // self.obs_dtype.itemsize
            values.append(np.ascontiguousarray(flat[:, start : start + width]).view(field.dtype))
            start += width
        return values

    def pack_checked(self, obs: Any) -> np.ndarray:
        """`pack` for a user's input.

        Raises:
          UserError: if that is no observation, or is not finite.
        """
        try:
            packed = self.pack(obs)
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

    def read_mask(self, mask: Any, xp: Any = np) -> Any:
        """A mask in any usual form as a flag for each action, [A].

        Args:
          mask: A flags. For an action with several elements, also one mask for each, in a tuple
            or end to end. For flags as actions, also Gymnasium's codes: 0 or 1 fixes a flag,
            and 2 leaves it free.
          xp: the array library; `jax.numpy` under `jit`.

        Raises:
          ValueError: if it has none of these forms.
        """
        if self.action_parts and _is_nested(mask):
            try:
                given = [part.find(mask) for part in self.action_parts]
            except (LookupError, TypeError):
                given = []
            if not given or len(mask) != 1 + int(self.action_parts[-1].path[0]):
                raise ValueError("expected one mask for each part of the Tuple action")
            pairs = zip(given, self.action_parts, strict=True)
            return _combine([self._read_flags(one, part.sizes, xp) for one, part in pairs])
        return self._read_flags(mask, self.action_sizes, xp)

    def _read_flags(self, mask: Any, sizes: tuple[int, ...], xp: Any) -> Any:
        """A mask for elements of these sizes, as a flag for each of their combinations."""
        joint, total = math.prod(sizes), sum(sizes)
        if mask is None:
            return xp.ones(joint, bool)
        rows = [xp.asarray(row) for row in _innermost_rows(mask)]
        lengths = tuple(row.size for row in rows)
        for row in rows:
            if row.dtype.kind not in "biuf" or (xp is np and not (row >= 0).all()):
                raise ValueError("expected true or 1 for a legal action, and false or 0 for others")
        if lengths == sizes:
            return _combine([row.ravel() > 0 for row in rows])
        flat = xp.concatenate([row.ravel() for row in rows])
        if lengths == (joint,):
            if joint == total:
                self.notices.warn(
                    f"An action mask of {joint} flags is ambiguous here. It is read as one flag "
                    "for each combination, with the last part varying fastest. If it is one mask "
                    "for each part end to end, give those in a tuple."
                )
            return flat > 0
        if lengths == (total,):
            return _combine(xp.split(flat > 0, np.cumsum(sizes)[:-1]))
        if set(sizes) == {2} and flat.size == len(sizes) > 1 and flat.dtype.kind in "iu":
            if xp is np and not (flat == 2).any():
                self.notices.warn(
                    "An action mask with one number for each flag is ambiguous. It is read as "
                    "Gymnasium does: 0 or 1 fixes the flag, and 2 leaves it free."
                )
            return _combine([xp.stack([code != 1, code != 0]) for code in flat])
        wanted = f"{joint} flags"
        if len(sizes) > 1:
            wanted += f", or one mask for each part, of lengths {sizes}, in a tuple or end to end"
        found = lengths[0] if len(rows) == 1 else f"rows of lengths {lengths}"
        ragged = "a ragged mask with " * (len(set(lengths)) > 1)
        raise ValueError(f"expected {wanted}, got {ragged}{found}")

    def mask_checked(self, mask: Any) -> np.ndarray:
        """A user's mask, in a form that `read_mask` takes, as flags, [A].

        Raises:
          UserError: if it has another form, or allows no action.
        """
        try:
            legal = self.read_mask(mask)
            if not legal.any():
                raise ValueError("it allows no action")
        except ValueError as error:
            raise UserError(
                f"The mask must hold {self.num_actions} flags, in the order of the policy's "
                f"`actions`, and at least one must be true ({error})."
            ) from None
        return legal

    def holds_mask(self, field: Field) -> bool:
        """Whether a field of the observation is its mask, or a part of that."""
        return bool(self.mask_path) and field.path[: len(self.mask_path)] == self.mask_path

    def masks_in(self, obs: np.ndarray) -> np.ndarray:
        """The masks at `mask_path` of packed observations, [B, ...], as flags, [B, A]."""
        leaves = {
            field.path[len(self.mask_path) :]: values.clip(0).reshape(len(obs), *field.shape)
            for field, values in zip(self.fields, self.split(obs), strict=True)
            if self.holds_mask(field)
        }
        legal = np.ones((len(obs), self.num_actions), bool)
        for row in range(len(obs)):
            mask = _nest_tuples({path: np.ceil(x[row]).astype(int) for path, x in leaves.items()})
            legal[row] = self.read_mask(mask)
        return legal

    def action(self, index: Any, xp: Any = np) -> Any:
        """The environment's own action for an agent's index.

        Args:
          index: from 0 to A - 1. The last element of an action varies fastest.
          xp: the array library; `jax.numpy` under `jit`.

        Returns:
          An integer, an array of `action_shape` and `action_dtype`, a tuple of such, or a label.
        """
        if self.action_labels:
            return self.action_labels[index]
        if not self.action_shape:
            if self.action_dtype == "int64":
                return index + self.action_starts[0]
            return _in_space(xp.asarray(index + self.action_starts[0]), (), self.action_dtype)
        digits = xp.array(xp.unravel_index(index, self.action_sizes))
        values = digits + xp.array(self.action_starts)
        if not self.action_parts:
            return _in_space(values, self.action_shape, self.action_dtype)
        leaves, start = {}, 0
        for part in self.action_parts:
            leaves[part.path] = _in_space(values[start : start + part.size], part.shape, part.dtype)
            start += part.size
        return _nest_tuples(leaves)

    def action_array(self, indices: np.ndarray) -> np.ndarray:
        """`action` for indices [B], as one array [B, ...]. Tuple actions are B objects."""
        if self.action_labels:
            return self._label_array[indices]
        if self.action_parts:
            return np.fromiter(map(self.action, indices), object, len(indices))
        if not self.action_shape:
            return (indices + self.action_starts[0]).astype(self.action_dtype, copy=False)
        digits = np.stack(np.unravel_index(indices, self.action_sizes), axis=1)
        values = (digits + self.action_starts).astype(self.action_dtype, copy=False)
        return values.reshape(len(indices), *self.action_shape)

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
        parts = tuple(Field(**tuples(part)) for part in record.get("action_parts", ()))
        nested = {"fields": fields, "columns": columns, "action_parts": parts}
        return cls(**tuples({**record, **nested}))


def _is_nested(mask: Any) -> bool:
    """Whether a mask holds other masks, rather than flags."""
    if getattr(mask, "dtype", object) != object:  # noqa: E721 - NumPy's types are only equal.
        return mask.ndim > 1
    if not isinstance(mask, list | tuple | np.ndarray) or getattr(mask, "ndim", 1) == 0:
        return False
    return any(isinstance(item, list | tuple) or np.ndim(item) for item in mask)


def _innermost_rows(mask: Any) -> list[Any]:
    if _is_nested(mask):
        return [row for item in mask for row in _innermost_rows(item)]
    is_objects = isinstance(mask, np.ndarray) and mask.dtype == object
    return [mask.tolist() if is_objects else mask]


def _combine(masks: Sequence[Any]) -> Any:
    """Which combinations the masks of several elements allow. The last varies fastest."""
    legal = masks[0]
    for mask in masks[1:]:
        legal = (legal[:, None] & mask).ravel()
    return legal


def _in_space(values: Any, shape: tuple[int, ...], dtype: str) -> Any:
    """Whole numbers in a space's shape and type. JAX keeps its own in place of int64."""
    typed = values if dtype == "int64" else values.astype(dtype)
    return typed.reshape(shape)[()]


def _nest_tuples(leaves: Mapping[tuple[Any, ...], Any]) -> Any:
    """Tuples within tuples, from their leaves by path, which come in order."""
    if () in leaves:
        return leaves[()]
    children: dict[Any, dict[tuple[Any, ...], Any]] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    return tuple(_nest_tuples(child) for child in children.values())
