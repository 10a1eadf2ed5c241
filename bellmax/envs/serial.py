"""Gymnasium environments stepped one after another in this process."""

import colorsys
import contextlib
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from bellmax.envs.base import Envs, MetricsFn, derive_seed, measure
from bellmax.errors import RunError, UserError, describe
from bellmax.hardware import memory
from bellmax.spec import Field, Spec
from bellmax.structs import Transition


class _Player:
    """One environment. Each episode is seeded, so replaying its actions restores its state."""

    def __init__(self, env: gymnasium.Env, spec: Spec, seed: int, index: int) -> None:
        self.env, self.spec, self.seed, self.index = env, spec, seed, index
        self.has_floats = any(field.dtype == "float32" for field in spec.fields)
        self.is_retired = False
        self.reset(0)

    def reset(self, episode: int) -> None:
        self.episode = episode
        self.actions: list[int] = []
        self.score = 0.0
        try:
            obs, info = self.env.reset(seed=derive_seed(self.seed, self.index, episode))
        except Exception as error:
            raise self.failure(f"crashed in reset ({describe(error)})") from error
        self.observe(obs, info, ended=False)

    def step(self, action: int) -> tuple[float, bool, bool]:
        if self.is_retired:
            return 0.0, False, False
        try:
            obs, reward, terminated, truncated, info = self.env.step(self.spec.action(action))
            reward, terminated, truncated = float(reward), bool(terminated), bool(truncated)
        except Exception as error:
            raise self.failure(f"crashed in step ({describe(error)})") from error
        if not abs(reward) < 3e38:  # Beyond this, float32 is infinite.
            raise self.failure(f"returned a non-finite reward ({reward})")
        self.actions.append(action)
        self.score += reward
        self.observe(obs, info, ended=terminated or truncated)
        return reward, terminated, truncated

    def observe(self, raw: Any, info: Mapping[str, Any], *, ended: bool) -> None:
        self.raw, self.info = raw, info
        try:
            self.obs = self.spec.pack(raw)
        except (ValueError, TypeError, LookupError) as error:
            raise self.failure(f"returned a malformed observation ({describe(error)})") from error
        if self.has_floats and not self.is_finite():
            raise self.failure("returned a non-finite observation")
        if self.spec.masked:
            count = self.spec.num_actions
            given = info.get("action_mask")
            self.mask = np.ones(count, bool) if given is None else np.array(given, bool)
            if self.mask.shape != (count,):
                raise self.failure(f"returned an action mask that is not of shape ({count},)")
            if not ended and not self.mask.any():
                raise self.failure("allows no action although its episode has not ended")

    def is_finite(self) -> bool:
        if self.spec.packs_bytes:
            return all(np.isfinite(field.read(self.raw)).all() for field in self.spec.fields)
        # The dot product is the quicker test, but it can overflow on finite numbers.
        return math.isfinite(np.vdot(self.obs, self.obs)) or bool(np.isfinite(self.obs).all())

    def failure(self, what: str) -> RunError:
        return RunError(f"Environment {self.index} {what}.")

    def snapshot(self) -> dict[str, Any]:
        return {
            "episode": self.episode,
            "actions": np.array(self.actions, np.int32),
            "score": self.score,
            "obs_crc": zlib.crc32(self.obs.tobytes()),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> bool:
        with contextlib.suppress(RunError):  # A changed environment may reject the actions.
            self.reset(snapshot["episode"])
            ended = any(any(self.step(action)[1:]) for action in snapshot["actions"].tolist())
            now = self.snapshot()
            if not ended and all(now[key] == snapshot[key] for key in ("score", "obs_crc")):
                return True
        self.reset(snapshot["episode"] + 1)
        return False


class SerialEnvs(Envs):
    """Gymnasium environments in this process. `indices` are their numbers within the run."""

    def __init__(
        self,
        make: Callable[[], gymnasium.Env],
        spec: Spec,
        *,
        seed: int,
        indices: range,
        metrics: MetricsFn | None = None,
    ) -> None:
        self.spec, self.num_envs, self._metrics = spec, len(indices), metrics
        self._players: list[_Player] = []
        try:
            self._start(make, seed, indices)
        except BaseException:
            self.close()
            raise
        self._gather()

    def _start(self, make: Callable[[], gymnasium.Env], seed: int, indices: range) -> None:
        base = 0
        for count, index in enumerate(indices):
            env = make()
            if any(env.unwrapped is player.env.unwrapped for player in self._players[:1]):
                raise RunError("The environment factory must build a new one on each call.")
            self._players.append(_Player(env, self.spec, seed, index))
            if count == 0:  # The first copy's memory includes imports, so measure from here.
                base = memory.resident_bytes()
            elif count.bit_count() == 1:
                each = (memory.resident_bytes() - base) / count
                memory.require({"--num_envs": each * (len(indices) - count - 1)})

    def step(self, actions: np.ndarray) -> Transition:
        players, obs, mask = self._players, self.obs, self.mask
        outcomes = [p.step(action) for p, action in zip(players, actions.tolist(), strict=True)]
        reward, terminated, truncated = map(np.array, zip(*outcomes, strict=True))
        metrics = [measure(self._metrics, p.raw, p.info) for p in players] if self._metrics else ()
        next_obs, next_mask = self._gather()
        done = terminated
        if ended := [index for index, (_, end, cut) in enumerate(outcomes) if end or cut]:
            done = terminated | truncated
            for index in ended:
                players[index].reset(players[index].episode + 1)
            self._gather()
        return Transition(
            obs, actions, reward, next_obs, terminated, truncated, done, mask, next_mask, metrics
        )

    def _gather(self) -> tuple[np.ndarray, np.ndarray | None]:
        self.obs = np.array([player.obs for player in self._players])
        if self.spec.masked:
            self.mask = np.array([player.mask for player in self._players])
        return self.obs, self.mask

    def retire(self, which: np.ndarray) -> None:
        for index in np.flatnonzero(which).tolist():
            self._players[index].is_retired = True

    def picture(self) -> np.ndarray:
        player = self._players[0]
        if player.env.render_mode == "rgb_array":
            self.steps_per_second = player.env.metadata.get("render_fps", self.steps_per_second)
            try:
                return np.asarray(player.env.render())[..., :3]
            except gymnasium.error.DependencyNotInstalled as error:
                cure = "pip install pygame-ce" if "pygame" in str(error) else str(error)
                raise UserError(f"--video needs a package that is not installed: {cure}") from error
            except Exception as error:
                raise player.failure(f"crashed in render ({describe(error)})") from error
        for field in self.spec.fields:
            if field.kind == "image":
                return _in_colour(field, field.find(player.raw))
        raise UserError(
            "This environment has no pictures for --video. Give it the render mode rgb_array, and "
            "a render method."
        )

    def snapshot(self) -> list[dict[str, Any]]:
        return [player.snapshot() for player in self._players]

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        exact = [p.restore(saved) for p, saved in zip(self._players, snapshots, strict=True)]
        self._gather()
        return ~np.array(exact)

    def close(self) -> None:
        while self._players:
            with contextlib.suppress(Exception):  # A failed close must not hide the first error.
                self._players.pop().env.close()


def _in_colour(field: Field, image: Any) -> np.ndarray:
    """An observed image as RGB. Unless there are three channels, each gets a hue of its own."""
    image = np.atleast_3d(np.moveaxis(image, 0, -1) if field.channels_first else image)
    count = image.shape[-1]
    hues = [colorsys.hsv_to_rgb(index / count, 0.6 * (count > 1), 1) for index in range(count)]
    return (255 / field.scale * image @ (np.eye(3) if count == 3 else hues)).clip(0, 255)
