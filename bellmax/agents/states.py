"""An agent's state to and from plain trees of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bellmax.agents import Learner, Weights
from bellmax.errors import UserError
from bellmax.hardware import keys
from bellmax.hardware.packing import is_key
from bellmax.networks import Scaler
from bellmax.settings.base import MOST_ROWS
from bellmax.settings.tree import walk

_USUAL_SIZE = 1024


def to_plain(state: Any) -> Any:
    """A state as nested dicts of NumPy arrays.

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
    """Undoes `to_plain`.

    Args:
      template: a state, or its shapes and types, which `plain` must have.
      plain: what `to_plain` gave.

    Raises:
      UserError: if the two do not fit.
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
    if found.dtype == np.dtype(f"V{expected.dtype.itemsize}"):
        found = found.view(expected.dtype)  # Bellmax 0.1 saved bfloat16 without its name.
    if found.shape != expected.shape:
        raise ValueError(f"an array of shape {found.shape} should be {expected.shape}")
    if found.dtype != expected.dtype:
        raise ValueError(f"an array of type {found.dtype} should be {expected.dtype}")
    return jnp.array(found)


def _with_defaults(template: Any, plain: Any) -> Any:
    """A field that a record gained after it was saved is None, if the template's is."""
    if not hasattr(template, "_fields") or not isinstance(plain, Mapping):
        return plain
    unset = {name: None for name, value in template._asdict().items() if value is None}
    saved = {name: _with_defaults(getattr(template, name, None), x) for name, x in plain.items()}
    return unset | saved


def to_leaves(tree: Any) -> list[np.ndarray]:
    """The plain form of a tree whose nodes Flax does not know. `from_leaves` undoes it."""
    return [_to_array(leaf) for leaf in jax.tree.leaves(tree)]


def from_leaves(template: Any, leaves: list[np.ndarray]) -> Any:
    expected, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, from_plain(expected, to_plain(leaves)))


def weights_from_plain(plain: Mapping[str, Any]) -> Weights:
    """Needs no template, so a policy loads without its optimizer."""
    plain = jax.tree.map(jnp.array, dict(plain))
    scaler = plain["scaler"] and Scaler(**plain["scaler"])
    return Weights(plain["params"], scaler, plain.get("collections"))


def is_finite(plain: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(plain))


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def memory_needs(learner: Learner, template: Any) -> dict[str, float]:
    """The bytes of a state and of a checkpoint's copies, by the flags that set them."""
    flags = "--agent.torso.sizes"
    if getattr(learner.agent, "memory_size", None):
        flags += " or --agent.memory_size"
    return {scratch_flags(learner, flags): 4 * count_bytes(template)}


def scratch_flags(learner: Learner, flags: str) -> str:
    """`flags`, after any other size of the agent's that is far beyond the usual."""
    large = [
        f"--agent.{name}"
        for name, field, value in walk(learner.agent)
        if _USUAL_SIZE < field.metadata.get("at_most", 0) <= MOST_ROWS
        and np.max(value or 0) > _USUAL_SIZE
    ]
    return " or ".join([*(flag for flag in large if flag not in flags), flags])
