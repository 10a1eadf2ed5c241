"""Which arrays of an observation are pictures. Environments and importers all ask here."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from bellmax.errors import UserError
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

# By shape and bounds; all arrays that can be, or none; or the fields with these names.
ImageChoice: TypeAlias = Literal["auto"] | bool | tuple[str, ...]
IMAGE_CHOICE_HELP = "Which arrays are pictures: auto, true, false, or fields such as obs.camera."

_AXES = (2, 3, 4)
_SMALLEST_PICTURE = 16  # Smaller byte arrays, such as MiniGrid's, hold codes and not pixels.
_SMALLEST_BOARD = 5
# Fractions on two axes are more often a table of features, unless the array is square or large.
_SMALLEST_SQUARE = 28
_SMALLEST_OBLONG = 64


def is_image(shape: tuple[int, ...], low: float, high: float, dtype: Any) -> bool:
    """Whether an array of this shape and type, with values in these bounds, looks like one."""
    if len(shape) not in _AXES:
        return False
    frame = shape[-3:]
    height, width = frame[1:] if _has_channels_first(shape) else frame[:2]
    side = min(height, width)
    if len(frame) == 3 and side >= _SMALLEST_BOARD and low >= 0 and high <= 1:
        return True
    if side < _SMALLEST_PICTURE or low < -1 or high > 255:
        return False
    if len(frame) == 2 and np.dtype(dtype).kind == "f" and high != 255:
        return side >= (_SMALLEST_SQUARE if height == width else _SMALLEST_OBLONG)
    return True


def read_array(field: Field, low: float, high: float, dtype: Any, pictures: ImageChoice) -> Field:
    """`field` as a picture, if `pictures` makes it one, and otherwise as it is."""
    if pictures == "auto":
        chosen = is_image(field.shape, low, high, dtype)
    else:
        chosen = pictures if isinstance(pictures, bool) else name_of(field) in pictures
    if not chosen or len(field.shape) not in _AXES:
        return field
    is_bytes = low >= 0 and high <= 255 and np.dtype(dtype).kind in "bui"
    return dataclasses.replace(
        field,
        kind="image",
        dtype="uint8" if is_bytes else "float32",
        scale=max(high, 1.0) if high < math.sqrt(np.finfo(np.float32).max) else 1.0,
        channels_first=_has_channels_first(field.shape),
    )


def check_choice(fields: Sequence[Field], pictures: ImageChoice) -> None:
    """Raises UserError if `pictures` asks for one that `fields` do not have."""
    found = [name_of(field) for field in fields if field.kind == "image"]
    absent = [name for name in pictures if name not in found] if isinstance(pictures, tuple) else []
    if absent or (pictures is True and not found):
        possible = [name_of(field) for field in fields if _could_be_picture(field)]
        cure = f"Choose from {', '.join(possible)}." if possible else "Remove it."
        what = f"{absent[0]} is no" if absent else "the observation has no"
        raise UserError(f"--pictures cannot apply: {what} Box of two to four axes. {cure}")


def choice_of(spec: Spec) -> ImageChoice:
    """The value of `pictures` that reads an environment's arrays as `spec` does."""
    if not any(map(_could_be_picture, spec.fields)):
        return "auto"
    return tuple(name_of(field) for field in spec.fields if field.kind == "image") or False


def describe_reading(spec: Spec) -> str:
    """How each array that could be a picture is read, or nothing if there is none."""
    readings = [
        f"{name_of(field)} {list(field.shape)} as "
        + ("a picture" if field.kind == "image" else "plain numbers")
        for field in spec.fields
        if _could_be_picture(field)
    ]
    return ", ".join(readings)


def name_of(field: Field) -> str:
    """`obs`, or a name such as `obs.camera` for a field of a Dict or a Tuple."""
    return ".".join(map(str, ("obs", *field.path)))


def _could_be_picture(field: Field) -> bool:
    return field.kind != "category" and len(field.shape) in _AXES


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-3] < min(shape[-2:])
