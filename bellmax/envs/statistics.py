"""Episode returns and lengths, and their means for the log."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.spaces.steps import Transition

_RECENT_EPISODES = 20
_LOGGED_ENVS = 32


def logged_envs(num_envs: int) -> range:
    """Returns the environments that get their own curves in the log: up to 32, evenly spaced."""
    return range(0, num_envs, -(-num_envs // _LOGGED_ENVS)) if num_envs > 1 else range(0)


class EpisodeStatistics:
    """Tracks the raw returns and the lengths of episodes, and the user's own metrics.

    Attributes:
      episodes: the number of episodes that have ended.
      recent: the return and the length of the last 20 episodes.
      largest_reward: the largest absolute reward so far.
    """

    def __init__(self, num_envs: int) -> None:
        self.episodes, self.largest_reward = 0, 0.0
        self.recent: collections.deque = collections.deque(maxlen=_RECENT_EPISODES)
        self._returns = [0.0] * num_envs
        self._lengths = [0] * num_envs
        self._logged = logged_envs(num_envs)
        self._sums: dict[str, list[float]] = {}

    def add(self, step: Transition) -> list[tuple[int, float, int]]:
        """Counts a step. Returns the environment, return and length of each episode that ended."""
        for measured in step.metrics:
            for name, value in measured.items():
                self._note(f"user/{name}", value)
        ended, returns, lengths = [], self._returns, self._lengths
        outcomes = zip(step.reward.tolist(), step.done.tolist(), strict=True)
        for env, (reward, done) in enumerate(outcomes):
            returns[env] += reward
            lengths[env] += 1
            if abs(reward) > self.largest_reward:
                self.largest_reward = abs(reward)
            if done:
                ended.append((env, returns[env], lengths[env]))
                self.count_episode(*ended[-1])
                returns[env], lengths[env] = 0.0, 0
        return ended

    def count_episode(self, env: int, score: float, length: int) -> None:
        self.episodes += 1
        self.recent.append((score, length))
        self._note("return", score)
        self._note("length", length)
        if env in self._logged:
            self._note(f"worker/{env}/return", score)

    def restart(self, which: np.ndarray) -> None:
        """Drops the running episodes of the environments marked in `which`."""
        for env in np.flatnonzero(which):
            self._returns[env], self._lengths[env] = 0.0, 0

    def drain(self) -> dict[str, float]:
        """Returns the mean of each logged value since the last call, by name."""
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sorted(sums.items())}

    def _note(self, name: str, value: float) -> None:
        sums = self._sums.setdefault(name, [0.0, 0])
        sums[0] += value
        sums[1] += 1

    def snapshot(self) -> dict[str, Any]:
        return {
            "episodes": self.episodes,
            "largest_reward": self.largest_reward,
            "recent": list(self.recent),
            "returns": self._returns,
            "lengths": self._lengths,
            "sums": list(self._sums.items()),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.episodes, self._sums = saved["episodes"], dict(saved["sums"])
        self.largest_reward = saved["largest_reward"]
        self.recent.clear()
        self.recent.extend(saved["recent"])
        self._returns, self._lengths = saved["returns"], saved["lengths"]
