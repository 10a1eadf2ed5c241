"""Looking an environment up by its id or its factory, and starting copies of it."""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from bellmax.envs.atari import AtariEnvs, Protocol, Sticky
from bellmax.envs.base import Envs, MetricsFn, share_of
from bellmax.envs.device import FORMS, DeviceEnv
from bellmax.envs.groups import EnvGroups
from bellmax.envs.processes import ProcessEnvs
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.spaces import spec_of
from bellmax.errors import UserError, describe, suggest
from bellmax.settings import Ref
from bellmax.settings.values import import_module
from bellmax.spec import Spec

if TYPE_CHECKING:
    from bellmax.envs.device.group import DeviceEnvs


def is_atari(name: str) -> bool:
    """Whether `name` is the id of an `ALE/` game."""
    return name.removeprefix("ale_py:").startswith("ALE/")


class Task:
    """An environment that has been looked up and can be opened any number of times.

    Training and evaluation each open their own copies from one task.

    Args:
      env: a Gymnasium id, `module:Id`, `module:factory`, or a function that builds a Gymnasium
        environment or a `DeviceEnv`.
      args: keyword arguments for `gymnasium.make` or the factory.
      protocol: the rules for an `ALE/` game; `Sticky` by default.
      max_episode_steps: a time limit, in place of the environment's own.

    Attributes:
      name: the id, or the factory's `module:name`.

    Raises:
      UserError: if the environment is not found, if an Atari game is given `args` or
        `max_episode_steps`, or if any other environment is given a `protocol`.
    """

    def __init__(
        self,
        env: str | Ref | Callable[..., gymnasium.Env | DeviceEnv],
        *,
        args: Mapping[str, Any] | None = None,
        protocol: Protocol | None = None,
        max_episode_steps: int | None = None,
    ) -> None:
        ref = env if isinstance(env, Ref) else Ref(env) if isinstance(env, str) else Ref.to(env)
        self.name = ref.name
        self._source = _look_up(ref)
        self._game = None
        if is_atari(self.name):
            if args or max_episode_steps:
                raise UserError(
                    "Atari games take no --env_args or --max_episode_steps. Use the --protocol "
                    "settings, such as --protocol.episode_frames."
                )
            self._game = self._source.kwargs["game"]
        elif protocol:
            raise UserError(f"--protocol is for ALE/ games, and {self.name} is not one. Remove it.")
        self._protocol = protocol or Sticky()
        self._args, self._limit = args or {}, max_episode_steps
        self._make = _Maker(self.name, self._source, self._args, max_episode_steps)

    @functools.cached_property
    def spec(self) -> Spec:
        """The environment's observations and actions.

        The first access builds one copy to find them, and closes it again.

        Raises:
          UserError: if the environment cannot be built, or its spaces are not supported.
        """
        if self._game:
            with self.open() as envs:
                return envs.spec
        with contextlib.closing(self._make()) as env:
            return spec_of(env.observation_space, env.action_space, masked=_has_masks(env))

    def open(
        self,
        *,
        num_envs: int = 1,
        seed: int = 0,
        processes: int = 0,
        metrics: MetricsFn | None = None,
        cap_steps: int | None = None,
        render: bool = False,
        first: int = 0,
    ) -> Envs:
        """Starts copies of the environment, each at the beginning of an episode.

        Args:
          num_envs: the number of copies, E.
          seed: the seed from which, with its own number, each copy derives its seeds.
          processes: worker processes to spread the copies over; 0 runs them in this process. The
            results are the same either way.
          metrics: a function from `(obs, info)` to a dict of numbers. It is called for each copy
            after each step, and its results are in `Transition.metrics`.
          cap_steps: truncates any episode that the task's own limit would let run longer.
          render: whether to prepare for `Envs.picture`. The copies then run in this process.
          first: the number of the first copy. Groups with the same seed and disjoint numbers play
            different episodes.

        Returns:
          The running environments. Close them, or use them in a `with` block.

        Raises:
          UserError: if the environment cannot be built, the copies would not fit in memory, or
            `processes` exceeds `num_envs` or is given for an Atari game.
          RunError: if a copy fails in its first reset.
        """
        common: dict[str, Any] = {"seed": seed, "metrics": metrics}
        if self._game:
            if processes:
                raise UserError("Atari games run on ALE's own threads. Remove --processes.")
            protocol = self._protocol
            if cap_steps:
                frames = min(protocol.episode_frames, cap_steps * protocol.frame_skip)
                protocol = dataclasses.replace(protocol, episode_frames=frames)
            return AtariEnvs(
                self._game, protocol, num_envs=num_envs, render=render, first=first, **common
            )
        if processes > num_envs:
            raise UserError(
                f"--processes={processes} is more than the {num_envs} environment(s) to run. "
                "Lower it, or raise --num_envs."
            )
        make = functools.partial(self._make, cap=cap_steps, render=render)
        if processes and not render:
            return ProcessEnvs(
                make, self.spec, num_envs=num_envs, processes=processes, first=first, **common
            )
        return SerialEnvs(make, self.spec, indices=range(first, first + num_envs), **common)

    @property
    def has_device_form(self) -> bool:
        """Whether the environment has a JAX implementation, which the compiled loop needs."""
        return self._device_form is not None

    @functools.cached_property
    def _device_form(self) -> DeviceEnv | None:
        env = None
        if self.name in FORMS:
            env = _build(self.name, _built_in(self.name), self._args)
        elif not isinstance(self._source, EnvSpec):
            env = self._make.build()
        return env if isinstance(env, DeviceEnv) else None

    def on_device(self, *, num_envs: int) -> "DeviceEnvs":
        """Copies of the environment as pure JAX functions, for the compiled loop.

        Args:
          num_envs: the number of copies, E.

        Returns:
          An object whose `reset(key)` gives a state, and whose `step(state, actions, key)` gives
            the next state and a `Transition`. Finished episodes are reset automatically.

        Raises:
          UserError: if the environment has no JAX implementation, or that cannot be traced.
        """
        from bellmax.envs.device.group import DeviceEnvs

        if (env := self._device_form) is None:
            raise UserError(
                f"{self.name} has no JAX form, so it needs --loop=host. These have one: "
                f"{', '.join(FORMS)}, and any bellmax.envs.DeviceEnv as module:Name."
            )
        return DeviceEnvs(env, self.spec, num_envs=num_envs, limit=self._limit)


