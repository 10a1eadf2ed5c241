"""The sum tree as pure JAX functions, for prioritized replay in the compiled loop."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

_FAN_OUT = 32


def empty_tree(capacity: int) -> list[Array]:
    """Makes a tree of zeros: its levels from the leaves up, with a row of children per node."""
    levels = [jnp.zeros((math.ceil(capacity / _FAN_OUT), _FAN_OUT))]
    while len(levels[-1]) > 1:
        levels.append(jnp.zeros((math.ceil(len(levels[-1]) / _FAN_OUT), _FAN_OUT)))
    return levels


def update_tree(tree: Sequence[Array], leaves: Array, priorities: Array) -> list[Array]:
    """Sets priorities, and recomputes their sums. If a leaf repeats, its last priority wins."""
    order = jnp.argsort(leaves, stable=True)
    return update_sorted(tree, leaves[order], priorities[order])


def update_sorted(tree: Sequence[Array], leaves: Array, priorities: Array) -> list[Array]:
    """Works like `update_tree`, for leaves that are already sorted.

    An accelerator applies writes to the same index in any order. So all but the last of them are
    redirected past the end of the array, where they are dropped.
    """
    levels, nodes, values = [], leaves, priorities
    for level in tree:
        is_last = nodes != jnp.append(nodes[1:], -1)
        nodes, columns = jnp.divmod(nodes, _FAN_OUT)
        rows = jnp.where(is_last, nodes, len(level) + jnp.arange(len(nodes)))
        levels.append(level.at[rows, columns].set(values, mode="drop", unique_indices=True))
        values = levels[-1][nodes].sum(axis=1)
    return levels


def find(tree: Sequence[Array], fractions: Array) -> tuple[Array, Array]:
    """Returns the leaves at `fractions` [B] of the total, and their priorities, which are not 0."""
    nodes, mass = jnp.zeros(len(fractions), jnp.int32), fractions * tree[-1].sum()
    columns = jnp.arange(_FAN_OUT)
    before = (columns[:, None] < columns).astype(jnp.float32)
    for level in reversed(tree):
        children = level[nodes]
        starts = jnp.dot(children, before, precision="highest")
        column = jnp.where((children > 0) & (starts <= mass[:, None]), columns, 0).max(axis=1)
        chosen = column[:, None] == columns
        mass -= starts.sum(axis=1, where=chosen)
        nodes = nodes * _FAN_OUT + column
    return nodes, children.sum(axis=1, where=chosen)
