"""Where an environment keeps its action mask: in `info`, in a method, or in the observation."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import gymnasium

from bellmax.envs.single.building import layers
from bellmax.spaces.spec import Spec

# Used if a short trial shows one; used; ignored; or used under this name.
Masks: TypeAlias = Literal["auto"] | bool | str

NAMES = ("action_mask", "action_masks")
# These mean a mask in some libraries, and indices or embeddings in others.
_LOOKALIKES = (
    *("mask", "masks", "get_action_mask", "valid_action_mask", "legal_action_mask"),
    *("legal_actions", "legal_moves", "valid_actions", "avail_actions", "available_actions"),
)


def names_for(masks: Masks) -> tuple[str, ...]:
    """The keys and attributes under which to look for a mask."""
    if masks is False:
        return ()
    return NAMES if masks is True or masks == "auto" else (masks,)


def with_masks(spec: Spec, names: tuple[str, ...] = NAMES) -> Spec:
    """`spec` with room for masks, unless there are no `names`, and with any in its observation."""
    return dataclasses.replace(spec, masked=bool(names), mask_path=_find_path(spec, names))


def in_info(info: Mapping[str, Any], names: tuple[str, ...] = NAMES) -> Any:
    """The mask in a step's `info`, or None."""
    for name in names:
        if (mask := info.get(name)) is not None:
            return mask
    return None


def find_method(env: gymnasium.Env, names: tuple[str, ...]) -> Callable[[], Any] | None:
    """What gives the mask of the outermost layer with a method or an attribute for it."""
    for layer in layers(env):
        for name in names:
            member = getattr(layer, name, None)
            if callable(member) and _needs_no_arguments(member):
                return member
            if hasattr(member, "__len__") and not isinstance(member, str):
                return functools.partial(getattr, layer, name)
    return None


def note_lookalikes(env: gymnasium.Env, spec: Spec, info: Mapping[str, Any]) -> None:
    """Warns of what seems to be a mask, but is not read."""
    inner = getattr(getattr(env.unwrapped, "observation_space", None), "spaces", ())
    if isinstance(inner, Mapping) and any(name in inner for name in NAMES):
        spec.notices.warn(
            "A wrapper hides the action mask in the observation, so illegal actions will be taken. "
            "Remove it, or put the mask in `info`; if that is meant, --masks=false says so."
        )
    keys = {*info, *(key for field in spec.fields for key in field.path)}
    for name in _LOOKALIKES:
        if name in keys or any(hasattr(type(layer), name) for layer in layers(env)):
            spec.notices.warn(
                f"The environment's {name!r} is not used as an action mask. If it holds a flag for "
                f"each action, set --masks={name}; if it is no mask, --masks=false says so."
            )


def _find_path(spec: Spec, names: tuple[str, ...]) -> tuple[str | int, ...]:
    for field in spec.fields:
        for depth, key in enumerate(field.path, 1):
            if key in names:
                return field.path[:depth]
    return ()


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled function may not tell.
        pass
    return True
