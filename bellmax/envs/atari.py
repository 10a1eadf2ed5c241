"""Atari games under a protocol, on ALE's C++ vector environment."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.envs.backend import Backend, Copies, Recipe
from bellmax.envs.base import Envs, Snapshot, measure
from bellmax.envs.emulators import RAM_BYTES, Emulators
from bellmax.envs.protocols import GAME_ARGUMENTS, Protocol
from bellmax.envs.seeds import derive_seed
from bellmax.errors import UserError
from bellmax.hardware import memory
from bellmax.hardware.cores import count_cores
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition

# ALE cannot save a game with sticky actions, so a resume replays the actions since the last
# seeded reset. Seeding reloads the ROM, which takes as long as 250 steps, so a game is reseeded
# only at the first episode end after this many steps.
RESEED_STEPS = 10_000
_EMULATOR_BYTES = 2_000_000


def is_usual_game(args: Mapping[str, Any]) -> bool:
    """Checks that `args` keep the default mode and difficulty, as the reference scores do."""
    return args.get("mode") is None and args.get("difficulty") is None


class AtariBackend(Backend):
    """Plays an ALE game under a protocol."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.protocol
        self._protocol, self._args = recipe.protocol, {**GAME_ARGUMENTS, **recipe.args}
        if unknown := [name for name in recipe.args if name not in GAME_ARGUMENTS]:
            raise UserError(
                f"Atari games take no --env.{unknown[0]}, only {', '.join(GAME_ARGUMENTS)}. Use "
                "the --protocol settings."
            )
        if (obs_type := self._args["obs_type"]) not in ("grayscale", "ram"):
            raise UserError(f"--env.obs_type must be grayscale or ram, not {obs_type!r}.")
        for name in ("frame_size", "frame_stack"):
            if obs_type == "ram" and getattr(self._protocol, name) != getattr(Protocol, name):
                raise UserError(f"--protocol.{name} has no effect on RAM observations. Remove it.")
        refused = {
            "--max_episode_steps. Use --protocol.episode_frames": recipe.max_episode_steps,
            "--frame_stack. Use --protocol.frame_stack": recipe.frame_stack > 1,
            "--pictures. Remove it": recipe.images != "auto",
            "--masks. Remove it": recipe.masks not in ("auto", False),
            "--wrappers. Use the --protocol settings, or give a function that builds the game "
            "with all its preprocessing": recipe.wrappers,
        }
        for flag_and_advice, is_given in refused.items():
            if is_given:
                raise UserError(f"Atari games under a protocol take no {flag_and_advice}.")

    @staticmethod
    def accepts(recipe: Recipe) -> bool:
        return recipe.protocol is not None

    def time_limit(self) -> int:
        return -(-self._protocol.episode_frames // self._protocol.frame_skip)

    def open(self, copies: Copies) -> Envs:
        if copies.processes:
            raise UserError("Atari games run on ALE's own threads. Remove --processes.")
        memory.require({"--num_envs": len(copies.indices) * _EMULATOR_BYTES})
        protocol = self._protocol
        if copies.cap_steps:
            frames = min(protocol.episode_frames, copies.cap_steps * protocol.frame_skip)
            protocol = dataclasses.replace(protocol, episode_frames=frames)
        return AtariEnvs(self.recipe.source.kwargs["game"], protocol, self._args, copies)


def _start_emulators(
    game: str, protocol: Protocol, args: Mapping[str, Any], num_envs: int, *, rgb: bool = False
) -> tuple[Any, list[Any]]:
    """Returns a vector of emulators and its actions. With `rgb`, it observes the whole screen."""
    from ale_py import ALEInterface, LoggerMode
    from ale_py.vector_env import AtariVectorEnv

    ALEInterface.setLoggerMode(LoggerMode.Error)
    if args != GAME_ARGUMENTS:
        args = {**args, "obs_type": "rgb"} if rgb else args
        emulators = Emulators(game, num_envs, protocol, **args)
        return emulators, emulators.action_set
    vector = AtariVectorEnv(
        game,
        num_envs,
        num_threads=min(num_envs, count_cores()),  # ALE would count the whole machine's cores.
        autoreset_mode="SameStep",
        repeat_action_probability=protocol.sticky_chance,
        noop_max=protocol.noop_max,
        full_action_space=protocol.full_action_space,
        frameskip=protocol.frame_skip,
        maxpool=protocol.frame_skip > 1,
        max_num_frames_per_episode=protocol.episode_frames,
        stack_num=1 if rgb else protocol.frame_stack,
        img_height=210 if rgb else protocol.frame_size,
        img_width=160 if rgb else protocol.frame_size,
        grayscale=not rgb,
        # ALE's own versions of these would lose the raw score or the later lives.
        reward_clipping=False,
        episodic_life=False,
        life_loss_info=False,
        use_fire_reset=False,
    )
    return vector, vector.ale.get_action_set()


class AtariEnvs(Envs):
    """Copies of one game, with raw rewards. `game` is the ROM's name, such as `ms_pacman`."""

    steps_in_background = True

    def __init__(
        self, game: str, protocol: Protocol, args: Mapping[str, Any], copies: Copies
    ) -> None:
        self.num_envs, self._copies, self._protocol = len(copies.indices), copies, protocol
        self.steps_per_second = 60 / protocol.frame_skip
        self._ale, self._action_set = _start_emulators(game, protocol, args, self.num_envs)
        # ALE returns only preprocessed frames, so a second emulator plays game 0 in full colour.
        self._twin = None
        if copies.render:
            self._twin, _ = _start_emulators(game, protocol, args, 1, rgb=True)
        stack = protocol.frame_stack
        shape = (stack, protocol.frame_size, protocol.frame_size)
        field = Field(kind="image", shape=shape, dtype="uint8", scale=255.0, channels_first=True)
        if args["obs_type"] == "ram":
            field, stack = Field(shape=(RAM_BYTES,)), 1
        self.spec = Spec(fields=(field,), action_sizes=(len(self._action_set),), frame_stack=stack)
        self._seedings = np.zeros(self.num_envs, int)  # How often each game has been reseeded.
        self._histories = [bytearray() for _ in copies.indices]  # Its actions since then.
        self._reseed(np.ones(self.num_envs, bool))

    def _reseed(self, which: np.ndarray) -> None:
        """Starts a new, seeded episode in each game that is flagged in `which` [E]."""
        envs, seed, indices = np.flatnonzero(which), self._copies.seed, self._copies.indices
        seeds = np.array([derive_seed(seed, indices[env], self._seedings[env]) for env in envs])
        options = None if which.all() else {"reset_mask": which}
        self.obs, self._info = self._ale.reset(seed=seeds, options=options)
        if self._twin and which[0]:
            self._screen = self._twin.reset(seed=seeds[:1])[0]
        for env in envs:
            self._histories[env].clear()

    def step(self, actions: np.ndarray) -> Transition:
        self.send(actions)
        return self.receive()

    def send(self, actions: np.ndarray) -> None:
        self._sent = actions
        self._ale.send(actions.astype(np.int32))

    def receive(self) -> Transition:
        obs, lives = self.obs, self._info["lives"]
        reward, terminated, truncated = self._wait()
        next_obs, info, done = self.obs, self._info, terminated | truncated
        if self._protocol.life_loss_terminal:
            terminated = terminated | (~done & (info["lives"] < lives))
        if done.any():
            next_obs = next_obs.copy()
            next_obs[done] = info.pop("final_obs")[done]
            stale = done & np.array([len(history) >= RESEED_STEPS for history in self._histories])
            if stale.any():
                self._seedings += stale
                self._reseed(stale)
        metrics = [
            measure(self._copies.metrics, next_obs[env], {k: v[env] for k, v in info.items()})
            for env in range(self.num_envs)
            if self._copies.metrics
        ]
        return Transition(
            obs, self._sent, reward, next_obs, terminated, truncated, done, metrics=metrics
        )

    def _wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Waits for the emulators, and returns the rewards, `terminated` and `truncated`."""
        self.obs, reward, terminated, truncated, self._info = self._ale.recv()
        if self._twin:
            self._twin.send(self._sent[:1].astype(np.int32))
            self._screen = self._twin.recv()[0]
        for history, action in zip(self._histories, self._sent.tolist(), strict=True):
            history.append(action)
        return reward.astype(np.float64), terminated, truncated

    def render(self) -> np.ndarray:
        return self._screen[0, 0]

    def action_name(self, index: int) -> str:
        return self._action_set[index].name

    def snapshot(self) -> list[Snapshot]:
        return [
            {
                "seeding": int(self._seedings[env]),
                "actions": np.array(self._histories[env], np.uint8),
                "obs_crc": zlib.crc32(self.obs[env].tobytes()),
            }
            for env in range(self.num_envs)
        ]

    def restore(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        self._seedings = np.array([saved["seeding"] for saved in snapshots])
        # The games can only step together, so shorter histories start later and all end at once.
        longest = max(len(saved["actions"]) for saved in snapshots)
        starts = np.array([longest - len(saved["actions"]) for saved in snapshots])
        actions = np.zeros((longest, self.num_envs), np.int32)
        for env, saved in enumerate(snapshots):
            actions[starts[env] :, env] = saved["actions"]
        for time in range(longest + 1):
            if time in starts:
                self._reseed(starts == time)
            if time < longest:
                self.send(actions[time])
                self._wait()
        pairs = zip(self.snapshot(), snapshots, strict=True)
        differs = np.array([now["obs_crc"] != saved["obs_crc"] for now, saved in pairs])
        if differs.any():
            self._seedings += differs
            self._reseed(differs)
        return differs

    def close(self) -> None:
        self._ale = self._twin = None  # ALE ends its threads only when its object is destroyed.
