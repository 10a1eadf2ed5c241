"""From an environment's name to its registration or its factory."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from bellmax.envs import bsuite
from bellmax.envs.atari import GAME_ARGUMENTS
from bellmax.envs.device import FORMS, DeviceEnv
from bellmax.envs.single.building import factory_of
from bellmax.errors import UserError, suggest
from bellmax.settings import Ref
from bellmax.settings.values import import_module

_OLDER_ATARI_ID = re.compile(r"(\w+?)(-ram)?(NoFrameskip|Deterministic)?-v[04]")


def atari_id(name: str) -> str | None:
    """The `ALE/` id of the game that an id names, such as `PongNoFrameskip-v4`, or else None."""
    name = name.rpartition(":")[2]
    if name.startswith("ALE/"):
        return name
    if not (older := _OLDER_ATARI_ID.fullmatch(name)):
        return None
    if name not in gymnasium.registry:
        import_module("ale_py")
    is_game = name in gymnasium.registry and _is_from_ale(gymnasium.registry[name])
    return f"ALE/{older[1]}-v5" if is_game else None


def is_atari(name: str) -> bool:
    """Whether `name` is an id of an Atari game."""
    return atari_id(name) is not None


def takes_protocol(name: str, args: Mapping[str, Any], *, own_rules: bool) -> bool:
    """Whether an id is played under a protocol if none is asked for.

    An `ALE/` id always is. An older one is not if the user has `own_rules`, such as wrappers, or
    gives an argument that only Gymnasium's form of the game takes.
    """
    if "ALE/" in name:
        return is_atari(name)
    has_own_arguments = args.keys() - GAME_ARGUMENTS.keys() or args.get("obs_type") == "rgb"
    return is_atari(name) and not (own_rules or has_own_arguments)


def usual_protocol(name: str) -> str:
    """The name of the protocol that a game's id stands for: `-v4` has no sticky actions."""
    return "noop" if name.endswith("-v4") else "sticky"


def arguments(env: Ref) -> dict[str, Any]:
    """The keyword arguments that an environment takes, with their defaults."""
    source = look_up(env)
    if is_atari(env.name) and "ALE/" in env.name:
        return dict(GAME_ARGUMENTS)
    found = {
        name: None if p.default is p.empty else p.default
        for name, p in inspect.signature(factory_of(source)).parameters.items()
        if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) and name != "render_mode"
    }
    return found | (source.kwargs if isinstance(source, EnvSpec) else {})


def look_up(ref: Ref) -> Any:
    """The Gymnasium registration or the factory that `ref` names."""
    module, _, name = ref.name.rpartition(":")
    if ref.target is None:
        if ref.name.startswith(bsuite.PREFIX) and name not in gymnasium.registry:
            return bsuite.factory(name)
        if module and "<" not in name:
            import_module(module)
        if name not in gymnasium.registry and (not module or name.startswith("ALE/")):
            import_module("ale_py")  # Registers the games.
        if name in gymnasium.registry:
            return gymnasium.registry[name]
        if ref.name in FORMS:
            return built_in(name)
        if not module or "-" in name or "/" in name:
            raise UserError(f"There is no environment {name!r}. {_hint(name)}")
    if not callable(factory := ref.get()):
        raise UserError(
            f"The environment must be an id or a function that builds one, not a "
            f"{type(factory).__name__}: training and evaluation each need their own copies."
        )
    return factory


def built_in(name: str) -> Callable[..., DeviceEnv]:
    """The factory of one of Bellmax's JAX environments."""
    path, arguments = FORMS[name]
    return functools.partial(Ref(f"bellmax.envs.device.{path}").get(), *arguments)


def _hint(name: str) -> str:
    ids = [*_current_ids(), *FORMS]
    older = _OLDER_ATARI_ID.fullmatch(name)
    game = older[1] if older else name
    alike = [known for known in ids if known.lower().startswith(f"ale/{game.lower()}-v")]
    if alike and "-ram" in name:
        return f"Did you mean {alike[0]} with --env.obs_type=ram?"
    return suggest(alike[0] if alike else name, ids) or "Give a Gymnasium id, or module:Id."


def _current_ids() -> list[str]:
    """The newest version of each id, with Atari under its `ALE/` names only."""
    newest = {}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        if spec.namespace == "ALE" or not _is_from_ale(spec):
            newest[spec.namespace, spec.name] = spec.id
    return list(newest.values())


def _is_from_ale(spec: EnvSpec) -> bool:
    return "ale_py" in str(spec.entry_point)
