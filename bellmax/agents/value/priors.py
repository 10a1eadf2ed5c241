"""An ensemble's priors: random networks that are added to its members, and never trained."""

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array

from bellmax.agents.branching import Listed
from bellmax.agents.normalization import typical_reward
from bellmax.agents.value import members
from bellmax.networks import Auto, Network
from bellmax.networks.network import Weights
from bellmax.networks.recurrent_value import EncodedObs
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent

PRIORS = "priors"  # The name of their collection.

_INIT_SCALE = 2.0  # Keeps the size of the activations from one ReLU layer to the next.


class Priors:
    """Networks of the agent's own shape, without an RNN, and with one output for each action."""

    def __init__(self, agent: "ValueAgent", spec: Spec, layout: Listed) -> None:
        assert agent.ensemble
        self._ensemble, self._is_shared = agent.ensemble, agent.shares_torso
        torso = Auto() if isinstance(agent.torso, ModuleTorso) else agent.torso
        # LayerNorm would make them steepest at the mean observation.
        torso = dataclasses.replace(
            torso, layer_norm=False, init_scale=_INIT_SCALE, init_scheme="uniform"
        )
        self._network = Network(layout.module(torso), spec)

    def init(self, weights: Weights, key: Array) -> Weights:
        """Adds fresh priors to `weights`."""
        shared = self._network.torso_layers if self._is_shared else None
        fresh = members.fresh(self._network.init, key, self._ensemble.members, shared)
        own = {"params": fresh.params, "gain": jnp.ones(())}
        if fresh.collections:
            own["state"] = fresh.collections
        return weights.with_collection(PRIORS, own)

    def calibrate(self, weights: Weights, obs: Array) -> Weights:
        """Scales them to a standard deviation of 1 over the members, on sample observations."""
        outputs = members.for_each(lambda own: self._outputs(own, obs), weights)
        deviation = jnp.sqrt(outputs.var(axis=0).mean())
        gain = jnp.where(deviation > 0, 1 / deviation, 1)
        return weights.with_collection(PRIORS, weights.collection(PRIORS) | {"gain": gain})

    def values(self, weights: Weights, obs: Array | EncodedObs) -> Array:
        """Computes one member's prior in the network's unit, [B, W, 1]."""
        size = self._ensemble.prior_scale * typical_reward(weights)
        size *= weights.collection(PRIORS)["gain"]
        if isinstance(obs, EncodedObs):  # One call then serves the steps and their successors.
            return size * obs.pick(self._outputs(weights, obs.obs))
        return size * self._outputs(weights, obs)

    def _outputs(self, weights: Weights, obs: Array) -> Array:
        own = weights.collection(PRIORS)
        fixed = Weights(own["params"], weights.scaler, own.get("state"))
        return self._network.apply(fixed, obs).outputs
