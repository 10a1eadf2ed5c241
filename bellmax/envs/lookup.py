"""Finding the registration, factory or wrapper that a name stands for."""

import contextlib
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from bellmax.envs import bsuite
from bellmax.envs.device import BUILT_IN, DeviceEnv
from bellmax.envs.protocols import GAME_ARGUMENTS
from bellmax.errors import UserError, suggest
from bellmax.settings import Ref
from bellmax.settings.references import Call, import_module

# For each prefix, a function from an id with that prefix to the factory of its environment.
SUITES: dict[str, Callable[[str], object]] = {bsuite.PREFIX: bsuite.factory}
_OLDER_ATARI_ID = re.compile(r"(\w+?)(-ram)?(NoFrameskip|Deterministic)?-v[04]")


def atari_id(name: str) -> str | None:
    """Converts any Atari id, such as `PongNoFrameskip-v4`, to its `ALE/` id. Others give None."""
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
    """Checks whether `name` is the id of an Atari game."""
    return atari_id(name) is not None


def takes_protocol(name: str, args: Mapping[str, Any], *, own_rules: bool) -> bool:
    """Decides whether an id is played under a protocol if the user has not chosen.

    An `ALE/` id always is. So is an older id, unless the user gives `own_rules`, such as wrappers,
    or an argument that only Gymnasium's version of the game takes.
    """
    if "ALE/" in name:
        return is_atari(name)
    has_own_arguments = args.keys() - GAME_ARGUMENTS.keys() or args.get("obs_type") == "rgb"
    return is_atari(name) and not (own_rules or has_own_arguments)


def usual_protocol(name: str) -> str:
    """Returns the name of a game's default protocol. A `-v4` id has no sticky actions."""
    return "noop" if name.endswith("-v4") else "sticky"


def arguments(env: Ref) -> dict[str, Any]:
    """Returns the keyword arguments that an environment takes, with their defaults."""
    source = look_up(env)
    if not (callable(source) or isinstance(source, EnvSpec)):
        return {}
    if is_atari(env.name) and "ALE/" in env.name:
        return dict(GAME_ARGUMENTS)
    found = {
        name: None if p.default is p.empty else p.default
        for name, p in inspect.signature(factory_of(source)).parameters.items()
        if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) and name != "render_mode"
    }
    return found | (source.kwargs if isinstance(source, EnvSpec) else {})


def look_up(ref: Ref) -> Any:
    """Returns the Gymnasium registration, the factory or the object that `ref` names."""
    module, _, name = ref.name.rpartition(":")
    if ref.target is None:
        for prefix, find_factory in SUITES.items():
            if ref.name.startswith(prefix) and name not in gymnasium.registry:
                return find_factory(ref.name)
        if module and "<" not in name:
            import_module(module)
        if name not in gymnasium.registry and (not module or name.startswith("ALE/")):
            import_module("ale_py")  # Registers the games.
        if name in gymnasium.registry:
            return _self_contained(gymnasium.registry[name])
        if ref.name in BUILT_IN:
            return built_in(name)
        if not module or "-" in name or "/" in name:
            raise UserError(f"There is no environment {name!r}. {_hint(name)}")
    return ref.get()


def registrations() -> list[EnvSpec]:
    """Lists the registered ids for a worker process, which has not run the user's script."""
    specs = gymnasium.registry.values()
    return [_self_contained(spec) for spec in specs if not _is_from_ale(spec)]


def _self_contained(spec: EnvSpec) -> EnvSpec:
    """Replaces an entry point such as `__main__:Name` with the object, which can be sent."""
    if str(spec.entry_point).startswith("__main__:"):
        with contextlib.suppress(AttributeError):  # Building it will report that.
            return dataclasses.replace(spec, entry_point=factory_of(spec))
    return spec


def find_wrapper(wrapper: Ref) -> Ref:
    """Imports a wrapper. A name without a module is one of Gymnasium's."""
    name = wrapper.name
    if wrapper.target is None and ":" not in name.partition("(")[0]:
        wrapper = Call(f"gymnasium.wrappers:{name}")
    if not callable(function := wrapper.get()):
        raise UserError(f"--wrappers takes classes or functions, and {name} is neither.")
    return Ref(name, function)


def factory_of(source: Any) -> Callable[..., Any]:
    """Returns the class or function behind a registration, or a stub if it cannot be imported."""
    source = source.entry_point if isinstance(source, EnvSpec) else source
    try:
        return load_env_creator(source) if isinstance(source, str) else source
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        return lambda: None


def built_in(name: str) -> Callable[..., DeviceEnv]:
    """Returns the factory of one of Bellmax's JAX environments."""
    path, arguments = BUILT_IN[name]
    return functools.partial(Ref(f"bellmax.envs.device.{path}").get(), *arguments)


def _hint(name: str) -> str:
    """Suggests the known id that is closest to an unknown one."""
    ids = [*_current_ids(), *BUILT_IN]
    older = _OLDER_ATARI_ID.fullmatch(name)
    game = older[1] if older else name
    alike = [known for known in ids if known.lower().startswith(f"ale/{game.lower()}-v")]
    if alike and "-ram" in name:
        return f"Did you mean {alike[0]} with --env.obs_type=ram?"
    return suggest(alike[0] if alike else name, ids) or "Give a Gymnasium id, or module:Id."


def _current_ids() -> list[str]:
    """Lists the newest version of each id, with Atari games under their `ALE/` ids only."""
    newest = {}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        if spec.namespace == "ALE" or not _is_from_ale(spec):
            newest[spec.namespace, spec.name] = spec.id
    return list(newest.values())


def _is_from_ale(spec: EnvSpec) -> bool:
    return "ale_py" in str(spec.entry_point)
