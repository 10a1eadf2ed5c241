"""`Task` looks up an environment, chooses its backend, and opens copies of it."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import gymnasium

from bellmax.envs import fingerprint
from bellmax.envs.atari import AtariBackend
from bellmax.envs.backend import Backend, Copies, Masks, Recipe
from bellmax.envs.base import Envs, MetricsFn, Snapshot
from bellmax.envs.device import BUILT_IN, DeviceEnv
from bellmax.envs.groups import EnvGroups, share_of
from bellmax.envs.gymnasium_backend import GymnasiumBackend
from bellmax.envs.images import ImageChoice
from bellmax.envs.lookup import find_wrapper, is_atari, look_up, takes_protocol, usual_protocol
from bellmax.envs.protocols import Protocol
from bellmax.envs.single.history import History, with_one_episode
from bellmax.envs.spaces import require_all_fields
from bellmax.errors import RunError, UserError
from bellmax.settings import Ref
from bellmax.settings.python_values import find_unsaved
from bellmax.settings.references import Call
from bellmax.settings.values import parse
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.envs.device.group import DeviceEnvs

# There is one backend for each kind of environment. A task uses the first backend that accepts it.
BACKENDS: list[type[Backend]] = [AtariBackend, GymnasiumBackend]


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
      wrappers: classes or functions that wrap an environment, innermost first. Each may be named
        as `module:name(size=3)`, and one of Gymnasium's needs no module.
      frame_stack: how many of the latest observations the agent sees, along a new first axis.
      pictures: which arrays are images. `"auto"` goes by their shapes and bounds. True or False
        decides for all arrays with two to four axes, and `("obs.camera",)` names the images.
      masks: whether to use action masks. `"auto"` uses them if one appears within 100 random
        steps. Any other text is the name of the mask, if that is not `action_mask`.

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
        self.name, source, args = ref.name, look_up(ref), dict(args or {})
        if frame_stack < 1:
            raise UserError(f"--frame_stack must be at least 1, not {frame_stack}.")
        calls, what = parse(wrappers, tuple[Call, ...]), "--wrappers lists {} wrappers"
        limits.require_within(len(calls), limits.MOST_NESTING, what, "Combine some.")
        if unsaved := find_unsaved(args):
            raise UserError(
                f"The environment was given a Python object, {unsaved.name}, which a run's record "
                "cannot hold. Give env_args again, from Python."
            )
        if protocol and not is_atari(self.name):
            raise UserError(f"--protocol is for ALE/ games, and {self.name} is not one. Remove it.")
        own_rules = bool(max_episode_steps or wrappers or frame_stack > 1)
        if protocol is None and takes_protocol(self.name, args, own_rules=own_rules):
            protocol = Protocol.choices[usual_protocol(self.name)]()
        self.has_protocol = bool(protocol)
        recipe = Recipe(
            name=self.name,
            source=source,
            args=args,
            protocol=protocol or None,
            max_episode_steps=max_episode_steps,
            wrappers=[find_wrapper(wrapper) for wrapper in calls],
            frame_stack=frame_stack,
            images=parse(pictures, ImageChoice),
            masks=masks,
        )
        if not (backend := next((kind for kind in BACKENDS if kind.accepts(recipe)), None)):
            raise UserError(
                f"The environment must be an id or a function that builds one, not a "
                f"{type(source).__name__}: training and evaluation each need their own copies."
            )
        self._backend = backend(recipe)

    @functools.cached_property
    def spec(self) -> Spec:
        """The environment's observations and actions.

        The first access builds one copy, plays a few random steps, and closes it again.

        Raises:
          UserError: if the environment cannot be built, has unsupported spaces, or breaks
            Gymnasium's API or its own spaces.
        """
        return self._backend.spec()

    @functools.cached_property
    def declared_spec(self) -> Spec:
        """The spec that the spaces declare, without stacking or masks. Reading it takes no step."""
        return self._backend.declared_spec()

    @property
    def time_limit(self) -> int | None:
        """The most steps that an episode can last, if that was given or is declared."""
        return self._backend.time_limit()

    def fingerprint(self) -> dict[str, int]:
        """Returns checksums of the values that its factory is given, and of its first steps."""
        steps = self._backend.steps_checksum()
        found = fingerprint.of_recipe(self._backend.recipe)
        return found if steps is None else found | {fingerprint.STEPS: steps}

    @functools.cached_property
    def allows_copies(self) -> bool:
        """Whether several independent copies can be open in this process."""
        return not self._backend.examine(two_copies=True).conflict

    @property
    def plays_in_order(self) -> bool:
        """Whether episodes depend on earlier ones, so that new copies would all begin alike."""
        return self._backend.plays_in_order()

    def hides_state(self, snapshot: Snapshot, *, seed: int, processes: int = 0) -> bool:
        """Checks whether a copy has come to play differently from a new one, as a curriculum does.

        Args:
          snapshot: of the first copy in a group. A new copy replays its last finished episode.
          seed: the seed with which that group was opened.
          processes: 1 to open the new copy in a worker process.
        """
        has_episodes = "history" in snapshot and len(History.of(snapshot))
        if not has_episodes or self.plays_in_order or snapshot["obs_crc"] is None:
            return False
        with self.open(seed=seed, processes=processes) as envs:
            return bool(envs.restore([with_one_episode(snapshot)]).any())

    def refuse_flaws(self) -> None:
        """Raises UserError if a policy would not get the observations and rewards that it should.

        Only new runs and data sets call it, so that stored ones keep working.
        """
        require_all_fields(self.spec)
        if flaws := self._backend.flaws():
            raise UserError(flaws[0])

    def check_copies(self, count: int, *, in_workers: bool = False) -> None:
        """Checks that copies are independent, and warns if a seed does not reproduce its episode.

        Args:
          count: how many copies will be open at once, including those for evaluation.
          in_workers: whether each will have a worker process to itself.

        Raises:
          UserError: if several copies cannot be open at once.
        """
        warning, conflict = self._backend.examine(two_copies=count > 1)
        if warning and not self._backend.flaws():  # A flaw has a more exact message.
            logging.getLogger("bellmax").warning(warning)
        if not conflict:
            return
        if in_workers:
            with contextlib.suppress(UserError, RunError), self.open(num_envs=2, processes=2):
                return
        workers = " If each process can have its own, set --processes to --num_envs."
        raise UserError(
            f"This run needs {count} copies of {self.name} at once, but {conflict}. To train on "
            "one, set --num_envs=1 --eval_episodes=0, and run `bellmax eval` afterwards."
            + ("" if in_workers else workers)
        )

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
        groups: int = 1,
        carried: Sequence[Any] = (),
    ) -> Envs:
        """Starts copies of the environment, each at the beginning of an episode.

        Args:
          num_envs: the number of copies, E.
          seed: each copy's random numbers are derived from this and from its index.
          processes: worker processes to spread the copies over; 0 runs them in this process. The
            results are the same either way.
          metrics: a function from `(obs, info)` to a dict of numbers. It is called for each copy
            after each step, and its results are in `Transition.metrics`.
          cap_steps: truncates any episode that the task's own limit would let run longer.
          render: whether to prepare for `Envs.render`. The copies then run in this process.
          first: the index of the first copy. Copies with different indices play different episodes.
          groups: splits the copies and the processes into this many `Envs.groups`, which can step
            independently. The episodes are the same for any number.
          carried: the `carried` entry of a snapshot, for each copy's `load_state_dict`.

        Returns:
          The running environments. Close them, or use them in a `with` block.

        Raises:
          UserError: if the environment cannot be built, the copies would not fit in memory, or
            `processes` exceeds `num_envs` or is given for an Atari game.
          RunError: if a copy fails in its first reset.
        """
        if 0 < processes < groups:
            raise UserError(f"--env_groups={groups} needs a process for each. Raise --processes.")

        def open_group(index: int) -> Envs:
            share, workers = share_of(num_envs, index, groups), share_of(processes, index, groups)
            indices = range(first + share.start, first + share.stop)
            renders = render and index == 0
            copies = Copies(indices, seed, len(workers), metrics, cap_steps, renders, carried)
            return self._backend.open(copies)

        return EnvGroups(map(open_group, range(groups))) if groups > 1 else open_group(0)

    @property
    def has_device_form(self) -> bool:
        """Whether the environment has a JAX implementation, which the compiled loop needs."""
        return self._device_env is not None

    @functools.cached_property
    def _device_env(self) -> DeviceEnv | None:
        return self._backend.device_env()

    def on_device(self, *, num_envs: int) -> "DeviceEnvs":
        """Returns `num_envs` copies of the environment as JAX functions, for the compiled loop.

        Returns:
          An object whose `reset(key)` gives a state, and whose `step(state, actions, key)` gives
            the next state and a `Transition`. Finished episodes are reset automatically.

        Raises:
          UserError: if the environment has no JAX implementation, or that cannot be traced.
        """
        from bellmax.envs.device.group import DeviceEnvs

        if (env := self._device_env) is None:
            raise UserError(
                f"{self.name} has no JAX implementation, so it needs --loop=host. These have one: "
                f"{', '.join(BUILT_IN)}, and any bellmax.envs.DeviceEnv as module:Name."
            )
        limit = self._backend.recipe.max_episode_steps
        return DeviceEnvs(env, self.spec, num_envs=num_envs, limit=limit)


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
