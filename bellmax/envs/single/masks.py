"""Finding an environment's action mask: in `info`, in a method, or in the observation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from bellmax.envs.backend import Masks
from bellmax.envs.single.building import layers
from bellmax.spaces.spec import Spec

NAMES = ("action_mask", "action_masks")
# These often hold a mask, but may also hold a list of indices, so the user must say.
OTHER_NAMES = (
    "legal_actions",
    "legal_action_mask",
    "legal_actions_mask",
    "legal_moves",
    "valid_actions",
    "valid_action_mask",
    "available_actions",
    "avail_actions",
)


def names_for(masks: Masks) -> tuple[str, ...]:
    """Returns the keys and attribute names under which to look for a mask."""
    if masks is False:
        return ()
    return NAMES if masks is True or masks == "auto" else (masks,)


def with_masks(spec: Spec, names: tuple[str, ...] = NAMES) -> Spec:
    """Turns masks on in `spec`, unless `names` is empty, and locates one in its observation."""
    paths = (
        field.path[:depth]
        for field in spec.fields
        for depth, key in enumerate(field.path, 1)
        if key in names
    )
    return dataclasses.replace(spec, masked=bool(names), mask_path=next(paths, ()))


def in_info(info: Mapping[str, Any], names: tuple[str, ...] = NAMES) -> Any:
    """Returns the mask in a step's `info`, or None."""
    for name in names:
        if (mask := info.get(name)) is not None:
            return mask
    return None


def find_method(env: gymnasium.Env, names: tuple[str, ...]) -> Callable[[], Any] | None:
    """Returns a function that reads the outermost mask method or attribute, if there is one."""
    for layer in layers(env):
        for name in names:
            member = getattr(layer, name, None)
            if callable(member) and _needs_no_arguments(member):
                return member
            if hasattr(member, "__len__") and not isinstance(member, str):
                return functools.partial(getattr, layer, name)
    return None


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature.
        pass
    return True
