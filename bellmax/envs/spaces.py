"""Converting Gymnasium spaces to a `Spec`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from bellmax.envs.images import ImageChoice, check_choice, read_array
from bellmax.envs.sizes import check_actions, check_fields, check_spaces
from bellmax.errors import UserError
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec


def spec_of(
    observations: spaces.Space,
    actions: spaces.Space,
    *,
    masked: bool = False,
    pictures: ImageChoice = "auto",
) -> Spec:
    """Builds the `Spec` of an environment with these spaces. `pictures` is the flag's value."""
    check_spaces(observations, actions)
    parts = tuple(_action_parts(actions, ()))
    sizes = tuple(size for part in parts for size in part.sizes)
    check_actions(sizes)
    found = list(_fields(observations, (), pictures, optional=False))
    fields = tuple(field for field in found if isinstance(field, Field))
    if not fields:
        raise UserError("This environment's observations hold no numbers. Wrap it to encode them.")
    check_choice(fields, pictures)
    check_fields(fields)
    is_tuple = isinstance(actions, spaces.Tuple)
    return Spec(
        fields=fields,
        action_sizes=sizes,
        action_starts=tuple(start for part in parts for start in part.starts),
        action_shape=(len(sizes),) if is_tuple else parts[0].shape,
        action_dtype="int64" if is_tuple else parts[0].dtype,
        action_parts=parts if is_tuple else (),
        masked=masked,
        left_out=tuple(name for name in found if isinstance(name, str)),
    )


def require_all_fields(spec: Spec) -> None:
    """Raises UserError if the observation has a field that a network cannot read."""
    if not spec.left_out:
        return
    advice = "remove it in a wrapper"
    if not any("." in name for name in spec.left_out):
        kept = list(dict.fromkeys(field.path[0] for field in spec.fields))
        advice = f'add --wrappers="FilterObservation({kept})"'
    raise UserError(
        f"The observation's field {spec.left_out[0]!r} is not a Box or a discrete space, so a "
        "network cannot read it. Encode it in a wrapper, as by padding a Sequence into a Box. To "
        f"train without it, {advice}."
    )


def is_from_gym(value: object) -> bool:
    """Checks whether an environment or a space derives from a class of the old `gym` package."""
    return any(cls.__module__.partition(".")[0] == "gym" for cls in type(value).__mro__)


def _refuse_gym_space(space: object) -> None:
    if is_from_gym(space):
        raise UserError(
            f"This environment's {type(space).__name__} space is from gym.spaces, of the old Gym "
            "API. Use gymnasium.spaces."
        )


def _action_parts(space: spaces.Space, path: tuple[int, ...]) -> Iterator[Field]:
    """Yields a `Field` for each leaf of an action space."""
    _refuse_gym_space(space)
    if isinstance(space, spaces.Tuple) and space.spaces:
        for index, item in enumerate(space.spaces):
            yield from _action_parts(item, (*path, index))
        return
    dtype = str(getattr(space, "dtype", None))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        kind = "continuous" if isinstance(space, spaces.Box) else type(space).__name__
        raise UserError(
            f"Bellmax needs discrete actions, and this environment's are {kind}. Choose another "
            "environment, or wrap this one so that its action space is Discrete."
        )
    starts, sizes = _ranges(space)
    shape = space.shape or ()
    yield Field(path=path, kind="category", shape=shape, starts=starts, sizes=sizes, dtype=dtype)


def _ranges(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the lowest value and the number of values of each element of a discrete space."""
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(space.start).tolist()), tuple(np.ravel(sizes).tolist())


def _fields(
    space: spaces.Space, path: tuple[str | int, ...], images: ImageChoice, *, optional: bool
) -> Iterator[Field | str]:
    """Yields a `Field` for each leaf of a space, or the name of an unsupported leaf in a Dict."""
    _refuse_gym_space(space)
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from _fields(space[key], (*path, key), images, optional=True)
    elif isinstance(space, spaces.Tuple):
        for index, item in enumerate(space.spaces):
            yield from _fields(item, (*path, index), images, optional=optional)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        starts, sizes = _ranges(space)
        yield Field(path=path, kind="category", shape=space.shape or (), starts=starts, sizes=sizes)
    elif isinstance(space, spaces.MultiBinary):
        yield Field(path=path, kind="binary", shape=space.shape)
    elif isinstance(space, spaces.Box):
        field = Field(
            path=path, kind="binary" if space.dtype == bool else "real", shape=space.shape
        )
        low, high = float(space.low.min(initial=1)), float(space.high.max(initial=0))
        yield read_array(field, low, high, space.dtype, images)
    elif optional:
        yield ".".join(map(str, path))
    else:
        raise UserError(
            f"Observations of type {type(space).__name__} are not supported. Wrap the environment "
            "to give Box, Discrete, MultiDiscrete, MultiBinary, Tuple or Dict observations."
        )
