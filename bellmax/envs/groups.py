"""Several groups of environments, joined into one."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bellmax.envs.base import Envs, Snapshot
from bellmax.spaces.steps import Transition


def share_of(num_envs: int, index: int, count: int) -> range:
    """Splits `num_envs` environments into `count` even shares, and returns the one at `index`."""
    return range(index * num_envs // count, (index + 1) * num_envs // count)


def join_steps(steps: Sequence[Sequence[Any]], obs: np.ndarray) -> Transition:
    """Concatenates the transitions of several groups. Their `obs` may be None, to save copying.

    Each group numbers its streams on its own, so the ids are interleaved to keep them distinct.
    """
    joined: dict[str, Any] = {"obs": obs}
    for name, parts in zip(Transition._fields, zip(*steps, strict=True), strict=True):
        if name == "metrics":
            joined[name] = [measured for part in parts for measured in part]
        elif name == "stream" and parts[0] is not None:
            joined[name] = np.concatenate([ids * len(parts) + i for i, ids in enumerate(parts)])
        elif name != "obs" and parts[0] is not None:
            joined[name] = np.concatenate(parts)
    return Transition(**joined)


class EnvGroups(Envs):
    """Groups that can step independently, and that together behave as a single group would.

    If `groups` is a generator that fails, the groups that it has already opened are closed.
    """

    def __init__(self, groups: Iterable[Envs]) -> None:
        self._groups: list[tuple[Envs, slice]] = []
        self.num_envs = 0
        with contextlib.ExitStack() as opened:
            for group in map(opened.enter_context, groups):
                self._groups.append((group, slice(self.num_envs, self.num_envs + group.num_envs)))
                self.num_envs += group.num_envs
            self._opened = opened.pop_all()
        self._first = self._groups[0][0]
        self.spec, self.steps_per_second = self._first.spec, self._first.steps_per_second
        self._retired = np.zeros(self.num_envs, bool)
        self._last_steps: dict[Envs, Transition] = {}

    @property
    def groups(self) -> list[tuple[Envs, slice]]:
        return self._groups

    @property
    def obs(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([group.obs for group, _ in self._groups])

    @property
    def mask(self) -> np.ndarray | None:  # type: ignore[override]
        masks = [group.mask for group, _ in self._groups if group.mask is not None]
        return np.concatenate(masks) if masks else None

    def step(self, actions: np.ndarray) -> Transition:
        obs, stepping = self.obs, []
        for group, part in self._groups:
            # A group whose copies are all retired repeats its last transition.
            if not (self._last_steps and self._retired[part].all()):
                group.send(actions[part])
                stepping.append(group)
        for group in stepping:
            self._last_steps[group] = group.receive()
        return join_steps(list(self._last_steps.values()), obs)

    def retire(self, which: np.ndarray) -> None:
        self._retired |= which
        for group, part in self._groups:
            group.retire(which[part])

    def render(self) -> np.ndarray:
        return self._first.render()

    def action_name(self, index: int) -> str:
        return self._first.action_name(index)

    def snapshot(self) -> list[Snapshot]:
        return [snapshot for group, _ in self._groups for snapshot in group.snapshot()]

    def restore(self, snapshots: Sequence[Snapshot]) -> np.ndarray:
        return np.concatenate([group.restore(snapshots[part]) for group, part in self._groups])

    def close(self) -> None:
        self._opened.close()  # Last first, since each restores the previous working folder.
