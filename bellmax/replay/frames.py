"""Keeps image frames on the accelerator, so that each is transferred only once.

On the host, an observation is then the ids of its frames, oldest first. Replay buffers and rollouts
store and stack the ids like any small observation, and the device gathers the frames.

- Id 0 is a frame of zeros, which precedes an episode's start.
- A positive id is an index into a ring buffer on the device, with one frame for each step.
- A negative id is a host frame: one that has no index in the ring, such as an episode's last. The
  host keeps it, and copies it to a cache after the ring when a batch first needs it.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.spaces.fields import Field
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Rollout, Transition

_CACHE_FRACTION = 0.01  # The cache holds what one call can need, plus this fraction of the ring.


class FrameStore:
    """Stores the frames of each environment's last `rows` steps on the device.

    Args:
      spec: the task. An observation that is not a stack counts as one frame.
      num_envs: E.
      rows: how many steps of each environment can still be sampled.
      draw: the shapes of the largest `Batch` or `Rollout` that is gathered at once.

    Attributes:
      id_spec: the task, with frame ids in place of observations.
      template: the shape and type of `array`.
      array: the flattened frames, once `start` has allocated them. Writers must donate it.
    """

    array: Array

    def __init__(self, spec: Spec, *, num_envs: int, rows: int, draw: Any) -> None:
        self._spec, self._num_envs, self._depth = spec, num_envs, spec.frame_stack
        ids = Field(shape=(self._depth,), dtype="int32")
        self.id_spec = dataclasses.replace(spec, fields=(ids,), columns=())
        self._frame_shape = spec.obs_shape[1:] if self._depth > 1 else spec.obs_shape
        self._size = math.prod(self._frame_shape)

        self._ring_rows = rows + self._depth
        self._cache_start = 1 + self._ring_rows * num_envs
        drawn = sum(obs.size for obs in observations(draw)) // self._size
        self._cache_size = drawn + num_envs * self._depth + int(_CACHE_FRACTION * self._cache_start)
        shape = self._cache_start + self._cache_size, self._size
        self.template = jax.ShapeDtypeStruct(shape, spec.obs_dtype)

        self._row = 0  # The newest row that any environment has reached.
        self._unsent: list[tuple[np.ndarray, np.ndarray]] = []
        self._empty_writes: dict[int, tuple[np.ndarray, Array]] = {}
        self._host_frames: dict[int, np.ndarray] = {}
        self._host_rows: collections.deque[tuple[int, int]] = collections.deque()
        self._last_host_id = 0
        self._cached_at: dict[int, int] = {}

        self._write_now, self._take_now = jax.jit(write, donate_argnums=0), jax.jit(_take)
        self._gather_now = jax.jit(_gather, static_argnums=2)

    def start(self) -> None:
        self.array = jnp.zeros(self.template.shape, self.template.dtype)

    def seek(self, row: int) -> None:
        """Records that each environment has taken `row` steps, before a checkpoint is loaded."""
        self._row = row

    # Assigning ids to frames.

    def begin(self, obs: np.ndarray, envs: slice, row: int) -> np.ndarray:
        """Stores the first observations of `envs`, at step `row`, and returns their ids."""
        frames = self._split(obs)
        earlier = self.add_to_host(frames[:, :-1]).reshape(len(obs), self._depth - 1)
        return np.column_stack([earlier, self._add_newest(frames, envs, row)])

    def follow(
        self, ids: np.ndarray, step: Transition, obs: np.ndarray, envs: slice, row: int
    ) -> tuple[Transition, np.ndarray]:
        """Stores the new frames of one step of G environments.

        Args:
          ids: the ids of `step.obs`, [G, depth].
          step: the transition.
          obs: the next observations. Where the step ended an episode, this starts the next one.
          envs: the indices of these environments among all of them.
          row: how many steps each of them has now taken.

        Returns:
          The step with ids in place of observations, and the ids of `obs`.
        """
        next_ids = np.column_stack([ids[:, 1:], self._add_newest(self._split(obs), envs, row)])
        new_ids = next_ids
        if step.done.any():
            new_ids = next_ids.copy()
            new_ids[step.done, :-1] = 0
            next_ids[step.done, -1] = self.add_to_host(self._split(step.next_obs[step.done])[:, -1])
        return step._replace(obs=ids, next_obs=next_ids), new_ids

    def add_rows(self, frames: np.ndarray, rows: range) -> np.ndarray:
        """Writes each environment's frame for each of `rows` to the ring, and returns the ids."""
        slots = np.arange(rows.start * self._num_envs, rows.stop * self._num_envs)
        ids = (1 + slots % (self._cache_start - 1)).astype(np.int32)
        self.send()
        self._write(ids, frames.reshape(-1, self._size))
        return ids

    def add_to_host(self, frames: np.ndarray) -> np.ndarray:
        """Keeps frames on the host for as long as the ring keeps a step, and returns their ids."""
        frames = frames.reshape(-1, self._size)
        ids = self._last_host_id - np.arange(1, len(frames) + 1, dtype=np.int32)
        self._last_host_id -= len(frames)
        for host_id, frame in zip(ids.tolist(), frames, strict=True):
            self._host_frames[host_id] = frame.astype(self.template.dtype)
            self._host_rows.append((self._row, host_id))
        return ids

    def add_observations(self, obs: np.ndarray) -> np.ndarray:
        """Keeps whole observations on the host, and returns their ids, [..., depth]."""
        leading = obs.shape[: obs.ndim - len(self._spec.obs_shape)]
        return self.add_to_host(obs).reshape(*leading, self._depth)

    def _add_newest(self, frames: np.ndarray, envs: slice, row: int) -> np.ndarray:
        self._row = row
        while self._host_rows and self._host_rows[0][0] < row - self._ring_rows:
            del self._host_frames[self._host_rows.popleft()[1]]
        first = 1 + row % self._ring_rows * self._num_envs
        ids = np.arange(first + envs.start, first + envs.stop, dtype=np.int32)
        self._unsent.append((ids, np.ascontiguousarray(frames[:, -1])))
        return ids

    def _split(self, obs: np.ndarray) -> np.ndarray:
        return obs.reshape(len(obs), self._depth, self._size)

    # Sending frames to the device, and reading them back.

    def take_unsent(self, count: int) -> tuple[np.ndarray, AnyArray]:
        """Returns `count` indices and frames for a compiled call to `write`. Sends any others."""
        taken: tuple[np.ndarray, AnyArray]
        if self._unsent and len(self._unsent[-1][0]) == count:
            taken = self._unsent.pop()
        elif count in self._empty_writes:
            taken = self._empty_writes[count]
        else:
            outside = self.template.shape[0] + np.arange(count, dtype=np.int32)
            zeros = jnp.zeros((count, self._size), self.template.dtype)
            taken = self._empty_writes[count] = outside, zeros
        self.send()
        return taken

    def send(self) -> None:
        """Writes all waiting frames to the device."""
        for indices, frames in self._unsent:
            self.array = self._write_now(self.array, indices, frames)
        self._unsent.clear()

    def locate(self, ids: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Converts arrays of ids to indices into `array`, which are valid until the next call."""
        host_ids = [part[part < 0] for part in ids]
        if not any(map(len, host_ids)):
            return list(ids)
        needed = set(np.concatenate(host_ids).tolist())
        if len(self._cached_at) + len(needed - self._cached_at.keys()) > self._cache_size:
            self._cached_at.clear()
        if missing := sorted(needed - self._cached_at.keys()):
            indices = self._cache_start + len(self._cached_at) + np.arange(len(missing))
            frames = np.array([self._host_frames[one] for one in missing])
            self._write(indices.astype(np.int32), frames)
            self._cached_at.update(zip(missing, indices.tolist(), strict=True))
        located = [part.copy() for part in ids]
        for part, own in zip(located, host_ids, strict=True):
            part[part < 0] = [self._cached_at[one] for one in own.tolist()]
        return located

    def gather(self, array: Array, indices: Sequence[Array]) -> list[Array]:
        """Gathers observations under `jit`, from arrays of frame indices, [..., depth]."""
        return _gather(array, indices, self._spec.obs_shape)

    def gather_now(self, ids: Sequence[np.ndarray]) -> list[Array]:
        """Gathers the observations for arrays of ids, and leaves them on the device."""
        self.send()
        indices = self.locate(ids)  # It may replace the array.
        return self._gather_now(self.array, indices, self._spec.obs_shape)

    def read_frames(self, ids: np.ndarray) -> np.ndarray:
        """Copies the frames of N ids to the host, [N, ...]."""
        self.send()
        ids = ids.ravel()
        padded = np.zeros(1 << (len(ids) - 1).bit_length(), np.int32)  # Limits recompilation.
        padded[: len(ids)] = np.maximum(ids, 0)
        frames = np.asarray(self._take_now(self.array, padded))[: len(ids)].copy()
        for index in np.flatnonzero(ids < 0):
            frames[index] = self._host_frames[int(ids[index])]
        return frames.reshape(len(ids), *self._frame_shape)

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Copies the observations of `ids`, [..., depth], to the host."""
        return self.read_frames(ids).reshape(*ids.shape[:-1], *self._spec.obs_shape)

    def id_shapes(self, draw: Any) -> Any:
        """Returns the shapes of a `Batch` or `Rollout` with ids in place of observations."""
        axes = len(self._spec.obs_shape)
        shapes = [(*obs.shape[:-axes], self._depth) for obs in observations(draw)]
        return with_observations(draw, [jax.ShapeDtypeStruct(one, np.int32) for one in shapes])

    def _write(self, indices: np.ndarray, frames: np.ndarray) -> None:
        """Sends any number of frames, in powers of two so that few shapes are compiled."""
        while len(indices):
            count = 1 << (len(indices).bit_length() - 1)
            self.array = self._write_now(self.array, indices[:count], frames[:count])
            indices, frames = indices[count:], frames[count:]


def write(array: Array, indices: Array, frames: Array) -> Array:
    """Writes `frames` at distinct `indices` under `jit`. Indices past the end are ignored."""
    return array.at[indices].set(frames, mode="drop", unique_indices=True)


def _take(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds")


def _gather(array: Array, indices: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    found = [_take(array, part).reshape(*part.shape[:-1], *shape) for part in indices]
    return jax.lax.optimization_barrier(found)  # Keeps XLA from repeating each gather.


def observations(draw: Any) -> list[AnyArray]:
    """Returns the arrays of observations in a `Batch` or a `Rollout`."""
    if isinstance(draw, Rollout):
        return [draw.steps.obs, draw.steps.next_obs]
    return [draw.obs, draw.next_obs] + ([] if draw.sequence is None else [draw.sequence.obs])


def with_observations(draw: Any, arrays: Sequence[AnyArray]) -> Any:
    """Returns `draw` with `arrays` in place of its `observations`."""
    obs, next_obs, *rest = arrays
    if isinstance(draw, Rollout):
        return draw._replace(steps=draw.steps._replace(obs=obs, next_obs=next_obs))
    sequence = draw.sequence._replace(obs=rest[0]) if rest else None
    return draw._replace(obs=obs, next_obs=next_obs, sequence=sequence)
