"""Atari games in another mode or difficulty, or observed through their RAM.

ALE's vector environment offers none of these. `Emulators` has the part of its interface that
`AtariEnvs` uses and preprocesses in the same way, but steps one game after another from Python.
"""

from typing import Any

import numpy as np

from bellmax.envs.protocols import Protocol
from bellmax.errors import UserError

RAM_BYTES = 128


class Emulators:
    """E games that reset in the step in which they end.

    `mode` and `difficulty` are None for the game's defaults. `obs_type` is `grayscale` for stacks
    of small frames, `ram` for the console's memory, or `rgb` for the whole screen.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        protocol: Protocol,
        *,
        mode: int | None,
        difficulty: int | None,
        obs_type: str,
    ) -> None:
        from ale_py import ALEInterface, roms

        self._rom, self._mode, self._difficulty = str(roms.get_rom_path(game)), mode, difficulty
        self._protocol, self._obs_type = protocol, obs_type
        self._consoles = [ALEInterface() for _ in range(num_envs)]
        first = self._consoles[0]
        first.loadROM(self._rom)
        _require_among("mode", mode, first.getAvailableModes(), game)
        _require_among("difficulty", difficulty, first.getAvailableDifficulties(), game)
        is_full = protocol.full_action_space
        self.action_set = first.getLegalActionSet() if is_full else first.getMinimalActionSet()
        (height, width), size = first.getScreenDims(), protocol.frame_size
        self._rows, self._columns = _area_weights(size, height), _area_weights(size, width).T
        shape = {
            "grayscale": (protocol.frame_stack, size, size),
            "rgb": (1, height, width, 3),
            "ram": (RAM_BYTES,),
        }[obs_type]
        self._obs = np.zeros((num_envs, *shape), "float32" if obs_type == "ram" else "uint8")
        self._rngs: dict[int, np.random.Generator] = {}
        self._frames = np.zeros(num_envs, int)  # Frames in the current episode, after its no-ops.

    def reset(self, *, seed: np.ndarray, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Seeds and restarts all games, or those flagged in `options["reset_mask"]`."""
        chosen = options["reset_mask"] if options else np.ones(len(self._consoles), bool)
        for env, own_seed in zip(np.flatnonzero(chosen).tolist(), seed.tolist(), strict=True):
            console, self._rngs[env] = self._consoles[env], np.random.default_rng(own_seed)
            console.setInt("random_seed", own_seed)
            console.setFloat("repeat_action_probability", self._protocol.sticky_chance)
            console.loadROM(self._rom)
            if self._mode is not None:
                console.setMode(self._mode)
            if self._difficulty is not None:
                console.setDifficulty(self._difficulty)
            self._restart(env)
        return self._obs.copy(), self._info()

    def send(self, actions: np.ndarray) -> None:
        """Stores the actions for `recv` to take."""
        self._actions = actions.tolist()

    def recv(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Steps each game. If any ends, the info holds the last observations as `final_obs`."""
        reward = np.array([self._act(env, action) for env, action in enumerate(self._actions)])
        terminated = np.array([c.game_over(with_truncation=False) for c in self._consoles])
        truncated = ~terminated & (self._frames >= self._protocol.episode_frames)
        ended = np.flatnonzero(terminated | truncated).tolist()
        final = {"final_obs": self._obs.copy()} if ended else {}
        for env in ended:
            self._restart(env)
        return self._obs.copy(), reward, terminated, truncated, self._info() | final

    def _restart(self, env: int) -> None:
        console = self._consoles[env]
        console.reset_game()
        for _ in range(self._rngs[env].integers(max(1, self._protocol.noop_max))):
            console.act(0)
            if console.game_over():
                console.reset_game()
        self._obs[env], self._frames[env] = 0, 0
        self._observe(env, [self._read(console)])

    def _act(self, env: int, action: int) -> int:
        console, reward, screens = self._consoles[env], 0, []
        for frames_left in reversed(range(self._protocol.frame_skip)):
            reward += console.act(self.action_set[action])
            self._frames[env] += 1
            is_over = console.game_over() or self._frames[env] >= self._protocol.episode_frames
            if frames_left < 2 or is_over:
                screens.append(self._read(console))
            if is_over:
                break
        self._observe(env, screens)
        return reward

    def _read(self, console: Any) -> np.ndarray:
        if self._obs_type == "ram":
            return console.getRAM()
        return console.getScreenRGB() if self._obs_type == "rgb" else console.getScreenGrayscale()

    def _observe(self, env: int, screens: list[np.ndarray]) -> None:
        """Stores the latest RAM, or the maximum of the last two screens, since sprites flicker."""
        obs = self._obs[env]
        if self._obs_type == "ram":
            obs[:] = screens[-1]
            return
        screen = np.maximum(screens[0], screens[-1])
        if self._obs_type == "grayscale":
            screen = np.rint(self._rows @ screen @ self._columns)
        obs[:-1] = obs[1:]
        obs[-1] = screen

    def _info(self) -> dict[str, Any]:
        return {
            "lives": np.array([c.lives() for c in self._consoles]),
            "frame_number": np.array([c.getFrameNumber() for c in self._consoles]),
            "episode_frame_number": np.array([c.getEpisodeFrameNumber() for c in self._consoles]),
        }


def _area_weights(new: int, old: int) -> np.ndarray:
    """Returns the matrix [new, old] that resizes a line of pixels by area averaging."""
    edges = np.arange(new + 1)[:, None] * old / new
    covered = np.clip(edges - np.arange(old), 0, 1)
    return (np.diff(covered, axis=0) * new / old).astype(np.float32)


def _require_among(name: str, value: object, offered: list[int], game: str) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or value not in offered):
        choices = ", ".join(map(str, offered))
        raise UserError(f"--env.{name} must be one of {choices} for {game}, not {value!r}.")
