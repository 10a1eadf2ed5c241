"""An environment with its settings, and starting copies of it."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec

from bellmax.envs import atari
from bellmax.envs.atari import AtariEnvs, Protocol
from bellmax.envs.base import Envs, MetricsFn, share_of
from bellmax.envs.device import FORMS, DeviceEnv
from bellmax.envs.groups import EnvGroups
from bellmax.envs.images import ImageChoice
from bellmax.envs.lookup import built_in, is_atari, look_up, takes_protocol, usual_protocol
from bellmax.envs.processes import ProcessEnvs
from bellmax.envs.serial import SerialEnvs
from bellmax.envs.single.building import Maker, call_factory, find_wrapper
from bellmax.envs.single.independence import examine
from bellmax.envs.single.masks import Masks, names_for
from bellmax.envs.single.player import Reading
from bellmax.envs.single.probing import probe, trial_copy
from bellmax.envs.spaces import spec_of
from bellmax.errors import RunError, UserError
from bellmax.settings import Ref
from bellmax.settings.python_values import find_unsaved
from bellmax.settings.values import Call, parse
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.envs.device.group import DeviceEnvs

_log = logging.getLogger("bellmax")


class Task:
    """An environment that has been looked up and can be opened any number of times.

    Training and evaluation each open their own copies from one task.

    Args:
      env: a Gymnasium id, `module:Id`, `module:factory`, or a function that builds a Gymnasium
        environment or a `DeviceEnv`.
      args: keyword arguments for `gymnasium.make` or the factory. An Atari game takes `mode`,
        `difficulty` and `obs_type`.
      protocol: the rules for an Atari game: by default `NoopStarts` for a `-v4` id, and `Sticky`
        for any other. False plays the game as Gymnasium builds it, as does an id without `ALE/`
        that is given a time limit, wrappers or other arguments.
      max_episode_steps: a time limit, in place of the environment's own.
      wrappers: classes or functions that take an environment and give one, innermost first. Each
        may be named as `module:name(size=3)`, and one of Gymnasium's needs no module.
      frame_stack: how many of the latest observations the agent sees, along a new first axis.
      pictures: which arrays are pictures. `"auto"` goes by their shapes and bounds. True and False
        decide for all with two to four axes, and names such as `("obs.camera",)` for each.
      masks: whether to use action masks. `"auto"` does if one shows in a short trial. Any other
        text is the name that the mask has, in place of `action_mask`.

    Attributes:
      name: the id, or the factory's `module:name`.
      has_protocol: whether it is an Atari game under a protocol.

    Raises:
      UserError: if the environment or a wrapper is not found, or an argument does not apply to it.
    """

    def __init__(
        self,
        env: str | Ref | Callable[..., gymnasium.Env | DeviceEnv],
        *,
        args: Mapping[str, Any] | None = None,
        protocol: Protocol | Literal[False] | None = None,
        max_episode_steps: int | None = None,
        wrappers: Sequence[str | Ref | Callable[[gymnasium.Env], gymnasium.Env]] = (),
        frame_stack: int = 1,
        pictures: ImageChoice = "auto",
        masks: Masks = "auto",
    ) -> None:
        ref = env if isinstance(env, Ref) else Ref(env) if isinstance(env, str) else Ref.to(env)
        self.name, self._source = ref.name, look_up(ref)
        self._args, self._limit = dict(args or {}), max_episode_steps
        self._depth, self._pictures, self._masks = frame_stack, parse(pictures, ImageChoice), masks
        if frame_stack < 1:
            raise UserError(f"--frame_stack must be at least 1, not {frame_stack}.")
        if unsaved := find_unsaved(self._args):
            raise UserError(
                f"The environment was given a Python object, {unsaved.name}, which a run's record "
                "cannot hold. Give env_args again, from Python."
            )
        found = [find_wrapper(wrapper) for wrapper in parse(wrappers, tuple[Call, ...])]
        self._make = Maker(self.name, self._source, self._args, max_episode_steps, found)
        own_rules = max_episode_steps or found or frame_stack > 1
        if protocol is None:
            self.has_protocol = takes_protocol(self.name, self._args, own_rules=bool(own_rules))
        else:
            self.has_protocol = bool(protocol) and is_atari(self.name)
        if self.has_protocol:
            self._protocol = protocol or Protocol.choices[usual_protocol(self.name)]()
            self._check_game()
        elif protocol:
            raise UserError(f"--protocol is for ALE/ games, and {self.name} is not one. Remove it.")

    def _check_game(self) -> None:
        atari.check_arguments(self._args, self._protocol)
        refused = {
            "--max_episode_steps. Use --protocol.episode_frames": self._limit,
            "--frame_stack. Use --protocol.frame_stack": self._depth > 1,
            "--pictures. Remove it": self._pictures != "auto",
            "--masks. Remove it": self._masks not in ("auto", False),
            "--wrappers. Use the --protocol settings, or give a function that builds the game "
            "with all its preprocessing": self._make.wrappers,
        }
        for flag_and_cure, is_given in refused.items():
            if is_given:
                raise UserError(f"Atari games under a protocol take no {flag_and_cure}.")

    @functools.cached_property
    def spec(self) -> Spec:
        """The environment's observations and actions.

        The first access builds one copy, plays a few random steps, and closes it again.

        Raises:
          UserError: if the environment cannot be built, its spaces are not supported, or it does
            not keep to them or to Gymnasium's interface.
        """
        if self.has_protocol:
            with self.open() as envs:
                return envs.spec
        return self._probed[0].spec

    @functools.cached_property
    def _probed(self) -> tuple[Reading, list[str]]:
        return probe(self._make, depth=self._depth, pictures=self._pictures, use_masks=self._masks)

    @property
    def has_pictures(self) -> bool:
        """Whether its observations hold a picture. Unlike `spec`, this takes no step."""
        if self.has_protocol:
            return self._args.get("obs_type") != "ram"
        return self.declared_spec.has_images

    @functools.cached_property
    def declared_spec(self) -> Spec:
        """What its spaces alone say, before any protocol, stack of frames or mask."""
        with trial_copy(self._make) as (env, _):
            return spec_of(env.observation_space, env.action_space, pictures=self._pictures)

    @functools.cached_property
    def allows_copies(self) -> bool:
        """Whether several copies can be open in this process, each with a state of its own."""
        if self._is_known_to_be_sound:
            return True
        return not examine(self._make, mask_names=names_for(self._masks), wants_two=True).conflict

    def check_copies(self, count: int, *, in_workers: bool = False) -> None:
        """Tries what training relies on, and warns if episodes do not follow from their seeds.

        Args:
          count: how many copies will be open at once, those of evaluation included.
          in_workers: whether each will have a worker process to itself.

        Raises:
          UserError: if several cannot be open at once.
        """
        if self._is_known_to_be_sound:
            return
        found = examine(self._make, mask_names=names_for(self._masks), wants_two=count > 1)
        if not found.follows_seed:
            _log.warning(
                "%s does not follow its seed: the same seed and actions gave another episode, so "
                "runs will not repeat or resume exactly. Draw from self.np_random, and keep "
                "nothing between episodes, such as the running statistics of a normalizer.",
                self.name,
            )
        if not found.are_alike:
            _log.warning(
                "Two copies of %s play different episodes from the same seed, so evaluation may "
                "score another task than training saw. If it draws its world when it is built, "
                "use a fixed seed for that.",
                self.name,
            )
        if not found.conflict:
            return
        if in_workers:
            with contextlib.suppress(UserError, RunError), self.open(num_envs=2, processes=2):
                return
        workers = " If each process can have its own, set --processes to --num_envs."
        raise UserError(
            f"This run needs {count} copies of {self.name} at once, but "
            f"{found.conflict}. To train on one, set --num_envs=1 --eval_episodes=0, and run "
            f"`bellmax eval` afterwards.{'' if in_workers else workers}"
        )

    @property
    def _is_known_to_be_sound(self) -> bool:
        entry = str(self._source.entry_point) if isinstance(self._source, EnvSpec) else ""
        is_gymnasiums = entry.startswith("gymnasium.envs.") and not self._make.wrappers
        return self.has_protocol or is_gymnasiums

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
        if self.has_protocol:
            if processes:
                raise UserError("Atari games run on ALE's own threads. Remove --processes.")
            protocol = self._protocol
            if cap_steps:
                frames = min(protocol.episode_frames, cap_steps * protocol.frame_skip)
                protocol = dataclasses.replace(protocol, episode_frames=frames)
            game, common["args"] = self._source.kwargs["game"], self._args
            return AtariEnvs(
                game, protocol, num_envs=num_envs, render=render, first=first, **common
            )
        if processes > num_envs:
            raise UserError(
                f"--processes={processes} is more than the {num_envs} environment(s) to run. "
                "Lower it, or raise --num_envs."
            )
        reading, notes = self._probed
        for note in notes:
            reading.frame.notices.warn(note)
        make = functools.partial(self._make, cap=cap_steps, render=render)
        if processes and not render:
            return ProcessEnvs(
                make, reading, num_envs=num_envs, processes=processes, first=first, **common
            )
        return SerialEnvs(make, reading, indices=range(first, first + num_envs), **common)

    @property
    def has_device_form(self) -> bool:
        """Whether the environment has a JAX implementation, which the compiled loop needs."""
        return self._device_form is not None

    @functools.cached_property
    def _device_form(self) -> DeviceEnv | None:
        if self._make.wrappers or self._depth > 1:
            return None
        if self.name in FORMS:
            env = call_factory(self.name, built_in(self.name), self._args)
            return env if isinstance(env, DeviceEnv) else None
        if not isinstance(self._source, EnvSpec):
            with trial_copy(self._make):
                return self._make.shared
        return None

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
