"""An ensemble's priors: random networks that are added to its members, and never trained."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from bellmax.agents.branching import Listed
from bellmax.agents.normalization import typical_reward
from bellmax.agents.value import members
from bellmax.networks import Auto, Network
from bellmax.networks.network import Weights, own_collections, with_own_collections
from bellmax.networks.recurrent_value import Recalled
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.spec import Spec

PRIORS = "priors"  # Their name among the collections.

_INIT_SCALE = 2.0  # Keeps the size of the inputs from one rectified layer to the next.


class Priors:
    """Networks of the agent's own shape, without a memory, and with one output for each action."""

    def __init__(self, agent: Any, spec: Spec, layout: Listed) -> None:
        self._ensemble, self._spec = agent.ensemble, spec
        self._is_shared = agent.ensemble.shared or agent.memory
        torso = Auto() if isinstance(agent.torso, ModuleTorso) else agent.torso
        # Normalised layers would make them steepest at the mean observation.
        torso = dataclasses.replace(
            torso, layer_norm=False, init_scale=_INIT_SCALE, init_scheme="uniform"
        )
        self._network = Network(layout.module(torso), spec)

    def init(self, weights: Weights, key: Array) -> Weights:
        """`weights` with fresh priors."""
        obs = jnp.zeros((1, *self._spec.obs_shape), self._spec.obs_dtype)

        def features(one: Weights) -> Array:
            return self._network.apply(one, obs).features

        shared_by = features if self._is_shared else None
        fresh = members.fresh(self._network.init, key, self._ensemble.members, shared_by)
        own = {"params": fresh.params, "gain": jnp.ones(())}
        return _put(weights, own | ({"state": fresh.collections} if fresh.collections else {}))

    def calibrate(self, weights: Weights, obs: Array) -> Weights:
        """Gives them a spread of 1 over the members, on a sample of observations, [B, ...]."""
        outputs = members.for_each(lambda own: self._outputs(own, obs), weights)
        spread = jnp.sqrt(outputs.var(axis=0).mean())
        gain = jnp.where(spread > 0, 1 / spread, 1)
        return _put(weights, weights.collections[PRIORS] | {"gain": gain})

    def values(self, weights: Weights, obs: Array | Recalled) -> Array:
        """One member's, in the network's unit, [B, W, 1]."""
        size = self._ensemble.prior_scale * typical_reward(weights)
        size *= weights.collections[PRIORS]["gain"]
        if isinstance(obs, Recalled):  # One call then serves the steps and their successors.
            return size * obs.pick(self._outputs(weights, obs.obs))
        return size * self._outputs(weights, obs)

    def _outputs(self, weights: Weights, obs: Array) -> Array:
        own = weights.collections[PRIORS]
        fixed = Weights(own["params"], weights.scaler, own.get("state"))
        return self._network.apply(fixed, obs).outputs


def without_priors(collections: Any) -> Any:
    """The collections that change in training, or None."""
    if not own_collections(collections, PRIORS):
        return collections
    return {name: x for name, x in collections.items() if name != PRIORS} or None


def with_priors_of(weights: Weights, collections: Any) -> Any:
    """Undoes `without_priors`."""
    return with_own_collections(collections, PRIORS, own_collections(weights.collections, PRIORS))


def _put(weights: Weights, own: dict[str, Any]) -> Weights:
    return weights._replace(collections=with_own_collections(weights.collections, PRIORS, own))
