"""Frames that stay on the device, and the ids by which the host knows them.

On the host an observation is then the ids of its frames, oldest first. Replays and rollouts store
and stack those as they would any small observation, and the device gathers what they stand for.

- Id 0 is a frame of zeros, which precedes an episode's start.
- A positive id is a place in a ring. Each step of each environment writes one.
- A negative id is a loose frame, which has no place in the ring, such as an episode's last. The
  host keeps it, and sends it to a spare place when a batch first needs it.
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

_SPARE_SHARE = 0.01  # Of the ring, beyond what one launch can need.


class FrameStore:
    """The frames of the last `rows` steps of each environment.

    Args:
      spec: the task. An observation that is no stack counts as one frame.
      num_envs: E.
      rows: how many steps of each environment can still be drawn.
      draw: the shapes of the most that is gathered at once, as a `Batch` or a `Rollout`.

    Attributes:
      id_spec: the task, with ids for observations.
      frame_shape: that of one frame.
      template: the shape and type of `array`.
      array: the frames, each flat, once `start` has made room. Whatever writes to it donates it.
    """

    array: Array

    def __init__(self, spec: Spec, *, num_envs: int, rows: int, draw: Any) -> None:
        self._spec, self._num_envs, self._depth = spec, num_envs, spec.frame_stack
        ids = Field(shape=(self._depth,), dtype="int32")
        self.id_spec = dataclasses.replace(spec, fields=(ids,), columns=())
        self.frame_shape = spec.obs_shape[1:] if self._depth > 1 else spec.obs_shape
        self._size = math.prod(self.frame_shape)

        self._ring_rows = rows + self._depth
        self._first_spare = 1 + self._ring_rows * num_envs
        drawn = sum(obs.size for obs in observations(draw)) // self._size
        self._spares = drawn + num_envs * self._depth + int(_SPARE_SHARE * self._first_spare)
        places = self._first_spare + self._spares
        self.template = jax.ShapeDtypeStruct((places, self._size), spec.obs_dtype)

        self._row = 0  # The newest that an environment has reached.
        self._unsent: list[tuple[np.ndarray, np.ndarray]] = []
        self._nothing: dict[int, tuple[np.ndarray, Array]] = {}
        self._loose: dict[int, np.ndarray] = {}
        self._loose_rows: collections.deque[tuple[int, int]] = collections.deque()
        self._last_loose = 0
        self._spare_of: dict[int, int] = {}

        self._write_now, self._take_now = jax.jit(write, donate_argnums=0), jax.jit(_take)
        self._gather_now = jax.jit(_gather, static_argnums=2)

    def start(self) -> None:
        self.array = jnp.zeros(self.template.shape, self.template.dtype)

    def seek(self, row: int) -> None:
        """Says that each environment has taken `row` steps, before a checkpoint's frames come."""
        self._row = row

    # Giving ids to frames.

    def begin(self, obs: np.ndarray, envs: slice, row: int) -> np.ndarray:
        """The ids [G, depth] of what `envs` see after `row` steps, with no step known before."""
        frames = self._split(obs)
        earlier = self.add_loose(frames[:, :-1]).reshape(len(obs), self._depth - 1)
        return np.column_stack([earlier, self._add_newest(frames, envs, row)])

    def follow(
        self, ids: np.ndarray, step: Transition, obs: np.ndarray, envs: slice, row: int
    ) -> tuple[Transition, np.ndarray]:
        """Takes the new frames of one step.

        Args:
          ids: those of `step.obs`, [G, depth].
          step: the step of `envs`.
          obs: what they see next, which is a new episode's start where the step ended one.
          envs: their place among all environments.
          row: how many steps each has now taken.

        Returns:
          The step with ids for observations, and the ids of `obs`.
        """
        next_ids = np.column_stack([ids[:, 1:], self._add_newest(self._split(obs), envs, row)])
        new_ids = next_ids
        if step.done.any():
            new_ids = next_ids.copy()
            new_ids[step.done, :-1] = 0
            next_ids[step.done, -1] = self.add_loose(self._split(step.next_obs[step.done])[:, -1])
        return step._replace(obs=ids, next_obs=next_ids), new_ids

    def add_rows(self, frames: np.ndarray, rows: range) -> np.ndarray:
        """Puts a frame for each environment in each of `rows` into the ring, and gives the ids."""
        slots = np.arange(rows.start * self._num_envs, rows.stop * self._num_envs)
        ids = (1 + slots % (self._first_spare - 1)).astype(np.int32)
        self.send()
        self._write(ids, frames.reshape(-1, self._size))
        return ids

    def add_loose(self, frames: np.ndarray) -> np.ndarray:
        """Keeps frames for as long as the ring keeps a step, and gives their ids, flat."""
        frames = frames.reshape(-1, self._size)
        ids = self._last_loose - np.arange(1, len(frames) + 1, dtype=np.int32)
        self._last_loose -= len(frames)
        for loose_id, frame in zip(ids.tolist(), frames, strict=True):
            self._loose[loose_id] = frame.astype(self.template.dtype)
            self._loose_rows.append((self._row, loose_id))
        return ids

    def add_observations(self, obs: np.ndarray) -> np.ndarray:
        """The ids [..., depth] of whole observations, all of whose frames become loose."""
        leading = obs.shape[: obs.ndim - len(self._spec.obs_shape)]
        return self.add_loose(obs).reshape(*leading, self._depth)

    def _add_newest(self, frames: np.ndarray, envs: slice, row: int) -> np.ndarray:
        self._row = row
        while self._loose_rows and self._loose_rows[0][0] < row - self._ring_rows:
            del self._loose[self._loose_rows.popleft()[1]]
        first = 1 + row % self._ring_rows * self._num_envs
        ids = np.arange(first + envs.start, first + envs.stop, dtype=np.int32)
        self._unsent.append((ids, np.ascontiguousarray(frames[:, -1])))
        return ids

    def _split(self, obs: np.ndarray) -> np.ndarray:
        return obs.reshape(len(obs), self._depth, self._size)

    # Sending frames, and finding them again.

    def take_unsent(self, count: int) -> tuple[np.ndarray, AnyArray]:
        """Places and `count` frames for a launch to `write`. Any others are sent now."""
        if self._unsent and len(self._unsent[-1][0]) == count:
            taken: tuple[np.ndarray, AnyArray] = self._unsent.pop()
        else:
            if count not in self._nothing:
                nowhere = self.template.shape[0] + np.arange(count, dtype=np.int32)
                self._nothing[count] = nowhere, jnp.zeros((count, self._size), self.template.dtype)
            taken = self._nothing[count]
        self.send()
        return taken

    def send(self) -> None:
        """Sends the frames that no launch has taken."""
        for places, frames in self._unsent:
            self.array = self._write_now(self.array, places, frames)
        self._unsent.clear()

    def locate(self, ids: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Arrays of ids as places in `array`, which hold until the next call."""
        loose = [part[part < 0] for part in ids]
        if not any(map(len, loose)):
            return list(ids)
        needed = set(np.concatenate(loose).tolist())
        if len(self._spare_of) + len(needed - self._spare_of.keys()) > self._spares:
            self._spare_of.clear()
        if missing := sorted(needed - self._spare_of.keys()):
            places = self._first_spare + len(self._spare_of) + np.arange(len(missing))
            self._write(places.astype(np.int32), np.array([self._loose[one] for one in missing]))
            self._spare_of.update(zip(missing, places.tolist(), strict=True))
        located = [part.copy() for part in ids]
        for part, own in zip(located, loose, strict=True):
            part[part < 0] = [self._spare_of[one] for one in own.tolist()]
        return located

    def gather(self, array: Array, places: Sequence[Array]) -> list[Array]:
        """Under `jit`: the observations whose frames lie at arrays of `places`, [..., depth]."""
        return _gather(array, places, self._spec.obs_shape)

    def gather_now(self, ids: Sequence[np.ndarray]) -> list[Array]:
        """The observations of arrays of ids, on the device."""
        self.send()
        places = self.locate(ids)  # It may replace the array.
        return self._gather_now(self.array, places, self._spec.obs_shape)

    def read_frames(self, ids: np.ndarray) -> np.ndarray:
        """Copies on the host, [N, *frame_shape], of the frames of N ids."""
        self.send()
        ids = ids.ravel()
        padded = np.zeros(1 << (len(ids) - 1).bit_length(), np.int32)  # Few sizes compile.
        padded[: len(ids)] = np.maximum(ids, 0)
        frames = np.asarray(self._take_now(self.array, padded))[: len(ids)].copy()
        for index in np.flatnonzero(ids < 0):
            frames[index] = self._loose[int(ids[index])]
        return frames.reshape(len(ids), *self.frame_shape)

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Copies on the host of the observations of `ids`, [..., depth]."""
        return self.read_frames(ids).reshape(*ids.shape[:-1], *self._spec.obs_shape)

    def id_shapes(self, draw: Any) -> Any:
        """The shapes of a draw, with ids for its observations."""
        axes = len(self._spec.obs_shape)
        shapes = [(*obs.shape[:-axes], self._depth) for obs in observations(draw)]
        return with_observations(draw, [jax.ShapeDtypeStruct(one, np.int32) for one in shapes])

    def _write(self, places: np.ndarray, frames: np.ndarray) -> None:
        """Sends any number of frames, in powers of two so that few sizes compile."""
        while len(places):
            count = 1 << (len(places).bit_length() - 1)
            self.array = self._write_now(self.array, places[:count], frames[:count])
            places, frames = places[count:], frames[count:]


def write(array: Array, places: Array, frames: Array) -> Array:
    """Under `jit`: `array` with `frames` at distinct `places`. Those past its end are dropped."""
    return array.at[places].set(frames, mode="drop", unique_indices=True)


def _take(array: Array, places: Array) -> Array:
    return array.at[places].get(mode="promise_in_bounds")


def _gather(array: Array, places: Sequence[Array], shape: tuple[int, ...]) -> list[Array]:
    found = [_take(array, part).reshape(*part.shape[:-1], *shape) for part in places]
    return jax.lax.optimization_barrier(found)  # Each is gathered once, whatever reads it.


def observations(draw: Any) -> list[AnyArray]:
    """The arrays of observations in a `Batch` or a `Rollout`."""
    if isinstance(draw, Rollout):
        return [draw.steps.obs, draw.steps.next_obs]
    return [draw.obs, draw.next_obs] + ([] if draw.sequence is None else [draw.sequence.obs])


def with_observations(draw: Any, arrays: Sequence[AnyArray]) -> Any:
    """`draw` with `arrays` in place of its `observations`."""
    obs, next_obs, *rest = arrays
    if isinstance(draw, Rollout):
        return draw._replace(steps=draw.steps._replace(obs=obs, next_obs=next_obs))
    sequence = draw.sequence._replace(obs=rest[0]) if rest else None
    return draw._replace(obs=obs, next_obs=next_obs, sequence=sequence)
