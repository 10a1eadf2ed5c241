"""The replay buffer on the host: a ring buffer of NumPy arrays that stores each frame once."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bellmax.replay.windows import RingSteps, Window, stack_frames
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import Batch, Transition

_TERMINATED, _TRUNCATED = 1, 2
_EXTRA = "extra_"  # The prefix of the columns that hold extras.


class Replay:
    """A replay buffer that keeps the latest steps of E environments, and samples them uniformly.

    A row holds one step of every environment, and a slot is the index of one step: `row * E + e`.
    A step's `next_obs` is the `obs` of the next row, so each frame is stored once. Only the last
    observation of a truncated episode has no row, and is stored separately.

    Args:
      spec: the task.
      capacity_steps: the number of steps to keep over all environments, rounded up to whole rows.
      num_envs: E.
      n_step: the length of the n-step returns. They stop at an episode's end or the newest step.
      gamma: the discount factor.
      shape_reward: a function that is applied to raw rewards when sampling, before they are summed.
      sequence_steps: the length of `batch.sequence` from the sampled step on; 0 gives no sequence.
      burn_in_steps: the number of earlier steps that the sequence starts with.
      centered: whether a sequence lies around the sampled step, as far as its episode allows.
      extras: an example of the further arrays that `add` will get, each [E, ...], by name.
      step_discounts: whether each step has its own `discount`, which replaces `gamma`.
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
        sequence_steps: int = 0,
        burn_in_steps: int = 0,
        centered: bool = False,
        extras: Mapping[str, Any] | None = None,
        step_discounts: bool = False,
    ) -> None:
        if min(capacity_steps, num_envs, n_step) < 1:
            raise ValueError("capacity_steps, num_envs and n_step must each be at least 1.")
        self.num_envs = num_envs
        self._window = Window(
            n_step=n_step,
            gamma=gamma,
            shape_reward=shape_reward,
            sequence_steps=sequence_steps,
            burn_in_steps=burn_in_steps,
            centered=centered,
        )
        self._stack = spec.frame_stack
        self._capacity_rows = math.ceil(capacity_steps / num_envs)
        # Further rows hold the newest step's `next_obs`, and the oldest step's earlier frames.
        self._ring_rows = self._capacity_rows + self._stack
        self._slots = self._ring_rows * num_envs
        self._extras = list(extras or ())
        columns = _columns(spec)
        for name, example in (extras or {}).items():
            columns[_EXTRA + name] = example.shape[1:], example.dtype
        if step_discounts:
            columns["discount"] = (), np.float32
        self._flat = {
            name: np.zeros((self._slots, *shape), dtype) for name, (shape, dtype) in columns.items()
        }
        self._rows = {
            name: column.reshape(self._ring_rows, num_envs, *column.shape[1:])
            for name, column in self._flat.items()
        }
        self._obs_columns: list[str] = [name for name in ("frame", "mask") if name in self._flat]
        self._finals: dict[int, dict[str, np.ndarray]] = {}  # What follows each truncated slot.
        self._added_rows = 0
        self._streams: np.ndarray | None = None

    @classmethod
    def step_bytes(cls, spec: Spec) -> int:
        """Returns the number of bytes that one step takes, without extras."""
        columns = _columns(spec).values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns)

    def __len__(self) -> int:
        return min(self._added_rows, self._capacity_rows) * self.num_envs

    def add(self, step: Transition, *, extras: Mapping[str, ArrayLike] | None = None) -> None:
        """Stores one step of every environment.

        Args:
          step: the transition. If its `obs` or `stream` shows that it does not continue its
            environment's previous step, that episode is truncated, so no return joins the two.
          extras: further arrays to store with it, each [E, ...].

        Raises:
          ValueError: if the step's extras or discount are not as declared, or if it has stacked
            frames and does not continue the previous step. Nothing is stored then.
        """
        rows = self._rows
        if (step.discount is None) == ("discount" in rows):
            raise ValueError(
                "Give every step a discount if the replay buffer has step_discounts=True, and none "
                "otherwise."
            )
        if (extras or self._extras) and set(extras or ()) != set(self._extras):
            raise ValueError(f"This replay buffer needs the extras {self._extras} with each step.")
        row = self._added_rows % self._ring_rows
        after = (row + 1) % self._ring_rows
        self._end_interrupted_episodes(step, row)
        self._streams = None if step.stream is None else np.array(step.stream)
        if step.discount is not None:
            rows["discount"][row] = step.discount
        if extras:
            for name, value in extras.items():
                rows[_EXTRA + name][row] = value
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
            done = step.done
            if done is None:
                done = np.logical_or(step.terminated, step.truncated)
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

    def _end_interrupted_episodes(self, step: Transition, row: int) -> None:
        """Truncates each episode that `step` does not continue, which preserves its `next_obs`."""
        stored = self._rows["frame"][row]
        # Bytes are compared, since a missing value is NaN, which equals nothing.
        given = np.asarray(step.obs[:, -1] if self._stack > 1 else step.obs, stored.dtype)
        if not self._added_rows or (self._streams is None and stored.tobytes() == given.tobytes()):
            return
        interrupted = (_as_bytes(stored) != _as_bytes(given)).any(axis=1)
        if self._streams is not None:
            interrupted |= self._streams != step.stream
        interrupted &= self._rows["end"][row - 1] == 0
        if not interrupted.any():
            return
        if self._stack > 1:
            raise ValueError(
                "This step does not continue the previous one, and stacked frames are stored only "
                "once. Add each episode's steps in order, at the same environment index."
            )
        self.truncate(interrupted)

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
                final = {name: self._rows[name][after, env].copy() for name in self._obs_columns}
                self._finals[row * self.num_envs + env] = final

    def sample(
        self, batch_size: int, rng: np.random.Generator, *, batches: int | None = None
    ) -> tuple[np.ndarray, Batch]:
        """Samples steps uniformly, with replacement.

        Args:
          batch_size: B.
          rng: the random number generator.
          batches: K, to sample that many batches at once.

        Returns:
          The slots, [B], and their `Batch`. With `batches`, the leading axes are [K, B].
        """
        slots, _ = Replay._draw(self, batch_size, rng, batches=batches)
        return slots, self.get(slots)

    def _draw(
        self, batch_size: int, rng: np.random.Generator, *, batches: int | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Samples slots, and their importance weights if there are any."""
        shape = self._sample_shape(batch_size, batches)
        return self._slot_at((rng.random(shape) * len(self)).astype(np.intp)), None

    def slots(self) -> np.ndarray:
        """Returns the slots of all stored steps, oldest first."""
        return self._slot_at(np.arange(len(self)))

    def get(self, slots: np.ndarray) -> Batch:
        """Returns the n-step transitions that start at `slots`, with the same leading axes."""
        return self._window.gather(_HostSteps(self), slots)

    def _observations(self, slots: np.ndarray) -> np.ndarray:
        """Returns only the observations, which takes far less memory than `get` may."""
        return _HostSteps(self).take("obs", slots)

    def ended(self, slots: np.ndarray) -> np.ndarray:
        """Returns whether each step was the last of its episode."""
        return self._flat["end"].take(slots) != 0

    def clear(self) -> None:
        """Removes every step. The next one added must start an episode in every environment."""
        self._added_rows, self._streams = 0, None
        self._finals.clear()
        if self._stack > 1:
            self._rows["age"][0] = 0

    def _sample_shape(self, batch_size: int, batches: int | None) -> tuple[int, ...]:
        if not self._added_rows:
            raise ValueError("The replay buffer is empty. Add steps before sampling.")
        return (batch_size,) if batches is None else (batches, batch_size)

    def _slot_at(self, rank: np.ndarray) -> np.ndarray:
        """Returns the slot of the `rank`-th oldest step."""
        if self._added_rows <= self._capacity_rows:
            return rank
        return (rank + (self._added_rows - self._capacity_rows) * self.num_envs) % self._slots

    # Checkpoints. Only the newest two rows can still change, so earlier ones are saved only once.

    def snapshot(self) -> dict[str, Any]:
        """Returns all of the state except the rows, for a checkpoint."""
        return {"added_rows": self._added_rows}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Loads a `snapshot`. Load the rows afterwards, with `write_rows`."""
        self.clear()
        self._added_rows = snapshot["added_rows"]

    @property
    def row_bytes(self) -> int:
        """The number of bytes in one row, which holds a step of every environment."""
        return sum(column[0].nbytes for column in self._rows.values())

    def live_rows(self) -> range:
        """Returns the rows that are still stored, numbered from the first that was ever added."""
        return range(max(0, self._added_rows + 1 - self._ring_rows), self._added_rows + 1)

    def read_rows(self, rows: range) -> dict[str, np.ndarray]:
        """Copies some of the `live_rows`, by column, for a checkpoint."""
        slots = self._slots_of(rows)
        piece = {name: column.take(slots, axis=0) for name, column in self._flat.items()}
        finals = [self._finals[slot] for slot in slots[piece["end"] == _TRUNCATED].tolist()]
        return piece | {f"final_{n}": np.array([f[n] for f in finals]) for n in self._obs_columns}

    def write_rows(self, rows: range, piece: Mapping[str, np.ndarray]) -> None:
        """Loads a result of `read_rows`. Give the oldest first, since later ones overwrite it."""
        slots = self._slots_of(rows)
        for slot in slots[self._flat["end"].take(slots) == _TRUNCATED].tolist():
            self._finals.pop(slot, None)
        for name, column in self._flat.items():
            column[slots] = piece[name]
        for index, slot in enumerate(slots[piece["end"] == _TRUNCATED].tolist()):
            self._finals[slot] = {n: piece[f"final_{n}"][index].copy() for n in self._obs_columns}

    def _slots_of(self, rows: range) -> np.ndarray:
        return np.arange(rows.start * self.num_envs, rows.stop * self.num_envs) % self._slots


class _HostSteps(RingSteps):
    """Lets a `Window` read a `Replay`."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._flat = replay, replay._flat
        self.num_envs, self.ring_rows = replay.num_envs, replay._ring_rows

    def ended(self, slots: np.ndarray) -> np.ndarray:
        return self._replay.ended(slots)

    def stored_rows(self) -> tuple[int, int]:
        added = self._replay._added_rows
        return max(0, added - self._replay._capacity_rows), added - 1

    def take(self, name: str, slots: np.ndarray) -> Any:
        if name == "obs":
            return self._obs(slots, later=0)
        if name == "extras":
            names = self._replay._extras
            return {name: self.take(_EXTRA + name, slots) for name in names} if names else None
        return self._flat[name].take(slots, axis=0) if name in self._flat else None

    def outcome(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        end, next_obs, next_mask = self._flat["end"].take(slots), self._obs(slots, later=1), None
        if "mask" in self._flat:
            next_mask = self._flat["mask"].take(slots + self.num_envs, axis=0, mode="wrap")
        if finals := self._replay._finals:
            newest_frame = (-1,) if self._replay._stack > 1 else ()
            for index in zip(*(end == _TRUNCATED).nonzero(), strict=True):
                final = finals[slots[index]]
                next_obs[index + newest_frame] = final["frame"]
                if next_mask is not None:
                    next_mask[index] = final["mask"]
        return next_obs, next_mask, end == _TERMINATED

    def _obs(self, slots: np.ndarray, *, later: int) -> np.ndarray:
        """Returns the observations at `slots`, or with `later=1` those of the next row."""
        frames, depth = self._flat["frame"], self._replay._stack
        newest = slots + self.num_envs if later else slots
        if depth == 1:
            return frames.take(newest, axis=0, mode="wrap")
        age = self._flat["age"].take(slots) + later
        return stack_frames(frames, newest, depth, stride=self.num_envs, age=age)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return np.frombuffer(rows.tobytes(), np.uint8).reshape(len(rows), -1)


def _columns(spec: Spec) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Returns the shape and type of each array that is stored for a step."""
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
        columns["mask"] = ((sum(spec.choices),), np.bool_)
    return columns
