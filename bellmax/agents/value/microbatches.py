"""Gradient accumulation over microbatches, which is faster for images on a CPU.

Large temporary arrays miss the cache, and the system maps their pages afresh for each call.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.composed import Objective
from bellmax.agents.normalization import INPUTS, REWARDS
from bellmax.agents.value.priors import PRIORS
from bellmax.agents.value_hooks import UpdateInputs
from bellmax.hardware import sharding
from bellmax.networks.layers import POWER_ITERATION
from bellmax.networks.network import Weights
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner

Gradients: TypeAlias = Callable[[UpdateInputs], tuple[Any, Objective]]

_LARGEST_BYTES = 4_000_000


def accumulate(
    learner: "ValueLearner", gradients: Gradients, inputs: UpdateInputs
) -> tuple[Any, Objective]:
    """Computes `gradients(inputs)`. On a CPU it averages microbatches, each with its own key."""
    parts = count(learner, inputs.online, inputs.batch)
    if parts == 1:
        return gradients(inputs)

    def whole(batch: Batch, key: Array) -> tuple[Any, Array]:
        grads, (loss, metrics, weights, errors) = gradients(inputs._replace(batch=batch, key=key))
        return (grads, loss, metrics, weights.with_collection(PRIORS, None).collections), errors

    def in_pieces(batch: Batch, key: Array) -> tuple[Any, Array]:
        def add(sums: Any, piece: tuple[Batch, Array]) -> tuple[Any, Array]:
            means, errors = whole(sharding.split(piece[0]), piece[1])
            return jax.tree.map(lambda total, x: total + x / parts, sums, means), errors

        pieces = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(whole, batch, key)[0])
        means, errors = jax.lax.scan(add, zeros, (pieces, jax.random.split(key, parts)))
        return means, errors.ravel()

    (grads, loss, metrics, collections), errors = jax.lax.platform_dependent(
        inputs.batch, inputs.key, cpu=in_pieces, default=whole
    )
    weights = inputs.online._replace(collections=collections)
    weights = weights.with_collection(PRIORS, inputs.online.collection(PRIORS))
    return grads, Objective(loss, metrics, weights, errors)


def count(learner: "ValueLearner", weights: Weights, batch: Batch) -> int:
    """Returns the fewest equal microbatches for which no activation is too large.

    That is 1 if the network or a loss may look across the batch, as BatchNorm does.
    """
    agent, weights = learner.agent, learner.first_member(weights)
    has_state = set(weights.collections or ()) - {POWER_ITERATION, REWARDS, INPUTS, PRIORS}
    needs_whole_batch = any(part.needs_whole_batch for part in agent.parts_with_hooks())
    if has_state or needs_whole_batch or isinstance(agent.torso, ModuleTorso):
        return 1
    obs, steps = batch.obs, 1
    if agent.memory:
        obs, steps = batch.sequence.obs[:, 0], batch.sequence.obs.shape[1]

    def predict(obs: Array) -> Array:
        return learner.evaluate(weights, obs)(agent.head.levels("prediction", len(obs), None))

    made = [var.aval for step in jax.make_jaxpr(predict)(obs).eqns for var in step.outvars]
    largest = steps * max(4 * x.size for x in made if x.shape[:1] == obs.shape[:1])
    divisors = [parts for parts in range(1, len(obs) + 1) if len(obs) % parts == 0]
    return next((parts for parts in divisors if largest <= parts * _LARGEST_BYTES), len(obs))
