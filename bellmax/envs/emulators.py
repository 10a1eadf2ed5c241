"""Atari games in another mode or difficulty, or seen through their RAM.

ALE's vector environment offers none of these. This one plays by the same rules, and has the part
of its interface that `AtariEnvs` uses, but steps one emulator after another from Python.
"""

from typing import Any

import numpy as np

from bellmax.errors import UserError

RAM_BYTES = 128


class Emulators:
    """E games that reset in the step in which they end. Other arguments are `AtariVectorEnv`'s.

    Args:
      mode: the game's variation, or None for its usual one.
      difficulty: the position of the console's switches, or None.
      ram: whether observations are the console's memory, in place of frames.

    Raises:
      UserError: if the game has no such mode or difficulty.
    """

    def __init__(
        self,
        game: str,
        num_envs: int,
        *,
        mode: int | None,
        difficulty: int | None,
        repeat_action_probability: float,
        noop_max: int,
        full_action_space: bool,
        frameskip: int,
        max_num_frames_per_episode: int,
        stack_num: int,
        img_height: int,
        img_width: int,
        grayscale: bool = True,
        ram: bool = False,
    ) -> None:
        from ale_py import ALEInterface, roms

        self._rom, self._mode, self._difficulty = str(roms.get_rom_path(game)), mode, difficulty
        self._noop_max, self._frame_skip = noop_max, frameskip
        self._most_frames, self._grayscale, self._ram = max_num_frames_per_episode, grayscale, ram
        self._consoles = [ALEInterface() for _ in range(num_envs)]
        for console in self._consoles:
            console.setFloat("repeat_action_probability", repeat_action_probability)
        first = self._consoles[0]
        first.loadROM(self._rom)
        _require_among("mode", mode, first.getAvailableModes(), game)
        _require_among("difficulty", difficulty, first.getAvailableDifficulties(), game)
        self.action_set = (
            first.getLegalActionSet() if full_action_space else first.getMinimalActionSet()
        )
        height, width = first.getScreenDims()
        self._rows, self._columns = _averages(img_height, height), _averages(img_width, width).T
        frames = (stack_num, img_height, img_width, *(() if grayscale else (3,)))
        self._obs = np.zeros((num_envs, *frames), np.uint8)
        if ram:  # Plain numbers are packed as floats.
            self._obs = np.zeros((num_envs, RAM_BYTES), np.float32)
        self._rngs = [np.random.default_rng(0) for _ in range(num_envs)]
        self._frames = np.zeros(num_envs, int)  # In this episode, after its no-ops.

    def reset(self, *, seed: np.ndarray, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Seeds and restarts all games, or those of `options["reset_mask"]`."""
        chosen = options["reset_mask"] if options else np.ones(len(self._consoles), bool)
        for env, own_seed in zip(np.flatnonzero(chosen).tolist(), seed.tolist(), strict=True):
            console, self._rngs[env] = self._consoles[env], np.random.default_rng(own_seed)
            console.setInt("random_seed", own_seed)
            console.loadROM(self._rom)
            if self._mode is not None:
                console.setMode(self._mode)
            if self._difficulty is not None:
                console.setDifficulty(self._difficulty)
            self._restart(env)
        return self._obs.copy(), self._info()

    def send(self, actions: np.ndarray) -> None:
        """Notes the actions that `recv` takes."""
        self._actions = actions.tolist()

    def recv(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Steps each game. `final_obs` in the info holds the last observations of ended ones."""
        reward = np.array([self._act(env, action) for env, action in enumerate(self._actions)])
        terminated = np.array([c.game_over(with_truncation=False) for c in self._consoles])
        truncated = ~terminated & (self._frames >= self._most_frames)
        ended = np.flatnonzero(terminated | truncated).tolist()
        final = {"final_obs": self._obs.copy()} if ended else {}
        for env in ended:
            self._restart(env)
        return self._obs.copy(), reward, terminated, truncated, self._info() | final

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        """`send`, and then `recv`."""
        self.send(actions)
        return self.recv()

    def close(self) -> None:
        """Frees the emulators."""
        self._consoles = []

    def _restart(self, env: int) -> None:
        console = self._consoles[env]
        console.reset_game()
        for _ in range(self._rngs[env].integers(max(1, self._noop_max))):
            console.act(0)
            if console.game_over():
                console.reset_game()
        self._obs[env], self._frames[env] = 0, 0
        self._look(env, [] if self._ram else [self._screen(console)])

    def _act(self, env: int, action: int) -> int:
        console, reward, screens = self._consoles[env], 0, []
        for frames_left in reversed(range(self._frame_skip)):
            reward += console.act(self.action_set[action])
            self._frames[env] += 1
            is_over = console.game_over() or self._frames[env] >= self._most_frames
            if not self._ram and (frames_left < 2 or is_over):
                screens.append(self._screen(console))
            if is_over:
                break
        self._look(env, screens)
        return reward

    def _screen(self, console: Any) -> np.ndarray:
        return console.getScreenGrayscale() if self._grayscale else console.getScreenRGB()

    def _look(self, env: int, screens: list[np.ndarray]) -> None:
        """Observes the RAM, or the brighter of the last two screens, since sprites flicker."""
        if self._ram:
            self._obs[env] = self._consoles[env].getRAM()
            return
        screen = np.maximum(screens[0], screens[-1])
        planes = screen if self._grayscale else np.moveaxis(screen, -1, 0)
        resized = np.rint(self._rows @ planes @ self._columns)
        stack = self._obs[env]
        stack[:-1] = stack[1:]
        stack[-1] = resized if self._grayscale else np.moveaxis(resized, 0, -1)

    def _info(self) -> dict[str, Any]:
        return {
            "lives": np.array([c.lives() for c in self._consoles]),
            "frame_number": np.array([c.getFrameNumber() for c in self._consoles]),
            "episode_frame_number": np.array([c.getEpisodeFrameNumber() for c in self._consoles]),
        }


def _averages(new: int, old: int) -> np.ndarray:
    """The share of each of `new` pixels that each of `old` pixels covers, [new, old]."""
    edges = np.arange(new + 1)[:, None] * old / new
    covered = np.clip(edges - np.arange(old), 0, 1)
    return (np.diff(covered, axis=0) * new / old).astype(np.float32)


def _require_among(name: str, value: Any, offered: list[int], game: str) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or value not in offered):
        choices = ", ".join(map(str, offered))
        raise UserError(f"--env.{name} must be one of {choices} for {game}, not {value!r}.")
