"""The leaves of observations and actions. Exported policies include a copy of this file."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

MALFORMED = (ValueError, TypeError, LookupError)  # What reading a malformed observation raises.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of an observation, or of a Tuple action.

    Attributes:
      path: the keys and indices that lead to the leaf in a raw observation.
      kind: real numbers, binary flags, categories (which the network one-hot encodes), or an image.
      shape: its shape in a raw observation.
      starts: for categories, the lowest value of each element.
      sizes: for categories, the number of values of each element.
      dtype: the type that it is stored in.
      scale: for an image, the value of full brightness.
      channels_first: for an image, whether it is [C, H, W], or [T, C, H, W] if stacked.
      gaps: for real numbers, whether NaN marks a missing value. The network gets a flag for each.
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

    @cached_property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """The path, joined with dots."""
        return ".".join(map(str, self.path))

    @property
    def where(self) -> str:
        """Words that locate the field in a message. They are empty if it is the only one."""
        return f" at {self.name}" if self.path else ""

    def find(self, obs: Any) -> Any:
        """Returns this field of a raw observation, unchanged."""
        for key in self.path:
            obs = obs[key]
        return obs

    def convert(self, values: np.ndarray) -> np.ndarray:
        """Converts B raw values to their stored form, [B, size], with categories counted from 0.

        Raises:
          ValueError: if they have the wrong shape, or storing one would change it.
        """
        shape = values.shape[1:]
        if shape != self.shape and not self._accepts_shape(shape):
            raise ValueError(f"expected shape {self.shape}, got {shape}")
        values = to_numbers(values).reshape(len(values), self.size)
        if self.kind == "category":
            self._check_categories(values)
            if any(self.starts):
                values = values - np.asarray(self.starts)
        elif self.kind == "image" and any(self.loses(values)):
            raise ValueError(
                f"an image must hold whole numbers from 0 to {self.scale:g}, but this one has "
                f"{values.dtype} values from {values.min():g} to {values.max():g}"
            )
        return np.ascontiguousarray(values, self.dtype)

    def _check_categories(self, values: np.ndarray) -> None:
        # Python's numbers are quicker than NumPy's for the single rows that an environment gives.
        for column, start, size in zip(values.T.tolist(), self.starts, self.sizes, strict=True):
            for value in set(column):
                if not start <= value < start + size:
                    raise ValueError(f"{value} is outside the observation space")
                if value % 1:
                    raise ValueError(f"{value} is a fraction, but the space holds whole numbers")

    def _accepts_shape(self, shape: tuple[int, ...]) -> bool:
        """Checks that `shape` differs from this field's only by flattening, or by axes of 1."""
        if self.kind == "image" or math.prod(shape) != self.size:
            return False
        own, other = ([n for n in axes if n != 1] for axes in (self.shape, shape))
        return own == other or len(own) == 1 or len(other) == 1

    def loses(self, rows: np.ndarray) -> np.ndarray:
        """Flags the images among `rows` [B, size] that storing them as bytes would corrupt."""
        if self.dtype != "uint8" or rows.dtype == np.uint8 or rows.dtype.kind not in "iuf":
            return np.zeros(len(rows), bool)
        return ~((rows >= 0) & (rows < 256) & (rows == np.trunc(rows))).all(axis=1)


def to_numbers(values: np.ndarray) -> np.ndarray:
    """Converts text and Python objects to floats. An array of numbers is returned unchanged."""
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind not in "OUS":
        raise ValueError(f"expected numbers, got {values.dtype}")
    return values.astype(float)


def nest(
    leaves: Mapping[tuple, Any], *, as_dict: Callable = dict, as_tuple: Callable = tuple
) -> Any:
    """Builds nested dicts and tuples from `leaves`, whose keys are the paths of fields."""
    if () in leaves:
        return leaves[()]
    children: dict[str | int, dict] = {}
    for path, leaf in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = leaf
    nested = {key: nest(sub, as_dict=as_dict, as_tuple=as_tuple) for key, sub in children.items()}
    is_tuple = list(nested) == list(range(len(nested)))
    return as_tuple(nested.values()) if is_tuple else as_dict(nested)
