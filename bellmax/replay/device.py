"""The replay buffer as pure JAX functions, for the compiled loop.

It stores whole transitions with their `next_obs`, because observations here are too small to be
worth storing only once. Slots are numbered as in `Replay`: by row, and then by environment.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.replay.windows import RingSteps, Window
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch, Transition


class Ring(NamedTuple):
    """A ring buffer of steps and their extras. Each array has the leading axes [rows, E]."""

    steps: Transition
    extras: Any = None

    @classmethod
    def shapes(cls, spec: Spec, shape: tuple[int, ...], extras: Any = None) -> "Ring":
        """Returns a ring's shapes and types, for leading axes `shape` and example `extras`."""

        def column(dtype: Any, *rest: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*shape, *rest), dtype)

        obs, flag = column(spec.obs_dtype, *spec.obs_shape), column(bool)
        mask = column(bool, sum(spec.choices)) if spec.masked else None
        action, reward = column(np.int32), column(np.float32)
        steps = Transition(obs, action, reward, obs, flag, flag, flag, mask, mask)
        return cls(steps, jax.tree.map(lambda x: column(x.dtype, *x.shape[1:]), extras))

    def write(self, row: AnyArray, step: Transition, extras: Any = None) -> "Ring":
        """Returns the ring with `step` stored at `row`, which wraps around."""
        index = row % len(self.steps.action)

        def write_column(rows: Array, value: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(rows, value, index, 0)

        return jax.tree.map(write_column, self, Ring(step, extras))


class DeviceSteps(RingSteps):
    """Lets a `Window` read a `Ring` to which `added_rows` rows have been written."""

    xp = jnp

    def __init__(self, ring: Ring, added_rows: AnyArray) -> None:
        self._columns = ring.steps._asdict() | {"extras": ring.extras}
        self._added_rows = added_rows
        self.ring_rows, self.num_envs = ring.steps.action.shape

    def ended(self, slots: Array) -> Array:
        return self.take("done", slots)

    def stored_rows(self) -> tuple[Array, Array]:
        return jnp.maximum(0, self._added_rows - self.ring_rows), self._added_rows - 1

    def take(self, name: str, slots: Array) -> Any:
        def take_column(rows: Array) -> Array:
            flat = jnp.asarray(rows).reshape(-1, *rows.shape[2:])
            return flat.at[slots].get(mode="promise_in_bounds")

        return jax.tree.map(take_column, self._columns[name])

    def outcome(self, slots: Array) -> tuple[Array, Array | None, Array]:
        next_obs, next_mask = self.take("next_obs", slots), self.take("next_mask", slots)
        return next_obs, next_mask, self.take("terminated", slots)


def batch_shapes(spec: Spec, window: Window, shape: tuple[int, ...], extras: Any = None) -> Batch:
    """Returns the shapes and types of an unweighted batch with the leading axes `shape`."""
    window = dataclasses.replace(window, shape_reward=None)  # It may be written for NumPy alone.

    def gather(ring: Ring) -> Batch:
        return window.gather(DeviceSteps(ring, 1), jnp.zeros(shape, jnp.int32))

    return jax.eval_shape(gather, Ring.shapes(spec, (1, 1), extras))
