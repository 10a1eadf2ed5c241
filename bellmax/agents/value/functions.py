"""A value agent's network, and what is read from it: actions, values and quantiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.branching import Listed, layouts
from bellmax.agents.normalization import denormalized
from bellmax.agents.parts.heads import Evaluate
from bellmax.agents.parts.risk import Neutral, Risk
from bellmax.agents.recurrence import RecallingLearner
from bellmax.agents.value import members
from bellmax.agents.value.network import ReturnsNetwork
from bellmax.agents.value.priors import Priors
from bellmax.losses.actions import hide_illegal
from bellmax.networks import Forward
from bellmax.networks.network import Weights

# What is folded into a call's key to give each of its random streams.
_NOISE, _AUGMENT, _TRAIN = 2, 3, 4
# The agent's settings that are attributes of its `ValueNetwork`.
_SHAPE = ("dueling", "shared_streams", "noise", "noise_cut", "output_bias")


class ValueFunctions(RecallingLearner):
    """The half of a `ValueLearner` that does not learn."""

    def _build(self, *, needs_list: bool) -> None:
        agent, spec = self.agent, self.spec
        self._layout, self._shown = layouts(agent, spec, needs_list=needs_list)
        shape = {name: getattr(agent, name) for name in _SHAPE}
        self.network = self._build_network(self._layout, outputs=agent.head.outputs, **shape)
        self._priors = None
        if agent.ensemble:
            self.num_members = agent.ensemble.members
            self._priors = Priors(agent, spec, self._layout) if agent.ensemble.prior_scale else None
        if self._priors or agent.rescales:
            self.network = ReturnsNetwork(self.network, agent, self._priors)

    def act(
        self,
        weights: Weights,
        obs: Array,
        key: Array,
        *,
        mask: Array | None = None,
        memory: Any = None,
        member: Array | None = None,
    ) -> Array:
        """As `Learner.act`. An ensemble acts by each environment's `member` [E], or by its mean."""
        seen = self._recall(weights, obs, memory)

        def score(own: Weights) -> Array:
            return self._acting_scores(own, seen, jax.random.fold_in(key, 1), memory)

        if member is None:
            scores = self._mean_member(score, weights)
        elif len(obs) == 1:
            scores = score(members.pick(weights, member[0]))
        else:
            scores = members.for_each(score, weights)[member, jnp.arange(len(obs))]
        rows = hide_illegal(*self._layout.rows(scores, mask))
        return self._layout.index(self.agent.explore.choose(rows, key))

    def scores(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        seen = self._recall(weights, obs, memory)
        return self._mean_member(lambda own: self._policy_scores(own, seen, memory), weights)

    def q_values(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        seen = self._recall(weights, obs, memory)
        return self._mean_member(lambda own: self._q_values(own, seen, memory), weights)

    def disagreement(self, weights: Weights, obs: Array, *, memory: Any = None) -> Array:
        if not self.num_members:
            return super().disagreement(weights, obs)
        seen = self._recall(weights, obs, memory)
        return members.for_each(lambda own: self._q_values(own, seen, memory), weights).std(axis=0)

    def quantiles(
        self, weights: Weights, obs: Array, levels: Array, *, memory: Any = None
    ) -> Array:
        self.spec.require_listed("Quantiles are given for")
        seen = self._recall(weights, obs, memory)
        levels = jnp.broadcast_to(levels, (len(obs), len(levels)))

        def of_member(own: Weights) -> Array:
            return self.agent.head.quantiles(self._finished(own, seen, memory), levels)

        scaled = self._mean_member(of_member, weights)
        return self._in_reward_units(weights, jnp.swapaxes(scaled, 1, 2))

    # These take the weights of one network, and observations as `_recall` gives them.

    def _acting_scores(self, weights: Weights, obs: Any, key: Array, memory: Any) -> Array:
        return self._scores(self._evaluate(weights, obs, key), len(obs), key, self.agent.risk)

    def _policy_scores(self, weights: Weights, obs: Any, memory: Any) -> Array:
        evaluate = self._finished(weights, obs, memory)
        return denormalized(weights, self._scores(evaluate, len(obs), None, self.agent.risk))

    def _q_values(self, weights: Weights, obs: Any, memory: Any) -> Array:
        self.spec.require_listed("Values are given for")
        scaled = self._scores(self._finished(weights, obs, memory), len(obs), None, Neutral())
        return self._in_reward_units(weights, scaled)

    def _finished(self, weights: Weights, obs: Any, memory: Any) -> Evaluate:
        """The network as a finished policy reads it."""
        return self._evaluate(weights, obs, layout=self._shown)

    def _mean_member(self, function: Callable[[Weights], Array], weights: Weights) -> Array:
        if not self.num_members:
            return function(weights)
        return members.for_each(function, weights).mean(axis=0)

    def _scores(self, evaluate: Evaluate, size: int, key: Array | None, risk: Risk) -> Array:
        head = self.agent.head
        return head.scores(evaluate, head.levels("score", size, key), risk)

    def _evaluate(
        self,
        weights: Weights,
        obs: Array,
        key: Array | None = None,
        *,
        augment: bool = False,
        condition: Array | None = None,
        layout: Listed | None = None,
    ) -> Evaluate:
        """The network on `obs`. Its calls share their noise, and XLA their common layers."""
        options: dict[str, Any] = {"augment": augment, "condition": condition}
        read = (layout or self._layout).read
        return lambda levels: read(self._forward(weights, obs, levels, key, **options).outputs)

    def _forward(
        self,
        weights: Weights,
        obs: Array,
        levels: Array | None,
        key: Array | None,
        *,
        augment: bool,
        train: bool = False,
        condition: Array | None = None,
    ) -> Forward:
        """One call of the network. Without a key there is no noise and no augmentation."""
        embedding = self._embed(levels)
        if key is None:
            return self.network.apply(weights, obs, embedding, condition)
        options = self._options(key, augment=augment, train=train)
        return self.network.apply(weights, obs, embedding, condition, **options)

    def _options(self, key: Array, *, augment: bool, train: bool) -> dict[str, Any]:
        """The random streams of one call, as options of `Network.apply`."""
        agent = self.agent

        def change_images(images: list[Array]) -> list[Array]:
            keys = jax.random.split(jax.random.fold_in(key, _AUGMENT), len(images))
            return list(map(agent.augment.apply, images, keys))

        noise_stream = "shared_noise" if agent.shared_noise else "noise"
        return {
            "train_key": jax.random.fold_in(key, _TRAIN) if train else None,
            "rngs": {noise_stream: jax.random.fold_in(key, _NOISE)} if agent.noise else None,
            "augment": change_images if augment and agent.augment else None,
        }

    def _embed(self, levels: Array | None) -> Array | None:
        return None if levels is None else self.agent.head.embed(levels)
