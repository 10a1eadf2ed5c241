"""Reading action masks in their usual forms. Exported policies include a copy of this file."""

import dataclasses
import math
from types import ModuleType
from typing import Any

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.actions import ActionSpec
from bellmax.spaces.fields import Field, nest
from bellmax.spaces.observations import ObservationSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskSpec(ActionSpec, ObservationSpec):
    """The part of a `Spec` that reads action masks. `Spec` describes the attributes."""

    masked: bool = False
    mask_path: tuple[str | int, ...] = dataclasses.field(default=(), compare=False)

    def allows_any(self, mask: Any) -> Any:
        """Checks whether each of the masks [..., A] allows an action, in NumPy or in JAX."""
        if self.lists_actions:
            return mask.any(axis=-1)
        dimension = np.repeat(np.arange(len(self.choices)), self.choices)
        in_dimension = dimension == np.arange(len(self.choices))[:, None]
        return (mask[..., None, :] & in_dimension).any(axis=-1).all(axis=-1)

    def read_mask(self, mask: Any, xp: ModuleType = np) -> Any:
        """Converts a mask in any form that `read_mask_parts` takes to a flag per action, [A]."""
        is_plain = type(mask) is np.ndarray and mask.shape == self.action_sizes == (mask.size,)
        if is_plain and mask.dtype.kind in "biu" and min(mask.tolist()) >= 0:  # A fast path.
            return mask.astype(bool)
        legal, *others = parts = self.read_mask_parts(mask, xp)
        if self.lists_actions:
            for part in others:
                legal = (legal[:, None] & part).ravel()
            return legal
        if len(parts) != len(self.choices):
            raise ValueError("with so many actions, it needs one mask for each action dimension")
        return xp.concatenate(parts)

    def read_mask_parts(self, mask: Any, xp: ModuleType = np) -> list[Any]:
        """Converts a mask in any usual form to the flags of each action dimension.

        Args:
          mask: one flag per action, or None to allow all. An action with several dimensions may
            instead have one mask per dimension, in a tuple or concatenated. MultiBinary actions
            may have Gymnasium's codes, where 0 or 1 fixes a bit and 2 leaves it free.
          xp: the array library, which is `jax.numpy` under `jit`.

        Returns:
          An array [size] for each of `action_sizes`. If the mask is over the combinations of
            several dimensions, those share one array.

        Raises:
          ValueError: if the mask has none of these forms.
        """
        if not (self.action_parts and is_nested(mask)):
            return self._split_mask(mask, self.action_sizes, xp)
        try:
            given = [(part.find(mask), part.sizes) for part in self.action_parts]
        except (LookupError, TypeError):
            given = []
        if not given or len(mask) != 1 + int(self.action_parts[-1].path[0]):
            raise ValueError("expected one mask for each part of the Tuple action")
        return [flags for part, sizes in given for flags in self._split_mask(part, sizes, xp)]

    def _split_mask(self, mask: Any, sizes: tuple[int, ...], xp: ModuleType) -> list[Any]:
        """Does the work of `read_mask_parts` for action dimensions of the given `sizes`."""
        if mask is None:
            return [xp.ones(size, bool) for size in sizes]
        rows = [xp.asarray(row).ravel() for row in _innermost_rows(mask)]
        for row in rows:
            if row.dtype.kind not in "biuf" or (xp is np and not (row >= 0).all()):
                raise ValueError("expected true or 1 for a legal action, and false or 0 for others")
        lengths = tuple(row.size for row in rows)
        if lengths == sizes:
            return [row > 0 for row in rows]
        flat, joint, total = xp.concatenate(rows), math.prod(sizes), sum(sizes)
        is_table = len(set(lengths)) == 1 and (len(sizes) == 1 or np.shape(mask) == sizes)
        if lengths == (joint,) or (flat.size == joint and is_table):
            if lengths == (total,):
                self.notices.warn(
                    f"An action mask of {joint} flags is ambiguous here. It is read as one flag "
                    "for each combination, with the last dimension varying fastest. If you meant "
                    "one mask for each dimension, give them in a tuple."
                )
            return [flat > 0]
        if lengths == (total,):
            return list(xp.split(flat > 0, np.cumsum(sizes)[:-1]))
        if set(sizes) == {2} and flat.size == len(sizes) > 1 and flat.dtype.kind in "iu":
            if xp is np and (flat > 2).any():
                raise ValueError("expected 0 or 1 to fix a bit, and 2 to leave it free")
            if xp is np and not (flat == 2).any():
                self.notices.warn(
                    "An action mask with one number for each bit is ambiguous. It is read as in "
                    "Gymnasium: 0 or 1 fixes the bit, and 2 leaves it free."
                )
            return [xp.stack([code != 1, code != 0]) for code in flat]
        raise ValueError(_explain_lengths(lengths, sizes))

    def mask_checked(self, mask: Any) -> np.ndarray:
        """Reads a user's mask, and raises UserError if it is malformed or allows no action."""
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
                f"The mask must hold {self.num_actions} flags, in the order of the policy's "
                f"`actions`, and at least one must be true ({error})."
            ) from None
        return legal

    def holds_mask(self, field: Field) -> bool:
        """Checks whether a field of the observation is the action mask, or a part of it."""
        return bool(self.mask_path) and field.path[: len(self.mask_path)] == self.mask_path

    def find_mask(self, obs: Any) -> Any:
        """Returns the mask at `mask_path` of a raw observation, unchanged."""
        return Field(path=self.mask_path).find(obs)

    def masks_in(self, obs: np.ndarray) -> np.ndarray:
        """Reads the masks at `mask_path` of packed observations [B, ...] as flags, [B, A]."""
        leaves = {
            field.path[len(self.mask_path) :]: values.clip(0).reshape(len(obs), *field.shape)
            for field, values in zip(self.fields, self.split(obs), strict=True)
            if self.holds_mask(field)
        }
        legal = np.ones((len(obs), sum(self.choices)), bool)
        for row in range(len(obs)):
            mask = nest({path: np.ceil(x[row]).astype(int) for path, x in leaves.items()})
            legal[row] = self.read_mask(mask)
        return legal


def is_nested(mask: Any) -> bool:
    """Checks whether a mask holds other masks, rather than flags."""
    if getattr(mask, "dtype", object) != object:  # noqa: E721 - NumPy's types need `==`.
        return mask.ndim > 1
    if not isinstance(mask, list | tuple | np.ndarray) or getattr(mask, "ndim", 1) == 0:
        return False
    return any(isinstance(item, list | tuple) or np.ndim(item) for item in mask)


def _innermost_rows(mask: Any) -> list[Any]:
    if is_nested(mask):
        return [row for item in mask for row in _innermost_rows(item)]
    is_objects = isinstance(mask, np.ndarray) and mask.dtype == object
    return [mask.tolist() if is_objects else mask]


def _explain_lengths(lengths: tuple[int, ...], sizes: tuple[int, ...]) -> str:
    wanted = f"{math.prod(sizes)} flags"
    if len(sizes) > 1:
        wanted += f", or one mask per dimension, of lengths {sizes}, in a tuple or concatenated"
    if len(lengths) == 1:
        return f"expected {wanted}, got {lengths[0]}"
    ragged = "a ragged mask with " if len(set(lengths)) > 1 else ""
    return f"expected {wanted}, got {ragged}rows of lengths {lengths}"
