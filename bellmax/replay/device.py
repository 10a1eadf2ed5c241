"""The replay as pure JAX functions, for the compiled loop.

It keeps whole transitions, successors included: small observations are not worth the bookkeeping
that stores each frame once. Slots are numbered as in `Replay`, by row and then by environment.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.replay.windows import RingSteps, Window
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch, Transition

_FAN_OUT = 32


class Ring(NamedTuple):
    """Rows of steps and of their extras, with the leading axes [R, E]."""

    steps: Transition
    extras: Any = None

    @classmethod
    def shapes(cls, spec: Spec, shape: tuple[int, ...], extras: Any = None) -> "Ring":
        """The shapes and types of one with these leading axes. `extras` is an example, [E, ...]."""

        def column(dtype: Any, *rest: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*shape, *rest), dtype)

        obs, flag = column(spec.obs_dtype, *spec.obs_shape), column(bool)
        mask = column(bool, sum(spec.choices)) if spec.masked else None
        action, reward = column(np.int32), column(np.float32)
        steps = Transition(obs, action, reward, obs, flag, flag, flag, mask, mask)
        return cls(steps, jax.tree.map(lambda x: column(x.dtype, *x.shape[1:]), extras))

    def write(self, row: AnyArray, step: Transition, extras: Any = None) -> "Ring":
        """The ring with `step` as its `row`-th row ever."""
        place = row % len(self.steps.action)

        def write_column(rows: Array, value: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(rows, value, place, 0)

        return jax.tree.map(write_column, self, Ring(step, extras))


class DeviceSteps(RingSteps):
    """A ring to which `added_rows` rows have been written, as a window reads it."""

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
    """The shapes and types of an unweighted batch with these leading axes, from any storage."""
    window = dataclasses.replace(window, shape_reward=None)  # It may be written for NumPy alone.

    def gather(ring: Ring) -> Batch:
        return window.gather(DeviceSteps(ring, 1), jnp.zeros(shape, jnp.int32))

    return jax.eval_shape(gather, Ring.shapes(spec, (1, 1), extras))


def empty_tree(capacity: int) -> list[Array]:
    """A sum tree: its levels from the leaves up, each as rows of one node's children."""
    levels = [jnp.zeros((-(-capacity // _FAN_OUT), _FAN_OUT))]
    while len(levels[-1]) > 1:
        levels.append(jnp.zeros((-(-len(levels[-1]) // _FAN_OUT), _FAN_OUT)))
    return levels


def update_tree(tree: Sequence[Array], leaves: Array, priorities: Array) -> list[Array]:
    """Sets priorities, and recomputes their ancestors. Of a leaf that repeats, the last counts."""
    order = jnp.argsort(leaves, stable=True)
    return update_sorted(tree, leaves[order], priorities[order])


def update_sorted(tree: Sequence[Array], leaves: Array, priorities: Array) -> list[Array]:
    """`update_tree` for leaves in rising order.

    An accelerator makes writes to one place in any order, so all but the last of them are sent
    past the end, where they are dropped.
    """
    levels, nodes, values = [], leaves, priorities
    for level in tree:
        is_last = nodes != jnp.append(nodes[1:], -1)
        nodes, places = jnp.divmod(nodes, _FAN_OUT)
        rows = jnp.where(is_last, nodes, len(level) + jnp.arange(len(nodes)))
        levels.append(level.at[rows, places].set(values, mode="drop", unique_indices=True))
        values = levels[-1][nodes].sum(axis=1)
    return levels


def find(tree: Sequence[Array], shares: Array) -> tuple[Array, Array]:
    """The leaves at `shares` [B] of the total, and their priorities, which are never zero."""
    nodes, mass = jnp.zeros(len(shares), jnp.int32), shares * tree[-1].sum()
    places = jnp.arange(_FAN_OUT)
    before = (places[:, None] < places).astype(jnp.float32)
    for level in reversed(tree):
        children = level[nodes]
        starts = jnp.dot(children, before, precision="highest")
        place = jnp.where((children > 0) & (starts <= mass[:, None]), places, 0).max(axis=1)
        chosen = place[:, None] == places
        mass -= starts.sum(axis=1, where=chosen)
        nodes = nodes * _FAN_OUT + place
    return nodes, children.sum(axis=1, where=chosen)
