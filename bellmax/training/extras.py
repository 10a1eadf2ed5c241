"""Computes extras: the arrays that an agent stores with each step, such as an RNN state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bellmax.agents import Learner, states
from bellmax.agents.base import zero_where
from bellmax.datasets import Episodes
from bellmax.envs.seeds import derive_seed
from bellmax.errors import UserError
from bellmax.hardware import keys
from bellmax.hardware.memory import require


def advance(
    learner: Learner, previous: Any, step: tuple[Array, Array, Array], memory: Any, key: Array
) -> tuple[Any, Any]:
    """Returns the extras of a step (action, reward, done), and the next step's `previous`."""
    action, reward, done = step
    extras = learner.step_extras(previous, action=action, reward=reward, memory=memory, key=key)
    expected, given = (jax.tree.map(jnp.shape, tree) for tree in (previous, extras))
    if expected != given:
        raise UserError(
            f"step_extras must give the names and shapes of initial_extras, {expected}, "
            f"not {given}."
        )
    extras = jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), previous, extras)
    return extras, zero_where(done, extras)


def scan(learner: Learner, previous: Any, steps: Any, memories: Any, seeds: Array) -> Any:
    """Runs `advance` over T steps. If `memories` is None, each step has the initial actor state."""

    def one(previous: Any, inputs: Any) -> tuple[Any, Any]:
        step, memory, seed = inputs
        memory = learner.initial_actor_state(len(step[0])) if memory is None else memory
        extras, previous = advance(learner, previous, step, memory, keys.key(seed))
        return previous, extras

    return jax.lax.scan(one, previous, (steps, memories, seeds))


def of_episodes(learner: Learner, episodes: Episodes, seed: int) -> dict[str, np.ndarray]:
    """Computes the extras of every row of a data set, which has no actor states."""
    run = jax.jit(functools.partial(scan, learner))
    arrays, previous = episodes.arrays, learner.initial_extras(1)
    rows, first_seed = len(arrays["action"]), derive_seed(seed, "extras")
    require({"--data's size, or the agent's extras": rows * states.count_bytes(previous)})
    columns = jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), previous)
    for chunk in episodes.locate_all():
        step = arrays["action"][chunk.row], arrays["reward"][chunk.row], chunk.left == 1
        seeds = (first_seed + np.arange(len(chunk.row))).astype(np.uint32)
        previous, extras = run(previous, tuple(x[:, None] for x in step), None, seeds)
        first_seed += len(seeds)
        for name, column in columns.items():
            column[chunk.row] = extras[name][:, 0]
    return columns
