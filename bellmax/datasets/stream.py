"""Gathering the steps of several environments into episodes."""

import collections
from collections.abc import Iterator

import numpy as np

from bellmax.datasets.writer import Writer
from bellmax.spaces.steps import Transition


class Stream:
    """Collects the steps of each environment, and writes each episode when it ends.

    Args:
      opens: whether the first step of each environment is the start of an episode.
      names: yields the episodes' hashed ids, in the order in which the episodes end.
    """

    def __init__(
        self,
        writer: Writer,
        num_envs: int,
        *,
        opens: bool = True,
        names: Iterator[int] | None = None,
    ) -> None:
        self._names = names
        self._writer, self._opens = writer, [opens] * num_envs
        self._running = [collections.defaultdict[str, list](list) for _ in range(num_envs)]

    def add(self, step: Transition, propensity: np.ndarray | None = None) -> None:
        stacked = self._writer.spec.frame_stack > 1
        for env, episode in enumerate(self._running):
            if not episode:
                episode["obs"] += list(step.obs[env]) if stacked else [step.obs[env]]
                episode["mask"].append(None if step.mask is None else step.mask[env])
            newest = step.next_obs[env, -1] if stacked else step.next_obs[env]
            episode["obs"].append(np.array(newest))
            values = {"action": step.action, "reward": step.reward, "mask": step.next_mask}
            for name, value in (values | {"propensity": propensity}).items():
                episode[name].append(None if value is None else value[env])
            if step.terminated[env] or step.done[env]:
                self._end(env, terminated=bool(step.terminated[env]))
                self._opens[env] = bool(step.done[env])

    def close(self) -> None:
        """Writes the episodes that are still running, as truncated ones."""
        for env, episode in enumerate(self._running):
            if episode:
                self._end(env, terminated=False)

    def _end(self, env: int, *, terminated: bool) -> None:
        named = {} if self._names is None else {"names": next(self._names)}
        self._writer.add_episode(
            self._running[env], terminated=terminated, opens=self._opens[env], **named
        )
        self._running[env].clear()
