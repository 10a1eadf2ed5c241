"""Gymnasium environments stepped one after another in this process."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import gymnasium
import numpy as np

from bellmax.envs.backend import Copies
from bellmax.envs.base import Envs, Snapshot, measure
from bellmax.envs.images import to_rgb
from bellmax.envs.single import restoring
from bellmax.envs.single.building import CRASHES, close_quietly, describe_crash
from bellmax.envs.single.player import Player, Profile
from bellmax.errors import RunError, UserError
from bellmax.hardware import memory
from bellmax.spaces.steps import Transition


class SerialEnvs(Envs):
    """Gymnasium environments in this process. `close` restores the working folder."""

    def __init__(self, make: Callable[[], gymnasium.Env], profile: Profile, copies: Copies) -> None:
        self.spec, self.num_envs, self._metrics = profile.spec, len(copies.indices), copies.metrics
        self._make, self._profile, self._copies = make, profile, copies
        self.players: list[Player] = []
        self._envs: dict[int, gymnasium.Env] = {}  # Those that are open, by their index.
        with contextlib.ExitStack() as opened:
            opened.callback(_return_to, Path.cwd())
            opened.callback(self._close_copies)
            for count, index in enumerate(copies.indices):
                self.players.append(self._open_copy(index))
                if count == 0:  # The first copy's memory includes imports, so measure from here.
                    base = memory.resident_bytes()
                elif count.bit_count() == 1:  # Check again each time that the count doubles.
                    each = (memory.resident_bytes() - base) / count
                    memory.require({"--num_envs": each * (self.num_envs - count - 1)})
            self._opened = opened.pop_all()
        self._gather()

    def _open_copy(self, index: int) -> Player:
        copies = self._copies
        env = self._profile.build(self._make)
        if self._envs and env.unwrapped is next(iter(self._envs.values())).unwrapped:
            raise RunError("The environment factory must build a new one on each call.")
        self._envs[index] = env
        player = Player(env, self._profile, copies.seed, index)
        if copies.carried:
            player.load_carried(copies.carried)
            player.reset(1, continues=True)
        return player

    def _rebuild(self, position: int) -> Player:
        index = self.players[position].index
        close_quietly(self._envs.pop(index))
        self.players[position] = self._open_copy(index)
        return self.players[position]

    def _close_copies(self) -> None:
        while self._envs:
            close_quietly(self._envs.popitem()[1])

    def step(self, actions: np.ndarray) -> Transition:
        players, obs, mask = self.players, self.obs, self.mask
        rewards: list[float] = []
        ended = []
        terminated, truncated = np.zeros(len(players), bool), np.zeros(len(players), bool)
        for player, action in zip(players, actions.tolist(), strict=True):
            reward, is_terminal, is_truncated = player.step(action)
            if is_terminal or is_truncated:
                terminated[len(rewards)], truncated[len(rewards)] = is_terminal, is_truncated
                ended.append(player)
            rewards.append(reward)
        metrics = [measure(self._metrics, p.raw, p.info) for p in players] if self._metrics else ()
        next_obs, next_mask = self._gather()
        earned, done = np.array(rewards), terminated
        if ended:
            done = terminated | truncated
            for player in ended:
                player.next_episode()
            self._gather()
        return Transition(
            obs, actions, earned, next_obs, terminated, truncated, done, mask, next_mask, metrics
        )

    def _gather(self) -> tuple[np.ndarray, np.ndarray | None]:
        self.obs = np.array([player.obs for player in self.players])
        if self.spec.masked:
            self.mask = np.array([player.mask for player in self.players])
        return self.obs, self.mask

    def retire(self, which: np.ndarray) -> None:
        for index in np.flatnonzero(which).tolist():
            self.players[index].is_retired = True

    def render(self) -> np.ndarray:
        player = self.players[0]
        if player.env.render_mode == "rgb_array":
            self.steps_per_second = player.env.metadata.get("render_fps", self.steps_per_second)
            try:
                return np.asarray(player.env.render())[..., :3]
            except gymnasium.error.DependencyNotInstalled as error:
                advice = "pip install pygame-ce" if "pygame" in str(error) else str(error)
                raise UserError(
                    f"--video needs a package that is not installed: {advice}"
                ) from error
            except CRASHES as error:
                raise player.failure(f"crashed in render ({describe_crash(error)})") from error
        for field in player.spec.fields:
            if field.kind == "image":
                return to_rgb(field, field.find(player.raw))
        raise UserError(
            "This environment has no images for --video. Give it the render mode rgb_array, and "
            "a render method."
        )

    def snapshot(self) -> list[Snapshot]:
        return [player.snapshot() for player in self.players]

    def restore(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        exact = [
            restoring.restore(player, saved, functools.partial(self._rebuild, at), self.num_envs)
            for at, (player, saved) in enumerate(zip(self.players, snapshots, strict=True))
        ]
        self._gather()
        return ~np.array(exact)

    def close(self) -> None:
        self.players = []
        self._opened.close()


def _return_to(folder: Path) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)
