"""Ring storage with n-step windows and frame stacks built when sampling."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bellmax.spec import Spec
from bellmax.structs import Batch, Transition

_TERMINATED, _TRUNCATED = 1, 2


class Replay:
    """The most recent steps of E environments, sampled uniformly.

    A row holds one step of every environment; slot `row * E + e` is environment e's. A step's
    successor is the observation in the next row, so each frame is stored once. Only a truncated
    episode's last observation has no row, and is kept aside.

    Args:
      spec: the task.
      capacity_steps: steps kept over all environments, rounded up to whole rows.
      num_envs: E.
      n_step: the longest window. One ends early with its episode, or at the newest step.
      gamma: the discount.
      shape_reward: applied to raw rewards when sampling, before they are summed.
    """

    def __init__(
        self,
        spec: Spec,
        capacity_steps: int,
        *,
        num_envs: int = 1,
        n_step: int = 1,
        gamma: float = 0.99,
        shape_reward: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if min(capacity_steps, num_envs, n_step) < 1:
            raise ValueError("capacity_steps, num_envs and n_step must each be at least 1.")
        self.num_envs = num_envs
        self._stack = spec.frame_stack
        self._shape_reward = shape_reward
        self._capacity_rows = -(-capacity_steps // num_envs)
        # Beyond the capacity: the newest step's successor, and the oldest step's earlier frames.
        self._ring_rows = self._capacity_rows + self._stack
        self._slots = self._ring_rows * num_envs
        self._flat = {
            name: np.zeros((self._slots, *shape), dtype)
            for name, (shape, dtype) in _columns(spec).items()
        }
        self._rows = {
            name: column.reshape(self._ring_rows, num_envs, *column.shape[1:])
            for name, column in self._flat.items()
        }
        self._seen: list[str] = [name for name in ("frame", "mask") if name in self._flat]
        self._finals: dict[int, dict[str, np.ndarray]] = {}
        self._added_rows = 0
        self._window = np.arange(n_step) * num_envs
        self._powers = (gamma ** np.arange(n_step + 1.0)).astype(np.float32)

    @classmethod
    def step_bytes(cls, spec: Spec) -> int:
        """The memory that one step takes."""
        columns = _columns(spec).values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns)

    def __len__(self) -> int:
        return min(self._added_rows, self._capacity_rows) * self.num_envs

    def add(self, step: Transition) -> None:
        """Stores one step of every environment. Each must follow on from the one before."""
        rows = self._rows
        row = self._added_rows % self._ring_rows
        after = (row + 1) % self._ring_rows
        if self._finals:
            for slot in range(after * self.num_envs, (after + 1) * self.num_envs):
                self._finals.pop(slot, None)
        rows["action"][row] = step.action
        rows["reward"][row] = step.reward
        rows["end"][row] = step.terminated
        rows["end"][after] = 0
        if self._stack > 1:
            rows["frame"][row] = step.obs[:, -1]
            rows["frame"][after] = step.next_obs[:, -1]
            done = (
                np.logical_or(step.terminated, step.truncated) if step.done is None else step.done
            )
            rows["age"][after] = np.where(done, 0, np.minimum(rows["age"][row] + 1, self._stack))
        else:
            rows["frame"][row] = step.obs
            rows["frame"][after] = step.next_obs
        if "mask" in rows:
            rows["mask"][row] = step.mask
            rows["mask"][after] = step.next_mask
        self._added_rows += 1
        if any(np.asarray(step.truncated).tolist()):
            self.truncate(step.truncated)

    def truncate(self, which: np.ndarray) -> None:
        """Ends the current episodes of the environments marked in `which`, as a time limit does."""
        if not self._added_rows:
            return
        row = (self._added_rows - 1) % self._ring_rows
        after = self._added_rows % self._ring_rows
        for env in np.flatnonzero(which).tolist():
            if self._stack > 1:
                self._rows["age"][after, env] = 0
            if not self._rows["end"][row, env]:
                self._rows["end"][row, env] = _TRUNCATED
                final = {name: self._rows[name][after, env].copy() for name in self._seen}
                self._finals[row * self.num_envs + env] = final

    def sample(
        self, batch_size: int, rng: np.random.Generator, *, batches: int | None = None
    ) -> tuple[np.ndarray, Batch]:
        """Slots [B] and their windows; with `batches` = K, both have the leading axes [K, B]."""
        if not self._added_rows:
            raise ValueError("The replay is empty: add steps before sampling.")
        shape = (batch_size,) if batches is None else (batches, batch_size)
        slots = self._slot_at((rng.random(shape) * len(self)).astype(np.intp))
        return slots, self.get(slots)

    def slots(self) -> np.ndarray:
        """The slots of all stored steps, oldest first."""
        return self._slot_at(np.arange(len(self)))

    def get(self, slots: np.ndarray) -> Batch:
        """The windows that start at `slots`."""
        flat = self._flat
        if len(self._window) == 1:
            last, discount = slots, self._powers[1]
            reward = self._rewards(slots)
        else:
            window = (slots[..., None] + self._window) % self._slots
            stops = flat["end"].take(window) != 0
            stops |= window // self.num_envs == (self._added_rows - 1) % self._ring_rows
            stops[..., -1] = True
            extra = stops.argmax(axis=-1)
            offset = extra * self.num_envs
            last, discount = (slots + offset) % self._slots, self._powers.take(extra + 1)
            terms = self._rewards(window) * self._powers[:-1]
            reward = terms.sum(axis=-1, where=self._window <= offset[..., None])
        end = flat["end"].take(last)
        after = last + self.num_envs
        if self._stack > 1:
            obs = self._stacked(slots, flat["age"].take(slots))
            next_obs = self._stacked(after, flat["age"].take(last) + 1)
            successor = {"frame": np.moveaxis(next_obs, slots.ndim, 0)[-1]}
        else:
            obs = flat["frame"].take(slots, axis=0)
            next_obs = flat["frame"].take(after, axis=0, mode="wrap")
            successor = {"frame": next_obs}
        mask = None
        if "mask" in flat:
            mask = flat["mask"].take(slots, axis=0)
            successor["mask"] = flat["mask"].take(after, axis=0, mode="wrap")
        if self._finals:
            for index in zip(*(end == _TRUNCATED).nonzero(), strict=True):
                for name, final in self._finals[last[index]].items():
                    successor[name][index] = final
        discount = discount * (end != _TERMINATED)
        action = flat["action"].take(slots)
        return Batch(obs, action, reward, discount, next_obs, mask, successor.get("mask"))

    def ended(self, slots: np.ndarray) -> np.ndarray:
        """Whether each step was the last of its episode."""
        return self._flat["end"].take(slots) != 0

    def clear(self) -> None:
        """Forgets every step. The next one added must start an episode in every environment."""
        self._added_rows = 0
        self._finals.clear()
        if self._stack > 1:
            self._rows["age"][0] = 0

    def _slot_at(self, rank: np.ndarray) -> np.ndarray:
        if self._added_rows <= self._capacity_rows:
            return rank
        return (rank + (self._added_rows - self._capacity_rows) * self.num_envs) % self._slots

    def _rewards(self, slots: np.ndarray) -> np.ndarray:
        raw = self._flat["reward"].take(slots)
        return self._shape_reward(raw).astype(np.float32, copy=False) if self._shape_reward else raw

    def _stacked(self, newest: np.ndarray, age: np.ndarray) -> np.ndarray:
        back = np.arange(self._stack - 1, -1, -1)
        frames = self._flat["frame"].take(newest[..., None] - back * self.num_envs, 0, mode="wrap")
        frames[back > age[..., None]] = 0
        return frames

    # What a checkpoint needs. Rows are numbered from the first ever added, and only the newest
    # two can still change, so earlier ones are saved once.

    def snapshot(self) -> dict[str, Any]:
        """Everything but the rows."""
        return {"added_rows": self._added_rows}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Undoes `snapshot`. The rows follow through `write_rows`."""
        self.clear()
        self._added_rows = snapshot["added_rows"]

    @property
    def row_bytes(self) -> int:
        return sum(column[0].nbytes for column in self._rows.values())

    def live_rows(self) -> range:
        return range(max(0, self._added_rows + 1 - self._ring_rows), self._added_rows + 1)

    def read_rows(self, rows: range) -> dict[str, np.ndarray]:
        slots = self._slots_of(rows)
        piece = {name: column.take(slots, axis=0) for name, column in self._flat.items()}
        finals = [self._finals[slot] for slot in slots[piece["end"] == _TRUNCATED].tolist()]
        return piece | {f"final_{n}": np.array([f[n] for f in finals]) for n in self._seen}

    def write_rows(self, rows: range, piece: Mapping[str, np.ndarray]) -> None:
        """Undoes `read_rows`. Pieces come oldest first; later ones overwrite earlier ones."""
        slots = self._slots_of(rows)
        for slot in slots[self._flat["end"].take(slots) == _TRUNCATED].tolist():
            self._finals.pop(slot, None)
        for name, column in self._flat.items():
            column[slots] = piece[name]
        for index, slot in enumerate(slots[piece["end"] == _TRUNCATED].tolist()):
            self._finals[slot] = {n: piece[f"final_{n}"][index].copy() for n in self._seen}

    def _slots_of(self, rows: range) -> np.ndarray:
        return np.arange(rows.start * self.num_envs, rows.stop * self.num_envs) % self._slots


def _columns(spec: Spec) -> dict[str, tuple[tuple[int, ...], Any]]:
    stacked = spec.frame_stack > 1
    columns: dict[str, tuple[tuple[int, ...], Any]] = {
        "frame": (spec.obs_shape[1:] if stacked else spec.obs_shape, spec.obs_dtype),
        "action": ((), np.int32),
        "reward": ((), np.float32),
        "end": ((), np.uint8),
    }
    if stacked:
        columns["age"] = ((), np.uint8)  # Steps since the episode began, up to the stack's size.
    if spec.masked:
        columns["mask"] = ((spec.num_actions,), np.bool_)
    return columns