def make(
    env: str | Callable[..., gymnasium.Env], *, num_envs: int = 1, seed: int = 0, processes: int = 0
) -> Envs:
    """Starts copies of an environment with its default settings.

    Use `Task` to pass arguments, a time limit or an Atari protocol.

    ```python
    with bellmax.envs.make("CartPole-v1", num_envs=4) as envs:
        step = envs.step(np.zeros(4, int))
    ```

    Args:
      env: a Gymnasium id, `module:Id`, `module:factory`, or a function that builds an environment.
      num_envs: the number of copies, E.
      seed: the seed from which each copy derives its own.
      processes: worker processes to spread the copies over; 0 runs them in this process.

    Returns:
      The running environments. Close them, or use them in a `with` block.

    Raises:
      UserError: if the environment cannot be found or built, or its spaces are not supported.
    """
    return Task(env).open(num_envs=num_envs, seed=seed, processes=processes)


def open_groups(
    task: Task,
    count: int,
    *,
    num_envs: int,
    processes: int = 0,
    render: bool = False,
    **options: Any,
) -> EnvGroups:
    """What `Task.open` would start, in `count` groups that share the `processes`."""
    if 0 < processes < count:
        raise UserError(f"--env_groups={count} needs a process for each. Raise --processes.")

    def open_group(share: range, index: int) -> Envs:
        return task.open(
            num_envs=len(share),
            first=share.start,
            processes=len(share_of(processes, index, count)),
            render=render and index == 0,
            **options,
        )

    return EnvGroups(open_group, num_envs=num_envs, count=count)


def arguments(env: Ref) -> dict[str, Any]:
    """The keyword arguments that an environment takes, with their defaults."""
    source = _look_up(env)
    if is_atari(env.name):
        return {}
    found = {
        name: None if p.default is p.empty else p.default
        for name, p in inspect.signature(_factory(source)).parameters.items()
        if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD) and name != "render_mode"
    }
    return found | (source.kwargs if isinstance(source, EnvSpec) else {})


