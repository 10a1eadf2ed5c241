"""Building one copy of an environment, with its arguments, time limit and wrappers."""

import contextlib
import copy
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from bellmax.envs.backend import Recipe
from bellmax.envs.device import DeviceEnv
from bellmax.envs.lookup import factory_of
from bellmax.envs.seeds import GlobalGenerators
from bellmax.envs.spaces import is_from_gym
from bellmax.errors import UserError, describe
from bellmax.settings import Ref

if TYPE_CHECKING:
    from bellmax.envs.device.adapter import GymnasiumAdapter

# A simulator may call `sys.exit`, which must not end a run as if it had succeeded.
CRASHES = (Exception, SystemExit)


class Builder:
    """Builds one Gymnasium environment per call. It is also sent to worker processes.

    Attributes:
      adapter: set once the factory has returned a `DeviceEnv`. Each environment is then a copy of
        this adapter, so they all share one compilation.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self._folder = recipe, Path.cwd()
        self.adapter: GymnasiumAdapter | None = None

    def __call__(self, *, cap: int | None = None, render: bool = False) -> gymnasium.Env:
        """Builds a copy. `cap` is a second time limit, outside all wrappers."""
        factory, args, limit = self.recipe.source, self.recipe.args, self.recipe.max_episode_steps
        if render and _takes_render_mode(factory_of(factory)):
            args = {**args, "render_mode": "rgb_array"}
        if isinstance(factory, EnvSpec):
            factory = functools.partial(gymnasium.make, factory, disable_env_checker=True)
        with _starting_in(self._folder):
            env = self.adapter or call_factory(self.recipe.name, factory, args)
        if isinstance(env, DeviceEnv):
            from bellmax.envs.device.adapter import GymnasiumAdapter

            env = self.adapter = GymnasiumAdapter(env)
        if self.adapter:
            env, limit = copy.copy(self.adapter), limit or self.adapter.device_env.max_episode_steps
        if limit:
            env = _with_time_limit(env, limit)
        for wrapper in self.recipe.wrappers:
            env = _wrap(env, wrapper)
        return gymnasium.wrappers.TimeLimit(env, cap) if cap else env

    @contextlib.contextmanager
    def trial(self) -> Iterator[tuple[gymnasium.Env, GlobalGenerators]]:
        """Builds a temporary copy, which cannot change the working folder or the global RNGs."""
        generators = GlobalGenerators(0)
        with contextlib.chdir(Path.cwd()), generators.installed():
            env = self()
            try:
                with warnings.catch_warnings(action="ignore"):
                    yield env, generators
            finally:
                close_quietly(env)


def call_factory(
    name: str, factory: Callable[..., object], args: Mapping[str, Any]
) -> gymnasium.Env | DeviceEnv:
    """Calls a factory, and raises UserError if it fails or does not return an environment."""
    try:
        env = factory(**args)
    except UserError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        advice = "pip install box2d" if "Box2D" in str(error) else str(error)
        raise UserError(f"{name} needs a package that is not installed: {advice}") from error
    except CRASHES as error:
        advice = " Check --env_args." if args else ""
        raise UserError(f"{name} could not be built ({describe_crash(error)}).{advice}") from error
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
    """Describes an exception in one line, and names a call of `sys.exit` as such."""
    if isinstance(error, SystemExit):
        return f"it called sys.exit({'' if error.code is None else repr(error.code)})"
    return describe(error)


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Lists an environment's wrappers, outermost first, and then the unwrapped environment."""
    found = [env]
    while isinstance(env, gymnasium.Wrapper):
        found.append(env := env.env)
    return found


def time_limit(env: gymnasium.Env) -> int | None:
    """Returns the shortest limit among an environment's `TimeLimit` wrappers, if it has any."""
    return min((layer._max_episode_steps for layer in _time_limits(env)), default=None)


def _time_limits(env: gymnasium.Env) -> list[gymnasium.wrappers.TimeLimit]:
    return [layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]


def _with_time_limit(env: gymnasium.Env, limit: int) -> gymnasium.Env:
    """Lifts the time limits that an environment was built with, and adds this one."""
    for layer in _time_limits(env):
        layer._max_episode_steps = sys.maxsize
    return gymnasium.wrappers.TimeLimit(env, limit)


def close_quietly(env: gymnasium.Env) -> None:
    """Closes an environment, and ignores a failure, which could hide an earlier error."""
    with contextlib.suppress(*CRASHES):
        env.close()


@contextlib.contextmanager
def _starting_in(folder: Path) -> Iterator[None]:
    """Works like `contextlib.chdir`, but does not undo a simulator's own change of folder."""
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


def _takes_render_mode(factory: Callable[..., object]) -> bool:
    offered = getattr(factory, "metadata", {}).get("render_modes", ())
    return "rgb_array" in offered or "render_mode" in inspect.signature(factory).parameters
