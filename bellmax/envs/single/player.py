"""Stepping one copy of a Gymnasium environment, and checking everything that it returns."""

import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.base import Snapshot
from bellmax.envs.seeds import GlobalGenerators, OwnGenerators, derive_seed, reseed_generators
from bellmax.envs.single import carried, masks
from bellmax.envs.single.building import CRASHES, describe_crash
from bellmax.envs.single.history import History
from bellmax.errors import RunError, describe
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec

_OLD_STEP = (
    "follows the old Gym API: its step returns 4 values. Return (obs, reward, terminated, "
    "truncated, info)"
)
_OLD_RESET = (
    "follows the old Gym API: its reset {}. Define reset(self, *, seed=None, options=None), and "
    "return (obs, info)"
)


class InterfaceError(RunError):
    """An environment did not crash, but broke Gymnasium's API or its own spaces."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """Describes the observations, masks and random numbers of an environment, as `probe` found.

    Attributes:
      frame: the spec before any frame stacking.
      depth: the number of observations in a stack.
      mask_names: the keys and attributes that may hold a mask. It is empty if masks are off.
      draws_globally: whether the environment draws from `numpy.random` or `random`.
      time_limit: the limit of its `TimeLimit` wrappers, if it has any.
      steps_checksum: a checksum of the steps that `probe` played, unless they failed.
      seeds_once: whether only the first `reset` is given a seed, as Gymnasium advises.
      keeps_history: whether a resume may have to replay earlier episodes than the current one.
      plays_in_order: whether an episode is known to depend on those before it.
    """

    frame: Spec
    depth: int = 1
    mask_names: tuple[str, ...] = ()
    draws_globally: bool = False
    time_limit: int | None = None
    steps_checksum: int | None = None
    seeds_once: bool = False
    keeps_history: bool = False
    plays_in_order: bool = False

    @functools.cached_property
    def spec(self) -> Spec:
        """The spec that an agent sees. Stacking adds a first axis to every field but the mask."""
        frame, depth = self.frame, self.depth
        if depth == 1:
            return frame
        fields = tuple(f if frame.holds_mask(f) else _stacked(f, depth) for f in frame.fields)
        is_lone_image = frame.has_images and not frame.packs_bytes  # Its frames are stored once.
        return dataclasses.replace(frame, fields=fields, frame_stack=depth if is_lone_image else 1)

    def build(self, make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
        """Builds a copy. If it uses the global RNGs, it gets private ones.

        Their seed is always the same, so a constructor that draws a world draws one for all copies.
        """
        if not self.draws_globally:
            return make()
        with GlobalGenerators(0).installed():
            return OwnGenerators(make())


def _stacked(field: Field, depth: int) -> Field:
    return dataclasses.replace(
        field,
        shape=(depth, *field.shape),
        starts=field.starts * depth,
        sizes=field.sizes * depth,
        channels_first=field.channels_first or (field.kind == "image" and len(field.shape) == 2),
    )


class Player:
    """Steps one environment, and records what a resume needs to bring it back to the same state.

    Attributes:
      raw: the latest observation, as the environment gave it.
      obs: the packed observation that the agent sees.
      mask: the legal actions, [A], if the spec is `masked`.
      has_shown_mask: whether the environment has given a mask yet.
      history: the finished episodes, if the profile `keeps_history`.
      carried: what `state_dict` returned before this episode's reset. It is empty in a new copy.
      is_new: whether the environment has had only its first reset.
    """

    def __init__(self, env: gymnasium.Env, profile: Profile, seed: int, index: int) -> None:
        self.env, self.spec, self.seed, self.index = env, profile.frame, seed, index
        self.is_retired = self.has_shown_mask = False
        self._profile = profile
        self._mask_method: Callable[[], Any] | None = None
        # The latest observations, newest last, and the part of them that each field contributes.
        self._frames = np.zeros((profile.depth, self.spec.slices[-1].stop), self.spec.obs_dtype)
        self._stack = [
            self._frames[-1 if self.spec.holds_mask(field) else 0 :, part]
            for field, part in zip(self.spec.fields, self.spec.slices, strict=True)
        ]
        self._holders = carried.holders(env)
        self.carried: list[Any] = []
        self.start(0)
        self.is_new = True

    def start(self, episode: int) -> None:
        """Starts the episode with this number by a seeded reset, and forgets the earlier ones."""
        self.history = History(episode)
        self.reset(episode)

    def next_episode(self) -> None:
        """Records the current episode, and starts the one that follows it."""
        if self._profile.keeps_history:
            self.history.add(self.actions, self.checksum())
        if self._holders:
            self.carried = self.save_carried()
        self.reset(self.episode + 1, continues=True)

    def reset(self, episode: int, *, continues: bool = False) -> None:
        """Starts the episode with this number. One that `continues` may get no seed."""
        self.episode, self.is_new = episode, False
        self.actions: list[int] = []
        self.score = 0.0
        seed = derive_seed(self.seed, self.index, episode)
        if unseeded := continues and self._profile.seeds_once:
            reseed_generators(self.env, seed)
        try:
            result: Any = self.env.reset(seed=None if unseeded else seed)
        except CRASHES as error:
            raise self._crash("reset", error) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not (result[1] is None or isinstance(result[1], Mapping)):
            raise self._invalid(_OLD_RESET.format("returns no info"))
        self._frames[:] = 0
        self._observe(result[0], result[1], False, False)
        self._first_crc = zlib.crc32(self.obs.tobytes()) if self._profile.keeps_history else 0

    def step(self, action: int) -> tuple[float, bool, bool]:
        """Takes an action by its index. Returns the reward, `terminated` and `truncated`."""
        if self.is_retired:
            return 0.0, False, False
        try:
            result = self.env.step(self.spec.action(action))
        except CRASHES as error:
            raise self._crash("step", error) from error
        try:
            obs, given, terminated, truncated, info = result
            reward = given if type(given) is float else _number(given)
            terminated, truncated = bool(terminated), bool(truncated)
        except (ValueError, TypeError) as error:
            raise self._invalid(_explain_step(result)) from error
        if not abs(reward) < 3e38:  # Beyond this, float32 is infinite.
            raise self.failure(f"returned a non-finite reward ({reward})")
        self.actions.append(action)
        self.is_new = False
        self.score += reward
        self._observe(obs, info, terminated, truncated)
        if truncated and self.spec.masked and not self.spec.allows_any(self.mask):
            terminated = True  # Nothing can be earned where nothing can be done.
        return reward, terminated, truncated

    def _observe(self, raw: Any, info: Any, terminated: bool, truncated: bool) -> None:
        if info is None:
            self.spec.notices.warn(
                "The environment returns info=None, which is read as an empty dict. Return {}."
            )
            info = {}
        elif type(info) is not dict and not isinstance(info, Mapping):  # The first test is quicker.
            raise self._invalid(f"returned a {type(info).__name__} as its info. Return a dict")
        self.raw, self.info = raw, info
        try:
            self.obs = self.spec.pack(raw)
        except (ValueError, TypeError, LookupError) as error:
            raise self._invalid(
                f"returned a malformed observation ({describe(error)}). Make it fit "
                "observation_space, or correct that space"
            ) from error
        if not self.spec.is_finite(self.obs):
            raise self.failure("returned a non-finite observation")
        if self.spec.masked:
            self.mask = self._read_mask(terminated)
            if not (terminated or truncated or self.spec.allows_any(self.mask)):
                raise self.failure("allows no action although its episode has not ended")
        elif info and masks.in_info(info, self._profile.mask_names) is not None:
            raise self.failure(
                "gave its first action_mask after the run had started without masks. Start with "
                "--masks=true, or give a mask from the first reset. --masks=false ignores masks"
            )
        if self._profile.depth > 1:
            self._frames[:-1] = self._frames[1:]
            self._frames[-1] = self.obs.ravel()
            stack = np.concatenate([block.ravel() for block in self._stack])
            self.obs = stack.reshape(self._profile.spec.obs_shape)

    def _read_mask(self, terminated: bool) -> np.ndarray:
        given = masks.in_info(self.info, self._profile.mask_names)
        if given is None and not terminated:  # A finished game may not answer any more.
            try:
                if not self._mask_method and len(self.actions) < 2:  # It may need a first step.
                    self._mask_method = masks.find_method(self.env, self._profile.mask_names)
                given = self._mask_method() if self._mask_method else None
            except CRASHES as error:
                raise self._crash("action_masks", error) from error
        try:
            legal = self.spec.read_mask(given)
            if self.spec.mask_path:
                given = self.spec.find_mask(self.raw)
                legal = legal & self.spec.read_mask(given)
        except ValueError as error:
            raise self._invalid(
                f"returned an action mask that does not fit its actions ({error}). Correct it, or "
                "ignore it with --masks=false"
            ) from error
        self.has_shown_mask = self.has_shown_mask or given is not None
        return legal

    def failure(self, what: str) -> RunError:
        """Returns an error that says what this environment did."""
        return RunError(f"Environment {self.index} {what}.")

    def _invalid(self, what: str) -> InterfaceError:
        return InterfaceError(f"Environment {self.index} {what}.")

    def _crash(self, method: str, error: BaseException) -> RunError:
        """Returns the error for a crash. Inside a wrapper, the old Gym API also looks like one."""
        if argument := re.search(r"reset\(\) got an unexpected .* '(seed|options)'", str(error)):
            return self._invalid(_OLD_RESET.format(f"takes no {argument[1]}"))
        if method == "step" and "(expected 5, got 4)" in str(error):
            return self._invalid(_OLD_STEP)
        crash = f"crashed in {method} ({describe_crash(error)})"
        if method == "reset" and re.search(r"unpack \(expected 2|cannot unpack", str(error)):
            crash += ". If reset returns no info, as in the old Gym API, return (obs, info)"
        return self.failure(crash)

    def save_carried(self) -> list[Any]:
        """Copies the state that the environment carries between episodes."""
        try:
            return carried.save(self._holders)
        except CRASHES as error:
            raise self._invalid(f"failed in state_dict ({describe_crash(error)})") from error

    def load_carried(self, states: Sequence[Any]) -> None:
        """Gives the environment what `save_carried` returned. Its next reset goes on from there."""
        try:
            carried.load(self._holders, states)
        except CRASHES as error:
            raise self._invalid(f"failed in load_state_dict ({describe_crash(error)})") from error
        self.carried = list(states)

    def checksum(self) -> int:
        """Returns a checksum of the episode's first and latest observations, length and return."""
        totals = np.array([len(self.actions), self.score])
        return zlib.crc32(self.obs.tobytes() + totals.tobytes(), self._first_crc)

    def position(self) -> Snapshot:
        """Describes the current episode so far."""
        return {
            "episode": self.episode,
            "actions": np.array(self.actions, np.int32),
            "score": self.score,
            "obs_crc": zlib.crc32(self.obs.tobytes()),
        }

    def snapshot(self) -> Snapshot:
        """Returns what a resume needs to recreate the current state."""
        saved = dict(self.position())
        if self._profile.seeds_once or self._profile.keeps_history:
            saved["history"] = self.history.snapshot()
        return saved | ({"carried": self.carried} if self.carried else {})


def _number(reward: Any) -> float:
    """Converts a number of any type, or an array or list of one number, to a float."""
    if isinstance(reward, int | np.generic):
        return float(reward)
    return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())


def _explain_step(result: Any) -> str:
    """Says what is wrong with the result of a step."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        return "must return (obs, reward, terminated, truncated, info) from step"
    if len(result) == 4:
        return _OLD_STEP
    reward, terminated, truncated = (" ".join(repr(value).split())[:40] for value in result[1:4])
    return (
        f"returned the reward {reward}, terminated {terminated} and truncated {truncated}. Give "
        "one number and two flags"
    )
