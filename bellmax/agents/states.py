"""An agent's state to and from plain trees of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bellmax.agents import Learner, Weights
from bellmax.errors import UserError
from bellmax.networks import Scaler


def to_plain(state: Any) -> Any:
    """Nested dicts of copies. A view would keep JAX from reusing the donated buffer."""
    return jax.tree.map(np.array, serialization.to_state_dict(state))


def from_plain(template: Any, plain: Any) -> Any:
    """`plain` in the structure of `template`, whose shapes and types it must have."""

    def leaf(expected: Any, found: np.ndarray) -> jax.Array:
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"an array of shape {found.shape} should be {expected.shape}")
        return jnp.array(found)

    try:
        plain = _with_defaults(template, plain)
        return jax.tree.map(leaf, template, serialization.from_state_dict(template, plain))
    except (ValueError, KeyError) as error:
        raise UserError(
            f"The checkpoint does not fit the agent ({str(error).splitlines()[0]}). If a part of "
            "your own has changed, change it back or use another --out."
        ) from error


def _with_defaults(template: Any, plain: Any) -> Any:
    """A field that a record gained after it was saved is None, if the template's is."""
    if not hasattr(template, "_fields") or not isinstance(plain, Mapping):
        return plain
    unset = {name: None for name, value in template._asdict().items() if value is None}
    saved = {name: _with_defaults(getattr(template, name, None), x) for name, x in plain.items()}
    return unset | saved


def to_leaves(tree: Any) -> list[np.ndarray]:
    """The plain form of a tree whose nodes Flax does not know. `from_leaves` undoes it."""
    return [np.array(leaf) for leaf in jax.tree.leaves(tree)]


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
    if jax.eval_shape(lambda: learner.initial_memory(1)) is not None:
        flags += " or --agent.memory_size"
    return {flags: 4 * count_bytes(template)}
