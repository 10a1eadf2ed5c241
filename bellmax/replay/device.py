"""The replay as pure JAX functions, for the compiled loop.

It keeps whole transitions, successors included: small observations are not worth the bookkeeping
that stores each frame once. Slots are numbered as in `Replay`, by row and then by environment.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.structs import Batch, Transition

_FAN_OUT = 32


def write(ring: Transition, row: Array, step: Transition) -> Transition:
    """The ring [R, E, ...] with `step` as its `row`-th row ever."""
    place = row % len(ring.action)
    return jax.tree.map(
        lambda rows, x: jax.lax.dynamic_update_index_in_dim(rows, x, place, 0), ring, step
    )


def windows(
    ring: Transition,
    added_rows: Array,
    slots: Array,
    *,
    n_step: int,
    gamma: float,
    shape_reward: Callable[[Any], Any],
) -> Batch:
    """The windows that start at `slots` [B]. One ends early with its episode or the newest row."""
    rows, num_envs = ring.action.shape

    def take(column: Array | None, at: Array) -> Any:
        if column is None:
            return None
        return column.reshape(-1, *column.shape[2:]).at[at].get(mode="promise_in_bounds")

    powers = jnp.array(gamma ** np.arange(n_step + 1.0), jnp.float32)
    if n_step == 1:
        last, reward, discount = slots, shape_reward(take(ring.reward, slots)), powers[1]
    else:
        ahead = jnp.arange(n_step)
        window = (slots[:, None] + ahead * num_envs) % (rows * num_envs)
        stops = take(ring.done, window) | (window // num_envs == (added_rows - 1) % rows)
        extra = jnp.where(stops, ahead, n_step - 1).min(axis=1)
        terms = shape_reward(take(ring.reward, window)) * powers[:-1]
        reward = terms.sum(axis=1, where=ahead <= extra[:, None])
        last, discount = (slots + extra * num_envs) % (rows * num_envs), powers[extra + 1]
    return Batch(
        *(take(ring.obs, slots), take(ring.action, slots), reward),
        jnp.where(take(ring.terminated, last), 0, discount),
        *(take(ring.next_obs, last), take(ring.mask, slots), take(ring.next_mask, last)),
    )


def empty_tree(capacity: int) -> list[Array]:
    """A sum tree: its levels from the leaves up, each as rows of one node's children."""
    levels = [jnp.zeros((-(-capacity // _FAN_OUT), _FAN_OUT))]
    while len(levels[-1]) > 1:
        levels.append(jnp.zeros((-(-len(levels[-1]) // _FAN_OUT), _FAN_OUT)))
    return levels


def update_tree(tree: Sequence[Array], leaves: Array, priorities: Array) -> list[Array]:
    """Sets priorities, and recomputes their ancestors from their children."""
    levels, nodes, values = [], leaves, priorities
    for level in tree:
        nodes, places = jnp.divmod(nodes, _FAN_OUT)
        levels.append(level.at[nodes, places].set(values))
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
