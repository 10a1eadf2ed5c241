"""Groups of environments that can step apart, as one vector environment."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.envs.base import BackgroundEnvs, Envs, join_steps, share_of
from bellmax.spaces.steps import Transition


class EnvGroups(Envs):
    """`num_envs` environments in `count` groups, which play what one group of them all would.

    Args:
      open_group: starts the environments with the given numbers, as the group with the given index.

    Attributes:
      groups: each group's environments.
      parts: each group's place among all.
    """

    def __init__(
        self, open_group: Callable[[range, int], Envs], *, num_envs: int, count: int
    ) -> None:
        shares = [share_of(num_envs, index, count) for index in range(count)]
        self.parts = [slice(share.start, share.stop) for share in shares]
        with contextlib.ExitStack() as opened:
            self.groups = [
                opened.enter_context(open_group(share, index)) for index, share in enumerate(shares)
            ]
            opened.pop_all()
        first = self.groups[0]
        self.spec, self.num_envs = first.spec, num_envs
        self.steps_per_second = first.steps_per_second
        self._retired = np.zeros(num_envs, bool)

    @property
    def obs(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([group.obs for group in self.groups])

    @property
    def mask(self) -> np.ndarray | None:  # type: ignore[override]
        masks: list[Any] = [group.mask for group in self.groups]
        return np.concatenate(masks) if self.spec.masked else None

    def step(self, actions: np.ndarray) -> Transition:
        obs, steps = self.obs, []
        resting = [self._retired[part].all() for part in self.parts]
        for group, part, rests in zip(self.groups, self.parts, resting, strict=True):
            if isinstance(group, BackgroundEnvs) and not rests:
                group.send(actions[part])
        for group, part, rests in zip(self.groups, self.parts, resting, strict=True):
            if rests:
                steps.append(_standing_still(group, actions[part]))
            elif isinstance(group, BackgroundEnvs):
                steps.append(group.receive())
            else:
                steps.append(group.step(actions[part]))
        return join_steps([step._replace(obs=None) for step in steps], obs)

    def retire(self, which: np.ndarray) -> None:
        self._retired |= which
        for group, part in zip(self.groups, self.parts, strict=True):
            group.retire(which[part])

    def render(self) -> np.ndarray:
        return self.groups[0].render()

    def action_name(self, index: int) -> str:
        return self.groups[0].action_name(index)

    def snapshot(self) -> list[dict[str, Any]]:
        return [record for group in self.groups for record in group.snapshot()]

    def restore(self, snapshots: Sequence[Mapping[str, Any]]) -> np.ndarray:
        pairs = zip(self.groups, self.parts, strict=True)
        return np.concatenate([group.restore(snapshots[part]) for group, part in pairs])

    def close(self) -> None:
        for group in reversed(self.groups):  # Each restores the working folder that it found.
            group.close()


def _standing_still(envs: Envs, actions: np.ndarray) -> Transition:
    reward, never = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    return Transition(
        envs.obs, actions, reward, envs.obs, never, never, never, envs.mask, envs.mask
    )
