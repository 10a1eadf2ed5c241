"""Converts an agent's state to and from plain trees of NumPy arrays, for checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bellmax.agents import Weights
from bellmax.errors import UserError
from bellmax.hardware import keys
from bellmax.hardware.packing import is_key
from bellmax.networks import Scaler


def to_plain(state: Any) -> Any:
    """Converts a state to nested dicts of NumPy arrays.

    The arrays are copies: a view would keep JAX from reusing the donated buffer. A random key
    becomes its data, and a node that Flax does not know becomes the list of its leaves.
    """

    def convert(node: Any) -> Any:
        if isinstance(node, dict):
            return {name: convert(node[name]) for name in sorted(node)}
        if node is None:
            return None
        return _to_array(node) if jax.tree_util.all_leaves([node]) else to_leaves(node)

    return convert(serialization.to_state_dict(state))


def from_plain(template: Any, plain: Any) -> Any:
    """Inverts `to_plain`, for a `template` that is a state or its shapes and types.

    Raises UserError if `plain` does not have those shapes and types.
    """
    expected, structure = jax.tree.flatten(template)
    try:
        named = serialization.from_state_dict(template, _with_defaults(template, plain))
        found = jax.tree.leaves(named)
        if len(found) != len(expected):
            raise ValueError(f"it has {len(found)} arrays, and should have {len(expected)}")
        return jax.tree.unflatten(structure, map(_from_array, expected, found))
    except (ValueError, KeyError) as error:
        raise UserError(
            f"The checkpoint does not fit the agent ({str(error).splitlines()[0]}). If a part of "
            "your own has changed, change it back or use another --out."
        ) from error


def _to_array(leaf: Any) -> np.ndarray:
    return np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _from_array(expected: Any, found: np.ndarray) -> jax.Array:
    if is_key(expected):
        words = jax.ShapeDtypeStruct((*expected.shape, *found.shape[-1:]), jnp.uint32)
        return keys.from_data(_from_array(words, found), expected.dtype)
    if found.shape != expected.shape:
        raise ValueError(f"an array of shape {found.shape} should be {expected.shape}")
    if found.dtype != expected.dtype:
        raise ValueError(f"an array of type {found.dtype} should be {expected.dtype}")
    return jnp.array(found)


def _with_defaults(template: Any, plain: Any) -> Any:
    """Fills in the fields that a named tuple has gained since it was saved, if they are None."""
    if not hasattr(template, "_fields") or not isinstance(plain, Mapping):
        return plain
    unset = {name: None for name, value in template._asdict().items() if value is None}
    saved = {name: _with_defaults(getattr(template, name, None), x) for name, x in plain.items()}
    return unset | saved


def to_leaves(tree: Any) -> list[np.ndarray]:
    """Flattens a tree whose nodes Flax does not know into a list of NumPy arrays."""
    return [_to_array(leaf) for leaf in jax.tree.leaves(tree)]


def from_leaves(template: Any, leaves: list[np.ndarray]) -> Any:
    """Undoes `to_leaves`."""
    expected, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, from_plain(expected, to_plain(leaves)))


def weights_from_plain(plain: Mapping[str, Any]) -> Weights:
    """Rebuilds weights without a template, so that a policy loads without its optimizer."""
    plain = jax.tree.map(jnp.array, dict(plain))
    scaler = plain["scaler"] and Scaler(**plain["scaler"])
    return Weights(plain["params"], scaler, plain.get("collections"))


def is_finite(plain: Any) -> bool:
    """Returns whether all arrays are free of NaN and infinity."""
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(plain))


def count_bytes(tree: Any) -> int:
    """Returns the total size of a tree's arrays."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
