"""The sum tree as pure JAX functions, for prioritized replay in the compiled loop."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

_FAN_OUT = 32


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
