"""Joining a tree's small arrays into one, which is quicker to pass to a compiled function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.spaces.steps import AnyArray

# Up to this size, copying an array is quicker than passing it as an argument of its own.
_SMALL = 1 << 14


def is_key(leaf: Any) -> bool:
    """Checks whether an array or a shape is of a typed random key, which NumPy cannot hold."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


class Packed(NamedTuple):
    """A tree's small 32-bit arrays, concatenated as uint32, and its other arrays unchanged."""

    joined: AnyArray
    alone: Sequence[AnyArray]


class Packing:
    """Packs and unpacks trees with the shapes of `template`, on the host or under `jit`."""

    def __init__(self, template: Any) -> None:
        self._leaves = jax.tree.leaves(template)
        self._structure: Any = jax.tree.structure(template)
        self._joins = [
            not is_key(leaf) and leaf.dtype.itemsize == 4 and leaf.size <= _SMALL
            for leaf in self._leaves
        ]
        self.template = jax.eval_shape(self.pack, template)

    def pack(self, tree: Any) -> Packed:
        joined, alone = self._partition(tree)
        bits = [jax.lax.bitcast_convert_type(leaf, jnp.uint32).ravel() for leaf in joined]
        return Packed(jnp.concatenate(bits) if bits else jnp.zeros(0, jnp.uint32), alone)

    def pack_host(self, tree: Any) -> Packed:
        """Packs NumPy arrays, which must have exactly the template's types."""
        joined, alone = self._partition(tree)
        data = b"".join([leaf.tobytes() for leaf in joined])
        return Packed(np.frombuffer(data, np.uint32), alone)

    def unpack(self, packed: Packed) -> Any:
        leaves, alone, start = [], iter(packed.alone), 0
        for leaf, joins in zip(self._leaves, self._joins, strict=True):
            if joins:
                bits = packed.joined[start : start + leaf.size]
                leaves.append(bits.view(leaf.dtype).reshape(leaf.shape))
                start += leaf.size
            else:
                leaves.append(next(alone))
        return self._structure.unflatten(leaves)

    def _partition(self, tree: Any) -> tuple[list[AnyArray], list[AnyArray]]:
        joined: list[AnyArray] = []
        alone: list[AnyArray] = []
        for leaf, joins in zip(self._structure.flatten_up_to(tree), self._joins, strict=True):
            (joined if joins else alone).append(leaf)
        return joined, alone
