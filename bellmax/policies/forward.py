"""A learner's acting functions as one pure function, which a policy compiles and export writes."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, Weights
from bellmax.errors import UserError
from bellmax.spaces.steps import AnyArray


def forward(
    learner: Learner,
    weights: Weights,
    obs: Array,
    memory: Array | None,
    values: bool,
    levels: Array | None,
) -> dict[str, Any]:
    """One step of a finished policy.

    Args:
      learner: the agent's functions.
      weights: its weights.
      obs: packed observations, [B, ...].
      memory: the joined memory before them, [B, M], or None.
      values: whether to give `q_values` and an ensemble's `disagreement`, [B, A].
      levels: where to give `quantiles`, [L], or None for none.

    Returns:
      `scores` [B, A], the joined `memory` after `obs`, and what else was asked for.
    """
    after = learner.observe(weights, obs, split_memory(learner.initial_memory(1), memory))
    outputs = {"scores": learner.scores(weights, obs, memory=after)}
    if values:
        outputs["q_values"] = _call(learner.q_values, after, weights, obs)
        if learner.num_members:
            outputs["disagreement"] = _call(learner.disagreement, after, weights, obs)
    if levels is not None:
        outputs["quantiles"] = _call(learner.quantiles, after, weights, obs, levels)
    floats = {name: jnp.asarray(array, jnp.float32) for name, array in outputs.items()}
    return floats | {"memory": join_memory(after, jnp)}


def has_output(learner: Learner, weights: Weights, output: str) -> bool:
    """Whether the agent has `q_values`, or `quantiles`."""
    obs = jax.ShapeDtypeStruct((1, *learner.spec.obs_shape), learner.spec.obs_dtype)

    def attempt(weights: Weights, obs: Array) -> Any:
        memory = join_memory(learner.initial_memory(1), jnp)
        levels = jnp.full(1, 0.5) if output == "quantiles" else None
        return forward(learner, weights, obs, memory, output == "q_values", levels)

    try:
        jax.eval_shape(attempt, weights, obs)
    except UserError:
        return False
    return True


def join_memory(memory: Any, xp: Any = np) -> AnyArray:
    """A learner's memory, which is any tree of arrays [B, ...], as one float32 array [B, M].

    One array is what a user can index, store and pass to an exported policy. None stays None.
    """
    leaves = [leaf.reshape(len(leaf), -1).astype(np.float32) for leaf in jax.tree.leaves(memory)]
    return xp.concatenate(leaves, axis=1) if leaves else None


def split_memory(template: Any, joined: AnyArray) -> Any:
    """Undoes `join_memory`. `template` is a memory of the same learner, for any batch size."""
    if joined is None:
        return None
    originals, structure = jax.tree.flatten(template)
    leaves, start = [], 0
    for leaf in originals:
        stop = start + math.prod(leaf.shape[1:])
        leaves.append(joined[:, start:stop].reshape(-1, *leaf.shape[1:]).astype(leaf.dtype))
        start = stop
    return jax.tree.unflatten(structure, leaves)


def _call(method: Callable[..., Array], memory: Any, *arguments: Any) -> Array:
    """A learner's `q_values` and `quantiles` need not take a memory."""
    if memory is not None and "memory" in inspect.signature(method).parameters:
        return method(*arguments, memory=memory)
    return method(*arguments)
