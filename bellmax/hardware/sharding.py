"""Data parallelism for one agent. With a single device, these functions have no effect.

The agent's code does not change: the loops say which axes are sharded, and XLA inserts the sums
across devices. Parameters are replicated on every device.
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
    """Makes the loops that are built and run in this block share their work among `devices`."""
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
    """Returns the number of devices that share the work."""
    mesh = _mesh.get()
    return mesh.size if mesh else 1


def sharding(axis: int | None = None) -> NamedSharding | None:
    """Returns the sharding that splits an array along `axis`, or that replicates it if None."""
    mesh, axes = _mesh.get(), () if axis is None else (*[None] * axis, "batch")
    return NamedSharding(mesh, PartitionSpec(*axes)) if mesh else None


def split(tree: Any, axis: int = 0) -> Any:
    """Under `jit`, makes each device work on its own share of `axis`."""
    if (layout := sharding(axis)) is None:
        return tree
    return jax.tree.map(lambda x: jax.lax.with_sharding_constraint(x, layout), tree)


def split_batch(batch: Any) -> Any:
    """Shards a `Batch` by its transitions, or a `Rollout` by its environments."""
    if isinstance(batch, Rollout):
        steps, log_prob, extras = split((batch.steps, batch.log_prob, batch.extras), axis=1)
        return Rollout(steps, split(batch.memory), split(batch.carry), log_prob, extras)
    return split(batch)


def place(tree: Any, layout: NamedSharding) -> Any:
    """Shards arrays that are equal on every host, and copies only its own shard to each device."""

    def one(x: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(x.shape, layout, lambda index: np.array(x[index]))

    return jax.tree.map(one, tree)


def local(tree: Any) -> Any:
    """Returns this host's first copy of replicated arrays."""
    return jax.tree.map(lambda x: x.addressable_data(0), tree)
