"""Taking a batch's gradient in pieces, where a CPU is quicker with smaller temporaries.

Large ones miss the cache, and are mapped afresh for each call, page by page.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.hardware import sharding
from bellmax.spaces.steps import Batch

# From a batch and a key to means over its steps, such as gradients, and each step's error.
Gradients: TypeAlias = Callable[[Batch, Array], tuple[Any, Array]]

_LARGEST_BYTES = 4_000_000


def count(forward: Callable[[Array], Any], obs: Array, *, copies: int = 1) -> int:
    """The fewest equal pieces in which no array that `forward(obs)` makes is too large.

    Each of `obs` stands for so many `copies`, such as the steps of a sequence.
    """
    made = [var.aval for step in jax.make_jaxpr(forward)(obs).eqns for var in step.outvars]
    largest = copies * max(4 * x.size for x in made if x.shape[:1] == obs.shape[:1])
    divisors = [parts for parts in range(1, len(obs) + 1) if len(obs) % parts == 0]
    return next((parts for parts in divisors if largest <= parts * _LARGEST_BYTES), len(obs))


def average(gradients: Gradients, batch: Batch, key: Array, *, parts: int) -> tuple[Any, Array]:
    """`gradients(batch, key)`. On a CPU, each of `parts` pieces has a key of its own."""
    if parts == 1:
        return gradients(batch, key)

    def in_pieces(batch: Batch, key: Array) -> tuple[Any, Array]:
        def add(sums: Any, piece: tuple[Batch, Array]) -> tuple[Any, Array]:
            means, errors = gradients(sharding.split(piece[0]), piece[1])
            return jax.tree.map(lambda total, x: total + x / parts, sums, means), errors

        pieces = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(gradients, batch, key)[0])
        means, errors = jax.lax.scan(add, zeros, (pieces, jax.random.split(key, parts)))
        return means, errors.ravel()

    return jax.lax.platform_dependent(batch, key, cpu=in_pieces, default=gradients)
