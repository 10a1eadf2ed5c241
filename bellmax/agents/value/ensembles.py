"""The wrapper that runs the value update for each member of an ensemble."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.composed import MEMBERS, Objective
from bellmax.agents.parts.ensemble import Ensemble
from bellmax.agents.value import members
from bellmax.agents.value.priors import PRIORS
from bellmax.agents.value_hooks import ObjectiveFn, UpdateInputs, ValueHooks
from bellmax.networks.network import Weights

if TYPE_CHECKING:
    from bellmax.agents.value.learner import ValueLearner
    from bellmax.agents.value.policy import ValuePolicy

_MASKS = "member_weights"  # Among a step's extras: its weight for each member.


class Members(ValueHooks):
    """Draws the member that acts in each episode, and averages the loss over all members."""

    owner = "member"
    changes_acting = True

    def __init__(self, ensemble: Ensemble) -> None:
        self._ensemble = ensemble

    def after_step(
        self, learner: "ValuePolicy", memory: Array, reward: Array, done: Array, key: Array
    ) -> Array:
        drawn = jax.random.randint(key, memory.shape, 0, self._ensemble.members, memory.dtype)
        return jnp.where(done, drawn, memory)

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        return {_MASKS: jnp.zeros((num_envs, self._ensemble.members), jnp.float32)}

    def step_extras(self, previous: dict[str, Array], memory: Any, key: Array) -> dict[str, Array]:
        return {_MASKS: self._ensemble.weights(key, len(previous[_MASKS]))}

    def wrap_objective(self, learner: "ValueLearner", objective: ObjectiveFn) -> ObjectiveFn:
        def over_members(weights: Weights, inputs: UpdateInputs) -> Objective:
            def of_member(weights: Weights, online: Weights, slow: Weights, own: Any) -> Objective:
                batch = inputs.batch._replace(**own)
                result = objective(weights, inputs._replace(online=online, slow=slow, batch=batch))
                collections = result.weights.with_collection(PRIORS, None).collections
                return result._replace(weights=Weights(None, None, collections))

            masks, weight = inputs.batch.extras[_MASKS].T, inputs.batch.weight
            own = {MEMBERS: {"weight": masks if weight is None else masks * weight}}
            each = members.for_each(of_member, weights, inputs.online, inputs.slow, own)
            loss, metrics = jax.tree.map(jnp.mean, (each.loss, each.metrics))
            weights = members.with_collections(weights, each.weights.collections or {})
            return Objective(loss, metrics, weights, jnp.abs(each.errors).mean(axis=0))

        return over_members
