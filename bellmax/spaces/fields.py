"""The leaves of observations and actions. Exported policies include a copy of this file."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np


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

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def find(self, obs: Any) -> Any:
        """Returns this field of a raw observation, unchanged."""
        for key in self.path:
            obs = obs[key]
        return obs

    def read(self, obs: Any) -> np.ndarray:
        """Returns this field of a raw observation as a flat array, with categories counted from 0.

        Raises:
          ValueError: if it has the wrong shape, or storing it would change its value.
        """
        value = np.asarray(obs := self.find(obs))
        if value.shape != self.shape and not self._accepts_shape(value.shape):
            raise ValueError(f"expected shape {self.shape}, got {value.shape}")
        value = value.ravel()
        if self.kind == "category":
            value = value - np.asarray(self.starts)
            for index, size in zip(value.tolist(), self.sizes, strict=True):
                if not 0 <= index < size:
                    raise ValueError(f"{obs} is outside the observation space")
                if index % 1:
                    raise ValueError(f"{obs} is a fraction, but the space holds whole numbers")
        elif self.kind == "image" and self.loses(value[None])[0]:
            raise ValueError(
                f"an image must hold whole numbers from 0 to {self.scale:g}, but this one has "
                f"{value.dtype} values from {value.min():g} to {value.max():g}"
            )
        return value.astype(self.dtype, copy=False)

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
        inside = ((rows >= 0) & (rows < 256)).all(axis=1)
        is_rescaled = (rows <= 1).all(axis=1) & (rows != np.trunc(rows)).any(axis=1)
        return ~inside | is_rescaled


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
