"""Random keys from counters, and from their saved data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def key(seed: Array) -> Array:
    """Makes a random key from a uint32. Even consecutive seeds give independent streams."""
    # The default generator, Threefry, compiles to loops on a CPU and costs more than a small MLP.
    return jax.random.wrap_key_data(seed[None], impl="philox2x32")


def from_data(data: Array, dtype: Any) -> Array:
    """Undoes `jax.random.key_data`, for keys of the type `dtype`.

    Data of another width comes from another generator, as when a run has moved between versions of
    JAX. It is used to seed new keys, so the run continues with different random numbers.
    """
    example = jnp.zeros((), dtype)
    generator = jax.random.key_impl(example)
    if data.shape[-1:] == jax.random.key_data(example).shape:
        return jax.random.wrap_key_data(data, impl=generator)
    seeds = jnp.bitwise_xor.reduce(data, axis=-1)
    seeded = jax.vmap(lambda seed: jax.random.key(seed, impl=generator))(seeds.ravel())
    return seeded.reshape(seeds.shape)
