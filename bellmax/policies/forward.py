"""Combines a learner's acting functions into the pure function that is compiled or exported."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, Weights
from bellmax.errors import UserError
from bellmax.hardware import keys
from bellmax.policies.memory import AWAITS_REWARD, HAS_REWARD
from bellmax.spaces.steps import AnyArray


def forward(
    learner: Learner,
    weights: Weights,
    obs: Array,
    memory: Array | None,
    values: bool,
    levels: Array | None,
) -> dict[str, Any]:
    """Computes one step of a trained policy.

    Args:
      learner: the agent's functions.
      weights: its weights.
      obs: packed observations, [B, ...].
      memory: the memory before them, as `join_memory` flattens it, [B, M], or None.
      values: whether to compute `q_values` and an ensemble's `disagreement`, [B, A].
      levels: the levels at which to compute `quantiles`, [L], or None.

    Returns:
      `scores` [B, A], the flattened `memory` after `obs`, and the outputs that were asked for.
    """
    after = observe(learner, weights, obs, memory)
    outputs = {"scores": learner.scores(weights, obs, memory=after)}
    if values:
        outputs["q_values"] = learner.q_values(weights, obs, memory=after)
        if learner.has_ensemble:
            outputs["disagreement"] = learner.disagreement(weights, obs, memory=after)
    if levels is not None:
        outputs["quantiles"] = learner.quantiles(weights, obs, levels, memory=after)
    floats = {name: jnp.asarray(array, jnp.float32) for name, array in outputs.items()}
    return floats | {"memory": join_memory(learner, after, jnp, status=AWAITS_REWARD)}


def sample(
    learner: Learner, weights: Weights, obs: Array, memory: Array | None, mask: Array, seed: Array
) -> Array:
    """Samples the index of one row's action as training does. `memory` already includes `obs`."""
    state = split_memory(learner, None if memory is None else memory[None])
    return learner.act(weights, obs[None], keys.key(seed), mask=mask[None], memory=state)[0]


def observe(learner: Learner, weights: Weights, obs: Array, joined: Array | None) -> Any:
    """Unflattens the memory, and updates it with any reward that it holds, then with `obs`."""
    memory = split_memory(learner, joined)
    if learner.reads_rewards and joined is not None:
        has_reward, reward = joined[:, -2] == HAS_REWARD, joined[:, -1]
        done, key = jnp.zeros(len(obs), bool), keys.key(jnp.uint32(0))
        paid = learner.after_step(memory, reward, done, key)
        memory = jax.tree.map(lambda new, old: jnp.where(has_reward, new.T, old.T).T, paid, memory)
    return learner.observe(weights, obs, memory)


def first_memory(learner: Learner) -> AnyArray:
    """Returns the flattened memory at the start of an episode, [1, M], or None."""
    with jax.ensure_compile_time_eval():
        return join_memory(learner, learner.initial_memory(1))


def has_output(learner: Learner, weights: Weights, output: str) -> bool:
    """Checks whether the agent has `output`, which is "q_values", "quantiles" or "logits"."""
    obs = jax.ShapeDtypeStruct((1, *learner.spec.obs_shape), learner.spec.obs_dtype)

    def attempt(weights: Weights, obs: Array) -> Any:
        memory = first_memory(learner)
        if output == "logits":
            return learner.logits(weights, obs, memory=observe(learner, weights, obs, memory))
        levels = jnp.full(1, 0.5) if output == "quantiles" else None
        return forward(learner, weights, obs, memory, output == "q_values", levels)

    try:
        jax.eval_shape(attempt, weights, obs)
    except UserError:
        return False
    return True


def join_memory(learner: Learner, memory: Any, xp: Any = np, *, status: int = 0) -> AnyArray:
    """Flattens a learner's memory, any tree of arrays [B, ...], into one float32 array [B, M].

    A single array is easy to index, to store and to pass to an exported policy. None stays None.
    """
    leaves = [leaf.reshape(len(leaf), -1).astype(np.float32) for leaf in jax.tree.leaves(memory)]
    if learner.reads_rewards:
        leaves.append(xp.tile(np.array([status, 0], np.float32), (len(leaves[0]), 1)))
    return xp.concatenate(leaves, axis=1) if leaves else None


def split_memory(learner: Learner, joined: AnyArray) -> Any:
    """Undoes `join_memory`."""
    if joined is None:
        return None
    originals, structure = jax.tree.flatten(learner.initial_memory(1))
    leaves, start = [], 0
    for leaf in originals:
        stop = start + math.prod(leaf.shape[1:])
        leaves.append(joined[:, start:stop].reshape(-1, *leaf.shape[1:]).astype(leaf.dtype))
        start = stop
    return jax.tree.unflatten(structure, leaves)
