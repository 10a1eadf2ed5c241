"""How an ensemble's weights are stored, and running a function of one network for all members.

The variables that each member has for itself are stacked under the key `members`. All others are
shared, and `vmap` computes whatever depends only on them once. The members' axis is the first,
except in a dense kernel, where it is the second: the kernels then form one matrix for an input that
the members share.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.composed import MEMBERS
from bellmax.networks.network import Weights


def fresh(
    init: Callable[[Array], Weights], key: Array, count: int, shared: Collection[str] | None
) -> Weights:
    """Initialises `count` networks.

    Args:
      init: makes the weights of one network.
      key: a random key.
      count: the number of members.
      shared: the names of the layers that they share, along with all collections. With None, they
        share nothing.
    """
    stacked = jax.vmap(init)(jax.random.split(key, count))
    first = jax.tree.map(lambda x: x[0], stacked)
    stacked = _move_member_axis(stacked)
    if shared is None:
        collections = stacked.collections and {MEMBERS: stacked.collections}
        return first._replace(params={MEMBERS: stacked.params}, collections=collections)
    own = {name: x for name, x in stacked.params.items() if name not in shared}
    return first._replace(params={name: first.params[name] for name in shared} | {MEMBERS: own})


def for_each(function: Callable[..., Any], *trees: Any) -> Any:
    """Calls `function` on each member's view of `trees`, and stacks the results on a first axis."""
    return jax.vmap(lambda *own: function(*_merged(own)), _axes(trees))(*trees)


def for_chosen(function: Callable[[Weights], Array], weights: Weights, member: Array) -> Array:
    """Computes row e of `function(weights)` with the weights of `member[e]`."""
    if len(member) == 1:
        return function(pick(weights, member[0]))
    return for_each(function, weights)[member, jnp.arange(len(member))]


def pick(tree: Any, member: Array | int) -> Any:
    """Returns one member's view of `tree`. A tree without members is returned as it is."""

    def own(path: Any, leaf: Array) -> Array:
        if not _is_own(path):
            return leaf
        return jax.lax.dynamic_index_in_dim(leaf, member, _axis(path, leaf), keepdims=False)

    return _merged(jax.tree.map_with_path(own, tree))


def with_collections(weights: Weights, stacked: dict[str, Any]) -> Weights:
    """Stores the collections that `for_each` returned. Shared ones come from the first member."""
    own = {name: stacked[name] for name in weights.collection(MEMBERS) or ()}
    for name in stacked.keys() - own.keys():
        weights = weights.with_collection(name, jax.tree.map(lambda x: x[0], stacked[name]))
    return weights.with_collection(MEMBERS, _move_member_axis(own))


def _is_own(path: Any) -> bool:
    return jax.tree_util.DictKey(MEMBERS) in path


def _axis(path: Any, leaf: Array) -> int:
    """Returns the members' axis in an array that has one."""
    return int(path[-1] == jax.tree_util.DictKey("kernel") and leaf.ndim == 3)


def _move_member_axis(stacked: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: jnp.moveaxis(x, 0, _axis(path, x)), stacked)


def _axes(tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: _axis(path, x) if _is_own(path) else None, tree)


def _merged(tree: Any) -> Any:
    """Moves what is under each `members` key up beside the shared variables."""

    def is_split(node: Any) -> bool:
        return isinstance(node, dict) and MEMBERS in node

    def merge(node: Any) -> Any:
        if not is_split(node):
            return node
        return _merged({name: x for name, x in node.items() if name != MEMBERS}) | node[MEMBERS]

    return jax.tree.map(merge, tree, is_leaf=is_split)
