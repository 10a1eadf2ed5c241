"""An ensemble's weights, and running a function of one network for all its members.

What each member has for itself lies under the name `members`, with one more axis. All else is
shared, and `vmap` computes whatever depends on that alone only once. That axis is the first, but in
a dense layer's kernel the second: the members' kernels then lie side by side, as one matrix for an
input that they share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import partial_eval

from bellmax.networks.network import Weights, own_collections

_OWN = "members"


def fresh(
    init: Callable[[Array], Weights],
    key: Array,
    count: int,
    shared_by: Callable[[Weights], Array] | None,
) -> Weights:
    """The weights of `count` networks.

    Args:
      init: makes one network's.
      key: the source of their random values.
      count: the members.
      shared_by: the features that they share, if any. They then share the layers that those need.
    """
    stacked = jax.vmap(init)(jax.random.split(key, count))
    first = jax.tree.map(lambda x: x[0], stacked)
    stacked = _side_by_side(stacked)
    if shared_by is None:
        collections = stacked.collections and {_OWN: stacked.collections}
        return first._replace(params={_OWN: stacked.params}, collections=collections)
    traced = jax.make_jaxpr(lambda params: shared_by(first._replace(params=params)))(first.params)
    _, is_read = partial_eval.dce_jaxpr(traced.jaxpr, [True])
    flags = jax.tree.unflatten(jax.tree.structure(first.params), is_read)
    shared = {name: x for name, x in first.params.items() if any(jax.tree.leaves(flags[name]))}
    own = {name: x for name, x in stacked.params.items() if name not in shared}
    return first._replace(params=shared | {_OWN: own})


def for_each(function: Callable[..., Any], *trees: Any) -> Any:
    """`function` on each member's view of `trees`, such as weights. Results get a first axis."""
    return jax.vmap(lambda *own: function(*_merged(own)), _axes(trees))(*trees)


def pick(tree: Any, member: Array | int) -> Any:
    """One member's view of `tree`."""

    def own(path: Any, leaf: Array) -> Array:
        if not _is_own(path):
            return leaf
        return jax.lax.dynamic_index_in_dim(leaf, member, _axis(path, leaf), keepdims=False)

    return _merged(jax.tree.map_with_path(own, tree))


def one_each(**arrays: Array) -> dict[str, Any]:
    """Arrays [K, ...] as a tree for `for_each`, in which a member sees its own row of each."""
    return {_OWN: arrays}


def collections_after(before: Any, each: Any) -> Any:
    """The collections of an ensemble, from those that `for_each` gave for its members."""
    if before is None:
        return None
    own = {name: each[name] for name in own_collections(before, _OWN) or ()}
    shared = jax.tree.map(lambda x: x[0], {n: x for n, x in each.items() if n not in own})
    return before | shared | ({_OWN: _side_by_side(own)} if own else {})


def _is_own(path: Any) -> bool:
    return jax.tree_util.DictKey(_OWN) in path


def _axis(path: Any, leaf: Array) -> int:
    """The members' axis in an array that has one."""
    return int(path[-1] == jax.tree_util.DictKey("kernel") and leaf.ndim == 3)


def _side_by_side(stacked: Any) -> Any:
    """Moves the members' axis from the front to its place."""
    return jax.tree.map_with_path(lambda path, x: jnp.moveaxis(x, 0, _axis(path, x)), stacked)


def _axes(tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: _axis(path, x) if _is_own(path) else None, tree)


def _merged(tree: Any) -> Any:
    def is_split(node: Any) -> bool:
        return isinstance(node, dict) and _OWN in node

    def merge(node: Any) -> Any:
        if not is_split(node):
            return node
        return _merged({name: x for name, x in node.items() if name != _OWN}) | node[_OWN]

    return jax.tree.map(merge, tree, is_leaf=is_split)
