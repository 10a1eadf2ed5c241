"""Images in observations: recognising them in spaces and in data, and converting them to RGB."""

import colorsys
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from bellmax.errors import UserError
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

# "auto" goes by shape and bounds, a boolean decides for all arrays, and a tuple names the images.
ImageChoice: TypeAlias = Literal["auto"] | bool | tuple[str, ...]
IMAGE_CHOICE_HELP = "Which arrays are images: auto, true, false, or fields such as obs.camera."

_AXES = (2, 3, 4)
_SMALLEST_IMAGE = 16  # Smaller byte arrays, such as MiniGrid's, hold codes and not pixels.
_SMALLEST_BOARD = 5
# Floats on two axes are usually a table of features, unless the array is square or large.
_SMALLEST_SQUARE = 28
_SMALLEST_OBLONG = 64


def is_image(shape: tuple[int, ...], low: float, high: float, dtype: DTypeLike) -> bool:
    """Checks whether an array with this shape, these bounds and this type looks like an image."""
    if len(shape) not in _AXES:
        return False
    frame = shape[-3:]
    height, width = frame[1:] if _has_channels_first(shape) else frame[:2]
    side = min(height, width)
    if len(frame) == 3 and side >= _SMALLEST_BOARD and low >= 0 and high <= 1:
        return True
    if side < _SMALLEST_IMAGE or low < -1 or high > 255:
        return False
    if len(frame) == 2 and np.dtype(dtype).kind == "f" and high != 255:
        return side >= (_SMALLEST_SQUARE if height == width else _SMALLEST_OBLONG)
    return True


def read_array(
    field: Field, low: float, high: float, dtype: DTypeLike, choice: ImageChoice
) -> Field:
    """Turns `field` into an image field if `choice` makes it one."""
    if choice == "auto":
        chosen = is_image(field.shape, low, high, dtype)
    else:
        chosen = choice if isinstance(choice, bool) else name_of(field) in choice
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


def check_choice(fields: Sequence[Field], choice: ImageChoice) -> None:
    """Raises UserError if `choice` asks for an image that `fields` do not have."""
    found = [name_of(field) for field in fields if field.kind == "image"]
    absent = [name for name in choice if name not in found] if isinstance(choice, tuple) else []
    if absent or (choice is True and not found):
        possible = [name_of(field) for field in fields if _could_be_image(field)]
        advice = f"Choose from {', '.join(possible)}." if possible else "Remove it."
        what = f"{absent[0]} is not a" if absent else "the observation has no"
        raise UserError(f"--pictures cannot apply: {what} Box of two to four axes. {advice}")


def choice_of(spec: Spec) -> ImageChoice:
    """Returns the choice under which an environment's arrays are read as in `spec`."""
    if not any(map(_could_be_image, spec.fields)):
        return "auto"
    return tuple(name_of(field) for field in spec.fields if field.kind == "image") or False


def describe_reading(spec: Spec) -> str:
    """Says how each array that could be an image is read. The text is empty if there is none."""
    readings = [
        f"{name_of(field)} {list(field.shape)} as "
        + ("an image" if field.kind == "image" else "plain numbers")
        for field in spec.fields
        if _could_be_image(field)
    ]
    return ", ".join(readings)


def to_rgb(field: Field, image: Any) -> np.ndarray:
    """Converts an observed image to RGB. Unless there are three channels, each gets its own hue."""
    image = np.asarray(image)[-1] if len(field.shape) == 4 else image  # A stack's newest frame.
    image = np.atleast_3d(np.moveaxis(image, 0, -1) if field.channels_first else image)
    count = image.shape[-1]
    hues = [colorsys.hsv_to_rgb(index / count, 0.6 * (count > 1), 1) for index in range(count)]
    return (255 / field.scale * image @ (np.eye(3) if count == 3 else hues)).clip(0, 255)


def name_of(field: Field) -> str:
    """Returns `obs`, or a name such as `obs.camera` for a field of a Dict or a Tuple."""
    return ".".join(map(str, ("obs", *field.path)))


def _could_be_image(field: Field) -> bool:
    return field.kind != "category" and len(field.shape) in _AXES


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and shape[-3] < min(shape[-2:])
