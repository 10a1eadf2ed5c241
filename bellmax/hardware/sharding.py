"""Sharing one agent's work among devices. Where none are shared, nothing here has any effect.

The agent's code does not change: it is told which axes are split, and XLA adds the sums across
devices. Parameters are whole on every device.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bellmax.spaces.steps import Rollout

_SHARDY = "jax_use_shardy_partitioner"
# In these versions, Shardy cannot compile the multiplication in Philox.
_SHARDY_FAILS = jax.__version_info__ < (0, 12)
_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


@contextlib.contextmanager
def over(devices: Sequence[Any]) -> Iterator[None]:
    """Loops that are made and run in this block share their work among `devices`."""
    token = _mesh.set(Mesh(np.array(devices), ("batch",)) if len(devices) > 1 else None)
    partitioner = jax.config.values.get(_SHARDY)
    if avoided := partitioner and len(devices) > 1 and _SHARDY_FAILS:
        jax.config.update(_SHARDY, False)
    try:
        yield
    finally:
        _mesh.reset(token)
        if avoided:
            jax.config.update(_SHARDY, partitioner)


def count() -> int:
    mesh = _mesh.get()
    return mesh.size if mesh else 1


def sharding(axis: int | None = None) -> NamedSharding | None:
    """That of an array that is split along `axis`, or else is whole on every device."""
    mesh, axes = _mesh.get(), () if axis is None else (*[None] * axis, "batch")
    return NamedSharding(mesh, PartitionSpec(*axes)) if mesh else None


def split(tree: Any, axis: int = 0) -> Any:
    """Under `jit`, makes each device work on its own share of `axis`."""
    if (layout := sharding(axis)) is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, layout), tree)


def split_batch(batch: Any) -> Any:
    """A `Batch` by its steps, or a `Rollout` by its environments."""
    if isinstance(batch, Rollout):
        steps, log_prob, extras = split((batch.steps, batch.log_prob, batch.extras), axis=1)
        return Rollout(steps, split(batch.memory), split(batch.carry), log_prob, extras)
    return split(batch)


def place(tree: Any, layout: NamedSharding) -> Any:
    """Arrays that every host has alike, with only its own share copied to each device."""

    def one(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, layout, lambda index: np.array(x[index]))

    return jax.tree.map(one, tree)


def local(tree: Any) -> Any:
    """Of arrays that are whole on every device, this host's first copy."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)
