"""Atari games on ALE's C++ vector environment."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.envs.base import BackgroundEnvs, MetricsFn, measure
from bellmax.envs.emulators import RAM_BYTES, Emulators
from bellmax.envs.seeds import derive_seed
from bellmax.errors import UserError
from bellmax.hardware import memory
from bellmax.hardware.cores import count_cores
from bellmax.settings import Part, setting
from bellmax.settings.base import MOST_COPIES
from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Transition

# ALE cannot save a game with sticky actions, so a resume replays the actions since the last
# seeded reset. Seeding reloads the ROM, which takes as long as 250 steps, so a game is seeded
# afresh only at the first episode end after this many steps.
RESEED_STEPS = 10_000
# The arguments that a game takes, under ALE's names, with their defaults.
GAME_ARGUMENTS: dict[str, Any] = {"mode": None, "difficulty": None, "obs_type": "grayscale"}
_EMULATOR_BYTES = 2_000_000
_WHOLE_SCREEN: dict[str, Any] = {
    "stack_num": 1,
    "img_height": 210,
    "img_width": 160,
    "grayscale": False,
}


class Protocol(Part):
    """The rules and the preprocessing under which an Atari game is played.

    Observations are stacks of grey frames, `[frame_stack, frame_size, frame_size]`, and rewards are
    the game's raw points. Scores under different protocols are not comparable.
    """

    sticky_chance: float = setting(
        0.25, "Chance that a frame repeats the last action.", at_least=0, below=1
    )
    noop_max: int = setting(
        0, "A game starts with fewer random no-ops than this.", at_least=0, at_most=MOST_COPIES
    )
    life_loss_terminal: bool = setting(
        False, "A lost life cuts the bootstrap. The game and its score go on."
    )
    full_action_space: bool = setting(False, "Offer all 18 actions, not only the game's own.")
    frame_skip: int = setting(4, "Frames per step.", at_least=1, at_most=MOST_COPIES)
    frame_size: int = setting(
        84, "Height and width of a frame, in pixels.", at_least=16, at_most=4_096
    )
    frame_stack: int = setting(4, "Frames in an observation.", at_least=1, at_most=128)
    episode_frames: int = setting(
        108_000, "A game is cut after this many frames.", at_least=1, at_most=2**31 - 1
    )


class Sticky(Protocol, name="sticky"):
    """Sticky actions, with lost lives ignored: the default protocol.

    On each frame the emulator may repeat the previous action in place of the chosen one, so that an
    agent cannot succeed by memorising a sequence (Machado et al., 2018,
    https://arxiv.org/abs/1709.06009).
    """


class NoopStarts(Protocol, name="noop"):
    """The protocol of the DQN paper: random no-op starts, and no sticky actions.

    The game is deterministic after a random number of no-ops. A lost life is terminal for learning,
    but the game goes on and its whole score is reported (Mnih et al., 2015,
    https://www.nature.com/articles/nature14236).
    """

    sticky_chance: float = 0.0
    noop_max: int = 30
    life_loss_terminal: bool = True


def is_usual_game(args: Mapping[str, Any]) -> bool:
    """Whether these arguments leave the game that the reference scores are of."""
    return args.get("mode") is None and args.get("difficulty") is None


def check_arguments(args: Mapping[str, Any], protocol: Protocol) -> None:
    """Raises UserError for arguments that a game does not take under this protocol."""
    if unknown := [name for name in args if name not in GAME_ARGUMENTS]:
        raise UserError(
            f"Atari games take no --env.{unknown[0]}, only {', '.join(GAME_ARGUMENTS)}. Use the "
            "--protocol settings."
        )
    if (seen := args.get("obs_type", "grayscale")) not in ("grayscale", "ram"):
        raise UserError(f"--env.obs_type must be grayscale or ram, not {seen!r}.")
    for name in ("frame_size", "frame_stack"):
        if seen == "ram" and getattr(protocol, name) != getattr(Protocol, name):
            raise UserError(f"--protocol.{name} is not used with --env.obs_type=ram. Remove it.")


class AtariEnvs(BackgroundEnvs):
    """E copies of one game, with raw rewards.

    `game` is the ROM's name, such as `ms_pacman`, and `args` are among `GAME_ARGUMENTS`.
    """

    def __init__(
        self,
        game: str,
        protocol: Protocol,
        *,
        seed: int,
        num_envs: int,
        metrics: MetricsFn | None = None,
        render: bool = False,
        first: int = 0,
        args: Mapping[str, Any] | None = None,
    ) -> None:
        from ale_py import ALEInterface, LoggerMode
        from ale_py.vector_env import AtariVectorEnv

        memory.require({"--num_envs": num_envs * _EMULATOR_BYTES})
        ALEInterface.setLoggerMode(LoggerMode.Error)
        args = {**GAME_ARGUMENTS, **(args or {})}
        rules: dict[str, Any] = {
            "repeat_action_probability": protocol.sticky_chance,
            "noop_max": protocol.noop_max,
            "full_action_space": protocol.full_action_space,
            "frameskip": protocol.frame_skip,
            "max_num_frames_per_episode": protocol.episode_frames,
        }
        emulator: Any = functools.partial(
            AtariVectorEnv,
            game,
            num_threads=min(num_envs, count_cores()),  # ALE would count the whole machine's.
            autoreset_mode="SameStep",
            maxpool=protocol.frame_skip > 1,
            # ALE's own versions of these lose the raw score or the later lives.
            reward_clipping=False,
            episodic_life=False,
            life_loss_info=False,
            use_fire_reset=False,
            **rules,
        )
        if is_variation := args != GAME_ARGUMENTS:
            variation = {"mode": args["mode"], "difficulty": args["difficulty"]}
            emulator = functools.partial(Emulators, game, **variation, **rules)
        shape = (protocol.frame_stack, protocol.frame_size, protocol.frame_size)
        seen = {"stack_num": shape[0], "img_height": shape[1], "img_width": shape[2]}
        field = Field(kind="image", shape=shape, dtype="uint8", scale=255.0, channels_first=True)
        if is_ram := args["obs_type"] == "ram":
            seen["ram"], field = True, Field(shape=(RAM_BYTES,))
        self._ale: Any = emulator(num_envs, **seen)
        # ALE returns only preprocessed frames, so a second emulator plays game 0 in full colour.
        self._twin = emulator(1, **_WHOLE_SCREEN) if render else None
        self._action_set = self._ale.action_set if is_variation else self._ale.ale.get_action_set()
        self.steps_per_second = 60 / protocol.frame_skip
        self.spec = Spec(
            fields=(field,),
            action_sizes=(len(self._action_set),),
            frame_stack=1 if is_ram else protocol.frame_stack,
        )
        self.num_envs, self._seed, self._metrics = num_envs, seed, metrics
        self._first = first
        self._life_loss_terminal = protocol.life_loss_terminal
        self._seedings = np.zeros(num_envs, int)
        self._actions = [bytearray() for _ in range(num_envs)]
        self._reseed(np.ones(num_envs, bool))

    def _reseed(self, which: np.ndarray) -> None:
        envs = np.flatnonzero(which).tolist()
        seeds = np.array(
            [derive_seed(self._seed, self._first + e, self._seedings[e]) for e in envs]
        )
        options = None if which.all() else {"reset_mask": which}
        self.obs, info = self._ale.reset(seed=seeds, options=options)
        self._lives = info["lives"]
        if self._twin and which[0]:
            self._screen = self._twin.reset(seed=seeds[:1])[0]
        for env in envs:
            self._actions[env].clear()

    def send(self, actions: np.ndarray) -> None:
        self._sent = actions
        self._ale.send(actions.astype(np.int32))

    def receive(self) -> Transition:
        obs, lives, actions = self.obs, self._lives, self._sent
        reward, terminated, truncated, info = self._wait()
        done = terminated | truncated
        next_obs = self.obs
        if self._life_loss_terminal:
            terminated = terminated | (~done & (self._lives < lives))
        if done.any():
            next_obs = next_obs.copy()
            next_obs[done] = info.pop("final_obs")[done]
            stale = done & np.array([len(history) >= RESEED_STEPS for history in self._actions])
            if stale.any():
                self._seedings += stale
                self._reseed(stale)
        metrics = [
            measure(self._metrics, next_obs[env], {key: value[env] for key, value in info.items()})
            for env in range(self.num_envs)
            if self._metrics
        ]
        reward = reward.astype(np.float64)
        return Transition(
            obs, actions, reward, next_obs, terminated, truncated, done, metrics=metrics
        )

    def _wait(self) -> tuple[Any, Any, Any, dict[str, Any]]:
        actions = self._sent
        self.obs, reward, terminated, truncated, info = self._ale.recv()
        self._lives = info["lives"]
        if self._twin:
            self._screen = self._twin.step(actions[:1].astype(np.int32))[0]
        for history, action in zip(self._actions, actions.tolist(), strict=True):
            history.append(action)
        return reward, terminated, truncated, info

    def render(self) -> np.ndarray:
        return self._screen[0, 0]

    def action_name(self, index: int) -> str:
        return self._action_set[index].name

    def snapshot(self) -> list[dict[str, Any]]:
        return [
            {
                "seeding": int(self._seedings[env]),
                "actions": np.array(self._actions[env], np.uint8),
                "obs_crc": zlib.crc32(self.obs[env].tobytes()),
            }
            for env in range(self.num_envs)
        ]

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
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
        for emulator in filter(None, (self._ale, self._twin)):
            emulator.close()
        self._ale = self._twin = None  # ALE ends its threads only when its object is destroyed.
