"""The leaves of observations and actions. Exported policies carry a copy of this file."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np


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
