"""An agent's state to and from plain trees of NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from bellmax.agents import Weights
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
        return jax.tree.map(leaf, template, serialization.from_state_dict(template, plain))
    except (ValueError, KeyError) as error:
        raise UserError(
            f"The checkpoint does not fit the agent ({str(error).splitlines()[0]}). If a part of "
            "your own has changed, change it back or use another --out."
        ) from error


def weights_from_plain(plain: Mapping[str, Any]) -> Weights:
    """Needs no template, so a policy loads without its optimizer."""
    plain = jax.tree.map(jnp.array, dict(plain))
    return Weights(plain["params"], plain["scaler"] and Scaler(**plain["scaler"]))


def is_finite(plain: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(plain))


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
