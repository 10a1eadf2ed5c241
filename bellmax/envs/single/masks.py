"""Where an environment keeps its action mask: in `info`, in a method, or in the observation."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from bellmax.envs.single.building import layers
from bellmax.spec import Spec

NAMES = ("action_mask", "action_masks")
# These mean a mask in some libraries, and indices or embeddings in others.
_LOOKALIKES = ("mask", "legal_actions", "legal_moves", "valid_actions", "avail_actions")


def in_info(info: Mapping[str, Any]) -> Any:
    """The mask in a step's `info`, or None."""
    mask = info.get("action_mask")
    return info.get("action_masks") if mask is None else mask


def find_method(env: gymnasium.Env) -> Callable[[], Any] | None:
    """What gives the mask of the outermost layer with a method or an attribute for it."""
    for layer in layers(env):
        for name in NAMES:
            member = getattr(layer, name, None)
            if callable(member) and _needs_no_arguments(member):
                return member
            if hasattr(member, "__len__") and not isinstance(member, str):
                return functools.partial(getattr, layer, name)
    return None


def find_path(spec: Spec) -> tuple[str | int, ...]:
    """The keys that lead to a mask in the observation, or () if it has none."""
    for field in spec.fields:
        for depth, key in enumerate(field.path, 1):
            if key in NAMES:
                return field.path[:depth]
    return ()


def in_observation(spec: Spec, obs: Any) -> Any:
    """The mask at `spec.mask_path` of a raw observation."""
    for key in spec.mask_path:
        obs = obs[key]
    return obs


def note_lookalikes(env: gymnasium.Env, spec: Spec, info: Mapping[str, Any]) -> None:
    """Warns of what seems to be a mask, but under a name that is not read."""
    keys = {*info, *(key for field in spec.fields for key in field.path)}
    for name in (*_LOOKALIKES, "valid_action_mask", "get_action_mask"):
        if name in keys or any(hasattr(type(layer), name) for layer in layers(env)):
            spec.notices.warn(
                f"The environment's {name!r} is not used as an action mask. If it is one, give it "
                'as info["action_mask"]; if not, --masks=false says so.'
            )


def _needs_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:  # A compiled function may not tell.
        pass
    return True
