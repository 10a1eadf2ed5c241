"""How observations are packed and actions numbered. Exported policies carry a copy of this file."""

import dataclasses
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.action_masks import is_nested, join_masks, split_mask
from bellmax.spaces.columns import Column, encode_row
from bellmax.spaces.fields import Field
from bellmax.spaces.notices import Notices

MOST_LISTED_ACTIONS = 100_000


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
    def lists_actions(self) -> bool:
        """Whether scores and masks have an entry for each action, as they do up to 100,000.

        Beyond that they have one for each value of each part of an action, end to end.
        """
        return self.num_actions <= MOST_LISTED_ACTIONS

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The lengths of the stretches of a row of scores, in each of which one is chosen."""
        return (self.num_actions,) if self.lists_actions else self.action_sizes

    def require_listed(self, what: str) -> None:
        """Raises a UserError that begins with `what`, unless the spec `lists_actions`."""
        if not self.lists_actions:
            raise UserError(
                f"{what} at most {MOST_LISTED_ACTIONS:,} actions, and this task has "
                f"{self.num_actions:,}."
            )

    def allows_any(self, mask: Any) -> Any:
        """Whether masks, [..., A], leave an action. The arrays may be NumPy's or JAX's."""
        if self.lists_actions:
            return mask.any(axis=-1)
        owner = np.repeat(np.arange(len(self.choices)), self.choices)
        in_part = owner == np.arange(len(self.choices))[:, None]
        return (mask[..., None, :] & in_part).any(axis=-1).all(axis=-1)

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

    def read_mask_parts(self, mask: Any, xp: Any = np) -> list[Any]:
        """A mask in any usual form as the flags of each element of an action.

        Args:
          mask: A flags. For an action with several elements, also one mask for each, in a tuple
            or end to end. For flags as actions, also Gymnasium's codes: 0 or 1 fixes a flag,
            and 2 leaves it free. None allows all.
          xp: the array library; `jax.numpy` under `jit`.

        Returns:
          An array [size] for each of `action_sizes`. Where the mask is over the combinations of
            several elements, those have one array together.

        Raises:
          ValueError: if it has none of these forms.
        """
        if not (self.action_parts and is_nested(mask)):
            return split_mask(mask, self.action_sizes, xp, self.notices.warn)
        try:
            given = [part.find(mask) for part in self.action_parts]
        except (LookupError, TypeError):
            given = []
        if not given or len(mask) != 1 + int(self.action_parts[-1].path[0]):
            raise ValueError("expected one mask for each part of the Tuple action")
        flags = []
        for own, part in zip(given, self.action_parts, strict=True):
            flags += split_mask(own, part.sizes, xp, self.notices.warn)
        return flags

    def read_mask(self, mask: Any, xp: Any = np) -> Any:
        """A mask that `read_mask_parts` takes, as a flag for each action, [A]."""
        is_plain = type(mask) is np.ndarray and mask.shape == self.action_sizes == (mask.size,)
        if is_plain and mask.dtype.kind in "biu" and min(mask.tolist()) >= 0:  # Only for speed.
            return mask.astype(bool)
        parts = self.read_mask_parts(mask, xp)
        if self.lists_actions:
            return join_masks(parts)
        if len(parts) != len(self.choices):
            raise ValueError("with so many actions, it needs one mask for each part of an action")
        return xp.concatenate(parts)

    def mask_checked(self, mask: Any) -> np.ndarray:
        """A user's mask, in a form that `read_mask` takes, as flags, [A].

        Raises:
          UserError: if it has another form, or allows no action.
        """
        try:
            legal = self.read_mask(mask)
            if not self.allows_any(legal):
                raise ValueError("it allows no action")
        except ValueError as error:
            if not self.lists_actions:
                raise UserError(
                    f"Give a mask for each part of an action, of lengths {self.action_sizes}, and "
                    "allow a value in each."
                ) from None
            raise UserError(
                f"The mask must hold {sum(self.choices)} flags, in the order of the policy's "
                f"`actions`, and at least one must be true ({error})."
            ) from None
        return legal

    def holds_mask(self, field: Field) -> bool:
        """Whether a field of the observation is its mask, or a part of that."""
        return bool(self.mask_path) and field.path[: len(self.mask_path)] == self.mask_path

    def find_mask(self, obs: Any) -> Any:
        """The mask at `mask_path` of a raw observation, as it is there."""
        return Field(path=self.mask_path).find(obs)

    def masks_in(self, obs: np.ndarray) -> np.ndarray:
        """The masks at `mask_path` of packed observations, [B, ...], as flags, [B, A]."""
        leaves = {
            field.path[len(self.mask_path) :]: values.clip(0).reshape(len(obs), *field.shape)
            for field, values in zip(self.fields, self.split(obs), strict=True)
            if self.holds_mask(field)
        }
        legal = np.ones((len(obs), sum(self.choices)), bool)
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

    def to_json(self) -> dict[str, Any]:
        """Its saved form. A spec that format 1 could already describe is written as it was."""
        record = dataclasses.asdict(self)
        for name in ("action_dtype", "action_parts", "mask_path"):
            if record[name] == getattr(Spec, name):
                del record[name]
        for column in record["columns"]:
            for name in ("span", "date_format"):
                if column[name] is None:
                    del column[name]
        return record

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Spec":
        """Undoes `to_json` and a trip through JSON."""

        def tuples(items: Mapping[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in items.items()}

        fields = tuple(Field(**tuples(field)) for field in record["fields"])
        columns = tuple(Column(**tuples(column)) for column in record.get("columns", ()))
        parts = tuple(Field(**tuples(part)) for part in record.get("action_parts", ()))
        nested = {"fields": fields, "columns": columns, "action_parts": parts}
        return cls(**tuples({**record, **nested}))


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