def _look_up(ref: Ref) -> Any:
    """The Gymnasium registration or the factory that `ref` names."""
    module, _, name = ref.name.rpartition(":")
    if ref.target is None:
        if module and "<" not in name:
            import_module(module)
        elif name not in gymnasium.registry:
            import_module("ale_py")  # Registers the games.
        if name in gymnasium.registry:
            return gymnasium.registry[name]
        if ref.name in FORMS:
            return _built_in(name)
        if not module or "-" in name or "/" in name:
            ids = [*_current_ids(), *FORMS]
            alike = [known for known in ids if known.lower().startswith(f"ale/{name.lower()}-v")]
            hint = suggest(alike[0] if alike else name, ids) or "Give a Gymnasium id, or module:Id."
            raise UserError(f"There is no environment {name!r}. {hint}")
    if not callable(factory := ref.get()):
        raise UserError(
            f"The environment must be an id or a function that builds one, not a "
            f"{type(factory).__name__}: training and evaluation each need their own copies."
        )
    return factory


def _current_ids() -> list[str]:
    """The newest version of each id, with Atari under its `ALE/` names only."""
    newest = {}
    for spec in sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0):
        if is_atari(spec.id) or "ale_py" not in str(spec.entry_point):
            newest[spec.namespace, spec.name] = spec.id
    return list(newest.values())


def _built_in(name: str) -> Callable[..., DeviceEnv]:
    path, arguments = FORMS[name]
    return functools.partial(Ref(f"bellmax.envs.device.{path}").get(), *arguments)


@dataclasses.dataclass
class _Maker:
    """Builds one Gymnasium copy per call. Worker processes get it too."""

    name: str
    source: Any
    args: Mapping[str, Any]
    limit: int | None
    shared: DeviceEnv | None = None  # Stateless, so the copies share it and compile once.

    def build(self, *, render: bool = False) -> gymnasium.Env | DeviceEnv:
        source, args = self.source, self.args
        if render and _takes_render_mode(source):
            args = {**args, "render_mode": "rgb_array"}
        if isinstance(source, EnvSpec):
            options: dict[str, Any] = {"max_episode_steps": self.limit, "disable_env_checker": True}
            source = functools.partial(gymnasium.make, source, **options)
        env = self.shared or _build(self.name, source, args)
        self.shared = env if isinstance(env, DeviceEnv) else None
        return env

    def __call__(self, *, cap: int | None = None, render: bool = False) -> gymnasium.Env:
        env = self.build(render=render)
        limit = None if isinstance(self.source, EnvSpec) else self.limit
        if isinstance(env, DeviceEnv):
            from bellmax.envs.device.adapter import Played

            limit, env = limit or env.max_episode_steps, Played(env)
        for steps in filter(None, (limit, cap)):
            env = gymnasium.wrappers.TimeLimit(env, steps)
        return env


def _factory(source: Any) -> Any:
    """The class or function behind a registration, or a stub if its packages are missing."""
    source = source.entry_point if isinstance(source, EnvSpec) else source
    try:
        return load_env_creator(source) if isinstance(source, str) else source
    except (gymnasium.error.DependencyNotInstalled, ImportError):
        return lambda: None


def _takes_render_mode(source: Any) -> bool:
    source = _factory(source)
    offered = getattr(source, "metadata", {}).get("render_modes", ())
    return "rgb_array" in offered or "render_mode" in inspect.signature(source).parameters


def _build(name: str, factory: Any, args: Mapping[str, Any]) -> gymnasium.Env | DeviceEnv:
    try:
        env = factory(**args)
    except UserError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        cure = "pip install box2d" if "Box2D" in str(error) else str(error)
        raise UserError(f"{name} needs a package that is not installed: {cure}") from error
    except Exception as error:
        cure = " Check --env_args." if args else ""
        raise UserError(f"{name} could not be built ({describe(error)}).{cure}") from error
    if not isinstance(env, gymnasium.Env | DeviceEnv):
        raise UserError(
            f"{name} must return a gymnasium.Env or a DeviceEnv, not a {type(env).__name__}."
        )
    if missing := [n for n in ("observation_space", "action_space") if not hasattr(env, n)]:
        raise UserError(f"{name} has no {missing[0]}. Set it to a Gymnasium space.")
    return env


def _has_masks(env: gymnasium.Env) -> bool:
    """Whether `info` holds an `action_mask` after a reset or after the first step."""
    # A crash here happens again in the real copies, which report it.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        if "action_mask" in env.reset(seed=0)[1]:
            return True
        env.action_space.seed(0)
        return "action_mask" in env.step(env.action_space.sample())[4]
    return False
