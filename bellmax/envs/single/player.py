"""Playing one copy of a Gymnasium environment, and checking all that it returns."""

import contextlib
import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.seeds import derive_seed
from bellmax.envs.single import masks
from bellmax.envs.single.building import CRASHES, describe_crash
from bellmax.envs.single.generators import GlobalGenerators, OwnGenerators
from bellmax.envs.single.stacking import FrameStack, stacked_spec
from bellmax.errors import RunError, describe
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
    """An environment has not crashed, but does not keep to Gymnasium's interface or its spaces."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """How each copy of an environment is read.

    Attributes:
      frame: the observations before any stacking, and the actions.
      depth: the observations in a stack.
      mask_names: the keys and attributes that may hold a mask; none if masks are turned off.
      draws_globally: whether it uses `numpy.random` or `random`.
    """

    frame: Spec
    depth: int = 1
    mask_names: tuple[str, ...] = ()
    draws_globally: bool = False

    @functools.cached_property
    def spec(self) -> Spec:
        """What an agent sees."""
        return stacked_spec(self.frame, self.depth)

    def build(self, make: Callable[[], gymnasium.Env], seed: int) -> gymnasium.Env:
        """A copy whose draws from the global generators follow from seeds, this one at first."""
        if not self.draws_globally:
            return make()
        generators = GlobalGenerators(seed)
        with generators.installed():
            return OwnGenerators(make(), generators)


class Player:
    """One environment. Each episode is seeded, so replaying its actions restores its state.

    Attributes:
      raw: the newest observation, as the environment gave it.
      obs: what the agent sees, packed.
      mask: the legal actions, [A], if the spec is `masked`.
      has_shown_mask: whether the environment has given one yet.
    """

    def __init__(self, env: gymnasium.Env, reading: Reading, seed: int, index: int) -> None:
        self.env, self.spec, self.seed, self.index = env, reading.frame, seed, index
        self.is_retired = self.has_shown_mask = False
        self._has_floats = any(field.dtype == "float32" for field in self.spec.fields)
        self._stack = FrameStack(self.spec, reading.depth) if reading.depth > 1 else None
        self._mask_names = reading.mask_names
        self._mask_method: Callable[[], Any] | None = None
        self.reset(0)

    def reset(self, episode: int) -> None:
        """Begins the episode with this number."""
        self.episode = episode
        self.actions: list[int] = []
        self.score = 0.0
        try:
            result: Any = self.env.reset(seed=derive_seed(self.seed, self.index, episode))
        except CRASHES as error:
            raise self._crash("reset", error) from error
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not is_pair or not (result[1] is None or isinstance(result[1], Mapping)):
            raise self._misfit(_OLD_RESET.format("returns no info"))
        if self._stack:
            self._stack.clear()
        self._observe(result[0], result[1], False, False)

    def step(self, action: int) -> tuple[float, bool, bool]:
        """Takes an action by its index. Gives the reward, `terminated` and `truncated`."""
        if self.is_retired:
            return 0.0, False, False
        try:
            result = self.env.step(self.spec.action(action))
        except CRASHES as error:
            raise self._crash("step", error) from error
        try:
            obs, given, ends, cuts, info = result
            reward = given if type(given) is float else _number(given)
            terminated, truncated = bool(ends), bool(cuts)
        except (ValueError, TypeError) as error:
            raise self._misfit(_explain_step(result)) from error
        if not abs(reward) < 3e38:  # Beyond this, float32 is infinite.
            raise self.failure(f"returned a non-finite reward ({reward})")
        self.actions.append(action)
        self.score += reward
        self._observe(obs, info, terminated, truncated)
        return reward, terminated, truncated

    def _observe(self, raw: Any, info: Any, terminated: bool, truncated: bool) -> None:
        if type(info) is not dict:
            info = self._read_info(info)
        self.raw, self.info = raw, info
        try:
            self.obs = self.spec.pack(raw)
        except (ValueError, TypeError, LookupError) as error:
            raise self._misfit(
                f"returned a malformed observation ({describe(error)}). Make it fit "
                "observation_space, or correct that space"
            ) from error
        if self._has_floats and not self._is_finite():
            raise self.failure("returned a non-finite observation")
        if self.spec.masked:
            self.mask = self._read_mask(terminated)
            if not (terminated or truncated or self.spec.allows_any(self.mask)):
                raise self.failure("allows no action although its episode has not ended")
        elif info and masks.in_info(info, self._mask_names) is not None:
            raise self.failure(
                "gave an action_mask only now, and the run has no room for masks. Start it with "
                "--masks=true, or give a mask from the first reset. --masks=false ignores them"
            )
        if self._stack:
            self.obs = self._stack.push(self.obs)

    def _read_info(self, info: Any) -> Mapping[str, Any]:
        if info is None:
            self.spec.notices.warn(
                "The environment returns info=None, which is read as an empty dict. Return {}."
            )
            return {}
        if not isinstance(info, Mapping):
            raise self._misfit(f"returned a {type(info).__name__} as its info. Return a dict")
        return info

    def _read_mask(self, terminated: bool) -> np.ndarray:
        given = masks.in_info(self.info, self._mask_names)
        if given is None and not terminated:  # A finished game may not answer any more.
            try:
                if not self._mask_method and len(self.actions) < 2:  # It may need a first step.
                    self._mask_method = masks.find_method(self.env, self._mask_names)
                given = self._mask_method() if self._mask_method else None
            except CRASHES as error:
                raise self._crash("action_masks", error) from error
        try:
            legal = self.spec.read_mask(given)
            if self.spec.mask_path:
                given = self.spec.find_mask(self.raw)
                legal = legal & self.spec.read_mask(given)
        except ValueError as error:
            raise self._misfit(
                f"returned an action mask that does not fit its actions ({error}). Correct it, or "
                "ignore it with --masks=false"
            ) from error
        self.has_shown_mask = self.has_shown_mask or given is not None
        return legal

    def _is_finite(self) -> bool:
        if self.spec.packs_bytes:
            return all(np.isfinite(field.read(self.raw)).all() for field in self.spec.fields)
        # The dot product is the quicker test, but it can overflow on finite numbers.
        return math.isfinite(np.vdot(self.obs, self.obs)) or bool(np.isfinite(self.obs).all())

    def failure(self, what: str) -> RunError:
        """An error that says what this environment did."""
        return RunError(f"Environment {self.index} {what}.")

    def _misfit(self, what: str) -> InterfaceError:
        return InterfaceError(f"Environment {self.index} {what}.")

    def _crash(self, method: str, error: BaseException) -> RunError:
        """Under a wrapper, the old API shows only as Python's own complaint."""
        if argument := re.search(r"reset\(\) got an unexpected .* '(seed|options)'", str(error)):
            return self._misfit(_OLD_RESET.format(f"takes no {argument[1]}"))
        if method == "step" and "(expected 5, got 4)" in str(error):
            return self._misfit(_OLD_STEP)
        crash = f"crashed in {method} ({describe_crash(error)})"
        if method == "reset" and re.search(r"unpack \(expected 2|cannot unpack", str(error)):
            crash += ". If reset returns no info, as in the old Gym API, return (obs, info)"
        return self.failure(crash)

    def snapshot(self) -> dict[str, Any]:
        """What `restore` needs."""
        return {
            "episode": self.episode,
            "actions": np.array(self.actions, np.int32),
            "score": self.score,
            "obs_crc": zlib.crc32(self.obs.tobytes()),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> bool:
        """Replays a snapshot's episode, or begins the next and gives False if it differs."""
        with contextlib.suppress(RunError):  # A changed environment may reject the actions.
            self.reset(snapshot["episode"])
            ended = any(any(self.step(action)[1:]) for action in snapshot["actions"].tolist())
            now = self.snapshot()
            if not ended and all(now[key] == snapshot[key] for key in ("score", "obs_crc")):
                return True
        self.reset(snapshot["episode"] + 1)
        return False


def _number(reward: Any) -> float:
    """A number of any type, or the only one in an array or a list."""
    if isinstance(reward, int | np.generic):
        return float(reward)
    return float(reward.item() if hasattr(reward, "item") else np.asarray(reward).item())


def _explain_step(result: Any) -> str:
    """What is wrong with the result of a step."""
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        return "must return (obs, reward, terminated, truncated, info) from step"
    if len(result) == 4:
        return _OLD_STEP
    reward, terminated, truncated = (" ".join(repr(value).split())[:40] for value in result[1:4])
    return (
        f"returned the reward {reward}, terminated {terminated} and truncated {truncated}. Give "
        "one number and two flags"
    )
