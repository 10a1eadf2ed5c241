"""Stepping one copy of a Gymnasium environment, and checking everything that it returns."""

import contextlib
import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.base import Snapshot
from bellmax.envs.seeds import GlobalGenerators, OwnGenerators, derive_seed
from bellmax.envs.single import masks
from bellmax.envs.single.building import CRASHES, describe_crash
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
    """

    frame: Spec
    depth: int = 1
    mask_names: tuple[str, ...] = ()
    draws_globally: bool = False
    time_limit: int | None = None
    steps_checksum: int | None = None

    @functools.cached_property
    def spec(self) -> Spec:
        """The spec that an agent sees. Stacking adds a first axis to every field but the mask."""
        frame, depth = self.frame, self.depth
        if depth == 1:
            return frame
        fields = tuple(f if frame.holds_mask(f) else _stacked(f, depth) for f in frame.fields)
        is_lone_image = frame.has_images and not frame.packs_bytes  # Its frames are stored once.
        return dataclasses.replace(frame, fields=fields, frame_stack=depth if is_lone_image else 1)

    def build(self, make: Callable[[], gymnasium.Env], seed: int) -> gymnasium.Env:
        """Builds a copy. If it uses the global RNGs, it gets private ones with this seed."""
        if not self.draws_globally:
            return make()
        with GlobalGenerators(seed).installed():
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
    """Steps one environment. Each episode is seeded, so replaying its actions restores its state.

    Attributes:
      raw: the latest observation, as the environment gave it.
      obs: the packed observation that the agent sees.
      mask: the legal actions, [A], if the spec is `masked`.
      has_shown_mask: whether the environment has given a mask yet.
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
        self.reset(0)

    def reset(self, episode: int) -> None:
        """Starts the episode with this number."""
        self.episode = episode
        self.actions: list[int] = []
        self.score = 0.0
        try:
            result: Any = self.env.reset(seed=derive_seed(self.seed, self.index, episode))
        except CRASHES as error:
            raise self._crash("reset", error) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not (result[1] is None or isinstance(result[1], Mapping)):
            raise self._invalid(_OLD_RESET.format("returns no info"))
        self._frames[:] = 0
        self._observe(result[0], result[1], False, False)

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

    def snapshot(self) -> Snapshot:
        """Returns what `restore` needs to recreate the current state."""
        return {
            "episode": self.episode,
            "actions": np.array(self.actions, np.int32),
            "score": self.score,
            "obs_crc": zlib.crc32(self.obs.tobytes()),
        }

    def restore(self, snapshot: Snapshot) -> bool:
        """Replays a snapshot's episode. If it differs, starts the next one and returns False."""
        with contextlib.suppress(RunError):  # A changed environment may reject the actions.
            self.reset(snapshot["episode"])
            ended = any(any(self.step(action)[1:]) for action in snapshot["actions"].tolist())
            now = self.snapshot()
            if not ended and all(now[key] == snapshot[key] for key in ("score", "obs_crc")):
                return True
        self.reset(snapshot["episode"] + 1)
        return False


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
