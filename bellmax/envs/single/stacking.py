"""Stacks of the latest observations, newest last, with zeros before an episode's start."""

import dataclasses

import numpy as np

from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec


def stacked_spec(spec: Spec, depth: int) -> Spec:
    """`spec` with a first axis of `depth` on each field but its mask."""
    if depth == 1:
        return spec
    fields = tuple(f if spec.holds_mask(f) else _stacked_field(f, depth) for f in spec.fields)
    # Of a lone picture, a replay then stores each frame once.
    is_image = spec.has_images and not spec.packs_bytes
    return dataclasses.replace(spec, fields=fields, frame_stack=depth if is_image else 1)


class FrameStack:
    """Turns one copy's packed observations of `spec` into those of `stacked_spec(spec, depth)`."""

    def __init__(self, spec: Spec, depth: int) -> None:
        self._frames = np.zeros((depth, int(np.prod(spec.obs_shape))), spec.obs_dtype)
        self._shape = stacked_spec(spec, depth).obs_shape
        self._blocks, start = [], 0
        for field in spec.fields:
            width = field.size * np.dtype(field.dtype).itemsize // spec.obs_dtype.itemsize
            first = depth - 1 if spec.holds_mask(field) else 0
            self._blocks.append(self._frames[first:, start : start + width])
            start += width

    def clear(self) -> None:
        """Begins an episode."""
        self._frames[:] = 0

    def push(self, obs: np.ndarray) -> np.ndarray:
        """The stack that ends in `obs`, as a new array."""
        self._frames[:-1] = self._frames[1:]
        self._frames[-1] = obs.ravel()
        return np.concatenate([block.ravel() for block in self._blocks]).reshape(self._shape)


def _stacked_field(field: Field, depth: int) -> Field:
    return dataclasses.replace(
        field,
        shape=(depth, *field.shape),
        starts=field.starts * depth,
        sizes=field.sizes * depth,
        channels_first=field.channels_first or (field.kind == "image" and len(field.shape) == 2),
    )
