"""Random keys from counters."""

import jax
from jax import Array

# The default generator, Threefry, compiles to loops on a CPU and costs more than a small network.
_GENERATOR = "philox2x32"


def key(word: Array) -> Array:
    """The random key of a uint32. Each word gives an independent stream, so counters will do."""
    return jax.random.wrap_key_data(word[None], impl=_GENERATOR)
