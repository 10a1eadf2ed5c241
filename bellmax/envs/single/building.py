"""Building copies of an environment, with its arguments, time limit and wrappers."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from bellmax.envs.device import DeviceEnv
from bellmax.envs.spaces import is_from_gym
from bellmax.errors import UserError, describe
from bellmax.settings.values import Call, Ref

# A simulator may call `sys.exit`, which must not end a run as if all were well.
CRASHES = (Exception, SystemExit)


@dataclasses.dataclass
class Maker:
    """Builds one Gymnasium copy per call. Worker processes get it too.

    Attributes:
      name: the environment's, for messages.
      source: its registration or its factory.
      args: their keyword arguments.
      limit: a time limit in place of its own.
      wrappers: what to put around it, innermost first.
      folder: the working folder in which each copy is built, wherever another has moved to.
    """

    name: str
    source: Any
    args: Mapping[str, Any]
    limit: int | None
    wrappers: Sequence[Ref] = ()
    folder: Path = dataclasses.field(default_factory=Path.cwd)
    shared: DeviceEnv | None = None  # Stateless, so the copies share it and compile once.

    def build(self, *, render: bool = False) -> gymnasium.Env | DeviceEnv:
        """What the registration or the factory gives."""
        source, args = self.source, self.args
        if render and _takes_render_mode(source):
            args = {**args, "render_mode": "rgb_array"}
        if isinstance(source, EnvSpec):
            options: dict[str, Any] = {"max_episode_steps": self.limit, "disable_env_checker": True}
            source = functools.partial(gymnasium.make, source, **options)
        with _starting_in(self.folder):
            env = self.shared or call_factory(self.name, source, args)
        self.shared = env if isinstance(env, DeviceEnv) else None
        return env

    def __call__(self, *, cap: int | None = None, render: bool = False) -> gymnasium.Env:
        env = self.build(render=render)
        limit = None if isinstance(self.source, EnvSpec) else self.limit
        if isinstance(env, DeviceEnv):
            from bellmax.envs.device.adapter import Played

            limit, env = limit or env.max_episode_steps, Played(env)
        if limit:
            env = gymnasium.wrappers.TimeLimit(env, limit)
        for wrapper in self.wrappers:
            env = _wrap(env, wrapper)
        return gymnasium.wrappers.TimeLimit(env, cap) if cap else env


def find_wrapper(wrapper: Ref) -> Ref:
    """A wrapper, imported. A name without a module is one of Gymnasium's."""
    name = wrapper.name
    if wrapper.target is None and ":" not in name.partition("(")[0]:
        wrapper = Call(f"gymnasium.wrappers:{name}")
    if not callable(function := wrapper.get()):
        raise UserError(f"--wrappers takes classes or functions, and {name} is neither.")
    return Ref(name, function)


def factory_of(source: Any) -> Any:
    """The class or function behind a registration, or a stub if its packages are missing."""
    source = source.entry_point if isinstance(source, EnvSpec) else source
    try:
        return load_env_creator(source) if isinstance(source, str) else source
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        return lambda: None


def call_factory(name: str, factory: Any, args: Mapping[str, Any]) -> gymnasium.Env | DeviceEnv:
    """What a factory builds, if that is an environment."""
    try:
        env = factory(**args)
    except UserError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        cure = "pip install box2d" if "Box2D" in str(error) else str(error)
        raise UserError(f"{name} needs a package that is not installed: {cure}") from error
    except CRASHES as error:
        cure = " Check --env_args." if args else ""
        raise UserError(f"{name} could not be built ({describe_crash(error)}).{cure}") from error
    if is_from_gym(env) and not isinstance(env, gymnasium.Env):
        raise UserError(
            f"{name} is a gym.Env, of the old Gym API. Port it to gymnasium.Env, or wrap it in "
            "shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0."
        )
    if not isinstance(env, gymnasium.Env | DeviceEnv):
        raise UserError(
            f"{name} must return a gymnasium.Env or a DeviceEnv, not a {type(env).__name__}."
        )
    if missing := [n for n in ("observation_space", "action_space") if not hasattr(env, n)]:
        raise UserError(f"{name} has no {missing[0]}. Set it to a Gymnasium space.")
    return env


def describe_crash(error: BaseException) -> str:
    """`describe`, which also names a call of `sys.exit`."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    return describe(error)


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """An environment's wrappers, outermost first, and then the environment within."""
    found = [env]
    while isinstance(env, gymnasium.Wrapper):
        found.append(env := env.env)
    return found


def close_quietly(env: gymnasium.Env) -> None:
    """Closes an environment. A failure here must not hide an earlier error."""
    with contextlib.suppress(*CRASHES):
        env.close()


@contextlib.contextmanager
def _starting_in(folder: Path) -> Iterator[None]:
    """Like `contextlib.chdir`, but a simulator that moves on from `folder` stays where it went."""
    before = Path.cwd()
    with contextlib.suppress(FileNotFoundError):
        os.chdir(folder)
    try:
        yield
    finally:
        if Path.cwd() == folder:
            os.chdir(before)


def _wrap(env: gymnasium.Env, wrapper: Ref) -> gymnasium.Env:
    try:
        wrapped = wrapper.get()(env)
    except CRASHES as error:
        close_quietly(env)
        raise UserError(
            f"The wrapper {wrapper.name} failed ({describe_crash(error)}). Check --wrappers, which "
            "takes arguments as in name(size=3)."
        ) from error
    if not isinstance(wrapped, gymnasium.Env):
        close_quietly(env)
        raise UserError(
            f"The wrapper {wrapper.name} must return a gymnasium.Env, not a "
            f"{type(wrapped).__name__}. Check --wrappers."
        )
    return wrapped


def _takes_render_mode(source: Any) -> bool:
    source = factory_of(source)
    offered = getattr(source, "metadata", {}).get("render_modes", ())
    return "rgb_array" in offered or "render_mode" in inspect.signature(source).parameters
