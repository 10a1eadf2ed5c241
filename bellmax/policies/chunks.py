"""Runs a batch in chunks of a few fixed sizes. Exported policies include a copy of this file."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bellmax.policies.prediction import Prediction
from bellmax.spaces.spec import Spec

_CHUNK_SIZES = (1, 8, 64, 512)  # With only these, the network compiles at most four times.
_CHUNK_NUMBERS = 1 << 22  # Limits a chunk's inputs and outputs, and so its temporary arrays.
_OUTPUTS_PER_ACTION = 32  # The size of a typical return distribution.


def predict_in_chunks(spec: Spec, predict: Callable[..., Prediction], *arrays: Any) -> Prediction:
    """Calls `predict` on padded chunks of `arrays`, each [B, ...] or None, and joins the rows."""
    numbers = sum(field.size for field in spec.fields) + _OUTPUTS_PER_ACTION * sum(spec.choices)
    sizes = [size for size in _CHUNK_SIZES if size == 1 or size * numbers <= _CHUNK_NUMBERS]
    total = len(arrays[0])
    joined: dict[str, np.ndarray] = {}
    for start in range(0, max(total, 1), sizes[-1]):  # An empty batch still needs its shapes.
        count = min(sizes[-1], total - start)
        rows, size = slice(start, start + count), next(size for size in sizes if size >= count)
        chunk = predict(*(None if array is None else _pad(array[rows], size) for array in arrays))
        for name, values in vars(chunk).items():
            if values is not None:
                if name not in joined:
                    joined[name] = np.empty((total, *values.shape[1:]), values.dtype)
                joined[name][rows] = values[:count]
    return Prediction(**joined)


def _pad(array: np.ndarray, size: int) -> np.ndarray:
    """Appends rows of zeros until `array` has `size` rows."""
    if len(array) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])
