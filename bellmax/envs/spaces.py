"""Converting Gymnasium spaces to a `Spec`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.errors import UserError
from bellmax.spec import Field, Spec

_MOST_ACTIONS = 100_000
_SMALLEST_PICTURE = 16  # Smaller byte arrays, such as MiniGrid's, hold codes and not pixels.
_SMALLEST_GRID = 5


def spec_of(observations: spaces.Space, actions: spaces.Space, *, masked: bool = False) -> Spec:
    """The Spec of a Gymnasium environment with these spaces."""
    if isinstance(actions, spaces.MultiBinary):
        actions = spaces.MultiDiscrete(np.full(actions.shape, 2))
    if not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
        kind = "continuous" if isinstance(actions, spaces.Box) else type(actions).__name__
        raise UserError(
            f"Bellmax needs discrete actions, and this environment's are {kind}. Choose another "
            "environment, or wrap this one so that its action space is Discrete."
        )
    starts, sizes = _ranges(actions)
    if math.prod(sizes) > _MOST_ACTIONS:
        raise UserError(
            f"This environment has {math.prod(sizes):,} different actions, and the limit is "
            f"{_MOST_ACTIONS:,}. Wrap it to offer fewer."
        )
    found = list(_fields(observations, (), optional=False))
    fields = tuple(field for field in found if isinstance(field, Field))
    if not fields:
        raise UserError("This environment's observations hold no numbers. Wrap it to encode them.")
    return Spec(
        fields=fields,
        action_sizes=sizes,
        action_starts=starts,
        action_shape=actions.shape or (),
        masked=masked,
        left_out=tuple(name for name in found if isinstance(name, str)),
    )


def _ranges(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(space.start).tolist()), tuple(np.ravel(sizes).tolist())


def _fields(
    space: spaces.Space, path: tuple[str | int, ...], *, optional: bool
) -> Iterator[Field | str]:
    """Yields a `Field` for each leaf of a space, or the name of an unsupported leaf in a Dict."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _fields(space[key], (*path, key), optional=True)
    elif isinstance(space, spaces.Tuple):
        for index, item in enumerate(space.spaces):
            yield from _fields(item, (*path, index), optional=optional)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = _ranges(space)
        yield Field(path=path, kind="category", shape=space.shape or (), starts=starts, sizes=sizes)
    elif isinstance(space, spaces.MultiBinary):
        yield Field(path=path, kind="binary", shape=space.shape)
    elif isinstance(space, spaces.Box):
        yield _box_field(space, path)
    elif optional:
        yield ".".join(map(str, path))
    else:
        raise UserError(
            f"Observations of type {type(space).__name__} are not supported. Wrap the environment "
            "to give Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict observations."
        )


def _box_field(space: spaces.Box, path: tuple[str | int, ...]) -> Field:
    shape = space.shape
    if len(shape) in (2, 3):
        channels_first = len(shape) == 3 and shape[0] < min(shape[1:])
        side = min(shape[1:] if channels_first else shape[:2])
        low, high = float(space.low.min()), float(space.high.max())
        picture = side >= _SMALLEST_PICTURE and low >= -1 and high <= 255
        grid = len(shape) == 3 and side >= _SMALLEST_GRID and low >= 0 and high <= 1
        if picture or grid:
            is_bytes = low >= 0 and np.dtype(space.dtype).kind in "bui"
            return Field(
                path=path,
                kind="image",
                shape=shape,
                dtype="uint8" if is_bytes else "float32",
                scale=max(high, 1.0),
                channels_first=channels_first,
            )
    return Field(path=path, kind="binary" if space.dtype == np.bool_ else "real", shape=shape)
