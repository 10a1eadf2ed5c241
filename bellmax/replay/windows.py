"""Builds a batch from stored steps: frame stacks, n-step returns, and sequences.

The host's replay buffer, the device's, and a data set each expose their storage as `Steps`. This
file alone decides what a batch holds, for NumPy and JAX arrays alike.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bellmax.spaces.steps import AnyArray, Batch, StepSequence

_ZERO = np.float32(0)


class Steps(abc.ABC):
    """The storage that a `Window` reads. A slot is the index of one step, in arrays of any shape.

    Attributes:
      xp: `numpy` or `jax.numpy`.
    """

    xp: Any = np

    @abc.abstractmethod
    def shift(self, slots: AnyArray, offsets: AnyArray) -> AnyArray:
        """Returns the slots of the same environment's steps that came `offsets` later."""

    @abc.abstractmethod
    def count_after(self, slots: AnyArray, most: int) -> AnyArray:
        """Counts the later stored steps of the same episode, up to `most`."""

    @abc.abstractmethod
    def count_before(self, slots: AnyArray, most: int) -> AnyArray:
        """Counts the earlier stored steps of the same episode, up to `most`."""

    @abc.abstractmethod
    def take(self, name: str, slots: AnyArray) -> Any:
        """Returns the steps' `obs`, `action`, `reward`, `mask`, `discount` or `extras`, or None."""

    @abc.abstractmethod
    def outcome(self, slots: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Returns each step's `next_obs`, `next_mask` and `terminated`."""


class RingSteps(Steps):
    """Steps in a ring buffer. Environment e's step in a row has the slot `row * num_envs + e`.

    Attributes:
      num_envs: the number of steps in a row.
      ring_rows: the number of rows.
    """

    num_envs: int
    ring_rows: int

    @abc.abstractmethod
    def ended(self, slots: AnyArray) -> AnyArray:
        """Returns whether each step was the last of its episode."""

    @abc.abstractmethod
    def stored_rows(self) -> tuple[AnyArray, AnyArray]:
        """Returns the oldest and newest stored rows, counted from the first ever added."""

    def shift(self, slots: AnyArray, offsets: AnyArray) -> AnyArray:
        return (slots + offsets * self.num_envs) % (self.ring_rows * self.num_envs)

    def count_after(self, slots: AnyArray, most: int) -> AnyArray:
        _, newest = self.stored_rows()
        later = self.shift(slots[..., None], self.xp.arange(most + 1))
        return self._first(self.ended(later) | self._in_row(later, newest), most)

    def count_before(self, slots: AnyArray, most: int) -> AnyArray:
        oldest, _ = self.stored_rows()
        earlier = self.shift(slots[..., None], -self.xp.arange(most + 1))
        begins_episode = self.ended(self.shift(earlier, -1))
        return self._first(begins_episode | self._in_row(earlier, oldest), most)

    def _in_row(self, slots: AnyArray, row: AnyArray) -> AnyArray:
        return slots // self.num_envs == row % self.ring_rows

    def _first(self, stops: AnyArray, most: int) -> AnyArray:
        """Returns the index of the first true value on the last axis, or `most` if none is."""
        return self.xp.where(stops, self.xp.arange(most + 1), most).min(axis=-1)


def stack_frames(
    frames: AnyArray, newest: AnyArray, depth: int, *, stride: int = 1, age: AnyArray = None
) -> AnyArray:
    """Stacks `depth` frames, [..., depth, H, W], that end at the indices `newest`.

    Args:
      frames: single frames, [N, H, W].
      newest: the index of each stack's newest frame, [...].
      depth: the number of frames in a stack.
      stride: the distance in `frames` between consecutive frames of one environment.
      age: the number of steps since each episode began, [...]. Earlier frames become zeros.
    """
    back = np.arange(depth - 1, -1, -1)
    stacks = frames.take(newest[..., None] - back * stride, axis=0, mode="wrap")
    if age is None:
        return stacks
    return put(stacks, back > age[..., None], 0)


def put(array: AnyArray, where: AnyArray, values: AnyArray) -> AnyArray:
    """Sets `array[where] = values`, in place for NumPy. `where` covers the leading axes."""
    if isinstance(array, np.ndarray):
        array[where] = np.broadcast_to(values, array.shape)[where] if np.ndim(values) else values
        return array
    where = where.reshape(*where.shape, *[1] * (array.ndim - where.ndim))
    return array.__array_namespace__().where(where, values, array)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """Describes which steps around a sampled one go into a batch.

    Attributes:
      n_step: the length of the n-step returns. They stop at an episode's end or the newest step.
      gamma: the discount factor of steps that have none of their own.
      shape_reward: a function that is applied to raw rewards before they are summed.
      sequence_steps: the length of `Batch.sequence` from the sampled step on; 0 gives no sequence.
      burn_in_steps: the number of earlier steps that the sequence starts with.
      centered: the sequence lies around the sampled step, and is moved to fit inside its episode.
        It then holds an episode's first and last steps about as often as the others.
    """

    n_step: int = 1
    gamma: float = 0.99
    shape_reward: Callable[[AnyArray], AnyArray] | None = None
    sequence_steps: int = 0
    burn_in_steps: int = 0
    centered: bool = False

    def __post_init__(self) -> None:
        if self.n_step < 1 or min(self.sequence_steps, self.burn_in_steps) < 0:
            raise ValueError("n_step must be at least 1, and sequence lengths at least 0.")
        if self.burn_in_steps and not self.sequence_steps:
            raise ValueError("burn_in_steps precede a sequence. Give sequence_steps too.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Window":
        """Makes a window from a replay buffer's options, and ignores those that it lacks."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: options[name] for name in names if name in options})

    @cached_property
    def _discounts(self) -> np.ndarray:
        return (self.gamma ** np.arange(self.n_step + 1.0)).astype(np.float32)

    def gather(self, steps: Steps, slots: AnyArray) -> Batch:
        """Builds the batch of the windows that start at `slots`, or are `centered` on them."""
        if self.centered and (others := self.sequence_steps - 1) > 0:
            wanted = steps.xp.maximum(others // 2, others - steps.count_after(slots, others))
            slots = steps.shift(slots, -steps.xp.minimum(wanted, steps.count_before(slots, others)))
        last, reward, discount = self._n_step_return(steps, slots)
        next_obs, next_mask, terminated = steps.outcome(last)
        return Batch(
            obs=steps.take("obs", slots),
            action=steps.take("action", slots),
            reward=reward,
            discount=steps.xp.where(terminated, _ZERO, discount),
            next_obs=next_obs,
            mask=steps.take("mask", slots),
            next_mask=next_mask,
            sequence=self._sequence(steps, slots) if self.sequence_steps else None,
            extras=steps.take("extras", slots),
        )

    def _n_step_return(self, steps: Steps, slots: AnyArray) -> tuple[AnyArray, ...]:
        """Returns each window's last slot, its discounted reward, and the discount after it."""
        xp = steps.xp
        if self.n_step == 1:
            own = steps.take("discount", slots)
            return slots, self._rewards(steps, slots), self._discounts[1] if own is None else own
        ahead, later = xp.arange(self.n_step), steps.count_after(slots, self.n_step - 1)
        is_inside, ahead_slots = ahead <= later[..., None], steps.shift(slots[..., None], ahead)
        if (own := steps.take("discount", ahead_slots)) is None:
            powers = xp.asarray(self._discounts)
            weights, discount = powers[:-1], powers[later + 1]
        else:
            products = xp.where(is_inside, own, np.float32(1)).cumprod(axis=-1)
            weights = xp.concatenate([xp.ones_like(own[..., :1]), products[..., :-1]], axis=-1)
            discount = products[..., -1]
        reward = (self._rewards(steps, ahead_slots) * weights).sum(axis=-1, where=is_inside)
        return steps.shift(slots, later), reward, discount

    def _sequence(self, steps: Steps, slots: AnyArray) -> StepSequence:
        xp, axis = steps.xp, slots.ndim
        later = earlier = xp.zeros_like(slots)
        if self.sequence_steps > 1:
            later = steps.count_after(slots, self.sequence_steps - 1)
        if self.burn_in_steps:
            earlier = steps.count_before(slots, self.burn_in_steps)
        last_obs, last_mask, terminated = steps.outcome(steps.shift(slots, later))

        # There is one more state than steps. Those outside the episode repeat its nearest one.
        times = np.arange(-self.burn_in_steps, self.sequence_steps + 1)
        first_time, last_time = -earlier[..., None], later[..., None]
        state_slots = steps.shift(slots[..., None], xp.clip(times, first_time, last_time))
        is_successor = (times > last_time) & ~terminated[..., None]
        obs = put(steps.take("obs", state_slots), is_successor, xp.expand_dims(last_obs, axis))
        mask = steps.take("mask", state_slots)
        if mask is not None:
            mask = put(mask, is_successor, xp.expand_dims(last_mask, axis))

        step_times, step_slots = times[:-1], state_slots[..., :-1]
        valid = (step_times >= first_time) & (step_times <= last_time)
        return StepSequence(
            obs=obs,
            action=steps.take("action", step_slots),
            reward=xp.where(valid, self._rewards(steps, step_slots), _ZERO),
            terminated=(step_times == last_time) & terminated[..., None],
            valid=valid,
            mask=mask,
            extras=steps.take("extras", step_slots),
            discount=steps.take("discount", step_slots),
        )

    def _rewards(self, steps: Steps, slots: AnyArray) -> AnyArray:
        raw = steps.take("reward", slots)
        if self.shape_reward is None:
            return raw
        return steps.xp.asarray(self.shape_reward(raw), np.float32)
