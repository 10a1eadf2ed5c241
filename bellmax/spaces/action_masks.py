"""The forms in which people write action masks. Exported policies carry a copy of this file."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def split_mask(
    mask: Any, sizes: tuple[int, ...], xp: Any, warn: Callable[[str], None]
) -> list[Any]:
    """Reads a mask for an action whose elements have these sizes.

    Args:
      mask: in a form that `Spec.read_mask_parts` lists, or None if all is legal.
      sizes: the number of values of each element.
      xp: the array library.
      warn: hears of a mask that could be read in two ways.

    Returns:
      Each element's flags, [size]. A mask over the combinations gives one array of those.

    Raises:
      ValueError: if it has none of the forms.
    """
    if mask is None:
        return [xp.ones(size, bool) for size in sizes]
    rows = [xp.asarray(row) for row in _innermost_rows(mask)]
    for row in rows:
        if row.dtype.kind not in "biuf" or (xp is np and not (row >= 0).all()):
            raise ValueError("expected true or 1 for a legal action, and false or 0 for others")
    lengths = tuple(row.size for row in rows)
    if lengths == sizes:
        return [row.ravel() > 0 for row in rows]
    flat = xp.concatenate([row.ravel() for row in rows])
    joint, total = math.prod(sizes), sum(sizes)
    is_table = len(set(lengths)) == 1 and (len(sizes) == 1 or np.shape(mask) == sizes)
    if lengths == (joint,) or (flat.size == joint and is_table):
        if lengths == (total,):
            warn(
                f"An action mask of {joint} flags is ambiguous here. It is read as one flag for "
                "each combination, with the last part varying fastest. If it is one mask for each "
                "part end to end, give those in a tuple."
            )
        return [flat > 0]
    if lengths == (total,):
        return list(xp.split(flat > 0, np.cumsum(sizes)[:-1]))
    if set(sizes) == {2} and flat.size == len(sizes) > 1 and flat.dtype.kind in "iu":
        if xp is np and (flat > 2).any():
            raise ValueError("expected 0 or 1 to fix a flag, and 2 to leave it free")
        if xp is np and not (flat == 2).any():
            warn(
                "An action mask with one number for each flag is ambiguous. It is read as "
                "Gymnasium does: 0 or 1 fixes the flag, and 2 leaves it free."
            )
        return [xp.stack([code != 1, code != 0]) for code in flat]
    raise ValueError(_explain_lengths(lengths, sizes))


def join_masks(parts: Sequence[Any]) -> Any:
    """Which combinations the flags of several elements allow. The last varies fastest."""
    legal = parts[0]
    for part in parts[1:]:
        legal = (legal[:, None] & part).ravel()
    return legal


def is_nested(mask: Any) -> bool:
    """Whether a mask holds other masks, rather than flags."""
    if getattr(mask, "dtype", object) != object:  # noqa: E721 - NumPy's types are only equal.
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
        wanted += f", or one mask for each part, of lengths {sizes}, in a tuple or end to end"
    if len(lengths) == 1:
        return f"expected {wanted}, got {lengths[0]}"
    ragged = "a ragged mask with " if len(set(lengths)) > 1 else ""
    return f"expected {wanted}, got {ragged}rows of lengths {lengths}"
