"""An ensemble's priors: random networks that are added to its members, and never trained."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.layout import Layout
from bellmax.agents.normalization import typical_reward
from bellmax.agents.streams import Stream
from bellmax.agents.value import members
from bellmax.agents.value_hooks import NetworkFn, ValueHooks
from bellmax.networks import Auto, Network
from bellmax.networks.network import Forward, Weights
from bellmax.networks.recurrent_value import EncodedObs
from bellmax.networks.torsos import ModuleTorso
from bellmax.spaces.spec import Spec

if TYPE_CHECKING:
    from bellmax.agents.value.agent import ValueAgent
    from bellmax.agents.value.q_function import QFunction

PRIORS = "priors"  # The name of the collection that holds them.

_INIT_SCALE = 2.0  # Keeps the size of the activations from one ReLU layer to the next.


class Priors(ValueHooks):
    """Networks of the agent's own shape, without an RNN, and with one output for each action."""

    owner = PRIORS

    def __init__(self, agent: "ValueAgent", spec: Spec, layout: Layout) -> None:
        assert agent.ensemble
        self._ensemble, self._is_shared = agent.ensemble, agent.shares_torso
        torso = Auto() if isinstance(agent.torso, ModuleTorso) else agent.torso
        # LayerNorm would make the priors steepest at the mean observation.
        torso = dataclasses.replace(
            torso, layer_norm=False, init_scale=_INIT_SCALE, init_scheme="uniform"
        )
        self._network = Network(layout.module(torso), spec)

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        shared = self._network.torso_layers if self._is_shared else None
        fresh = members.fresh(self._network.init, key, self._ensemble.members, shared)
        own = {"params": fresh.params, "gain": jnp.ones(())}
        return None, own | ({"state": fresh.collections} if fresh.collections else {})

    def own_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, Stream.PRIORS)

    def wrap_network(self, learner: "QFunction", apply: NetworkFn) -> NetworkFn:
        def with_prior(weights: Weights, obs: Any, *args: Any, **options: Any) -> Forward:
            forward = apply(weights, obs, *args, **options)
            outputs = learner.agent.head.shifted(forward.outputs, self._values(weights, obs))
            return forward._replace(outputs=outputs)

        return with_prior

    def calibrate(self, weights: Weights, obs: Array) -> Weights:
        """Scales the priors so that their standard deviation over the members is 1 on `obs`."""
        outputs = members.for_each(lambda own: self._outputs(own, obs), weights)
        deviation = jnp.sqrt(outputs.var(axis=0).mean())
        gain = jnp.where(deviation > 0, 1 / deviation, 1)
        return weights.with_collection(PRIORS, weights.collection(PRIORS) | {"gain": gain})

    def _values(self, weights: Weights, obs: Array | EncodedObs) -> Array:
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
