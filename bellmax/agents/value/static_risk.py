"""Learning to maximise the CVaR of whole episodes (Bäuerle and Ott, 2011).

`CVaR(G) = max_b (b - E[max(b - G, 0)] / level)`, so for a threshold b the best policy is the one
that expects the least shortfall below it. The network is told b, which after each reward becomes
`(b - r) / gamma`. That rule holds for any b, so an update pairs each step with a fresh one, and the
replay stores none. An episode starts from the b that is best over all start states.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.base import Metrics, Update
from bellmax.agents.normalization import denormalized, unit_of
from bellmax.agents.parts.heads import Evaluate, Target
from bellmax.agents.value.learner import ValueLearner, ValueState
from bellmax.networks.network import Weights, own_collections, with_own_collections
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray, Batch

_OWNER = "static_cvar"  # The name of its `Thresholds` among the weights' collections.
_GRID = 33  # The starting thresholds that are compared.
_COSINES = 16
_RATE = 0.01  # Of the running means.
_MARGIN = 0.1  # How far the thresholds reach beyond the returns, as a share of their range.
_MEAN_WEIGHT = 0.01  # Where no action falls short, the mean decides.


class Thresholds(NamedTuple):
    """Running means, in the network's unit.

    Attributes:
      low: of the lowest target return in a batch.
      high: of the highest.
      shortfalls: of the least expected shortfall at a start state, for each point of the grid.
      batches: how many have been counted.
      starts: how many start states have.
    """

    low: Array
    high: Array
    shortfalls: Array
    batches: Array
    starts: Array

    @classmethod
    def of(cls, weights: Weights) -> "Thresholds":
        return cls(**own_collections(weights.collections, _OWNER))

    def put_in(self, weights: Weights) -> Weights:
        collections = with_own_collections(weights.collections, _OWNER, self._asdict())
        return weights._replace(collections=collections)

    def at(self, share: Array) -> Array:
        """The threshold at a `share` of the way through their range."""
        return self.low + self._width() * (share * (1 + 2 * _MARGIN) - _MARGIN)

    def share_of(self, threshold: Array) -> Array:
        """Undoes `at`."""
        return ((threshold - self.low) / self._width() + _MARGIN) / (1 + 2 * _MARGIN)

    def grid(self) -> Array:
        return self.at(jnp.linspace(0, 1, _GRID))

    def first(self, level: float) -> Array:
        """The threshold that an episode starts from."""
        return self.grid()[jnp.argmax(self.grid() - self.shortfalls / level)]

    def _width(self) -> Array:
        return jnp.maximum(self.high - self.low, 1e-3 * jnp.abs(self.high) + 1e-20)


class StaticRiskLearner(ValueLearner):
    """The value update, for a network that is also told the threshold.

    A row of its memory holds any recurrent state, the discounted reward so far, the observations
    seen, and then the two columns of `acting.with_rewards`.
    """

    reads_rewards = True

    def __init__(self, agent: Any, spec: Spec) -> None:
        super().__init__(agent, spec)
        self.acts_greedily = False

    def _fresh_weights(self, key: Array) -> Weights:
        zero = jnp.zeros(())
        fresh = Thresholds(zero - 1, zero + 1, jnp.zeros(_GRID), zero, zero)
        return fresh.put_in(super()._fresh_weights(key))

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        others = super().initial_extras(num_envs) or {}
        return others | {"episode_steps": jnp.zeros(num_envs, jnp.int32)}

    def step_extras(self, previous: dict[str, Array], **step: Any) -> dict[str, Array]:
        others = super().step_extras(previous, **step)
        return others | {"episode_steps": previous["episode_steps"] + 1}

    # Acting.

    def initial_memory(self, num_envs: int) -> Array:
        return _after(super().initial_memory(num_envs), jnp.zeros((num_envs, 4)))

    def observe(self, weights: Weights, obs: Array, memory: Any) -> Array:
        earned, seen, awaits_reward, reward = memory[:, -4:].T
        paid = self.agent.gamma ** (seen - 1) * self.agent.shape_reward(reward)
        earned = jnp.where(seen > 0, earned + paid, 0)
        own = jnp.stack([earned, seen + 1, jnp.ones_like(seen), jnp.zeros_like(seen)], axis=1)
        moved_on = _after(super().observe(weights, obs, memory), own)
        return jnp.where(awaits_reward[:, None] > 0, memory, moved_on)

    def _acting_scores(self, weights: Weights, obs: Any, key: Array, memory: Any) -> Array:
        return self._cvar_scores(weights, obs, self._threshold(weights, len(obs), memory), key)

    def _policy_scores(self, weights: Weights, obs: Any, memory: Any) -> Array:
        threshold = self._threshold(weights, len(obs), memory)
        return denormalized(weights, self._cvar_scores(weights, obs, threshold, None))

    def _finished(self, weights: Weights, obs: Any, memory: Any) -> Evaluate:
        return self._told(weights, obs, self._threshold(weights, len(obs), memory), None)

    def _threshold(self, weights: Weights, size: int, memory: Array | None) -> Array:
        """What the rest of each episode must earn, [B]. Without a memory, they have just begun."""
        first = Thresholds.of(weights).first(self.agent.risk.level)
        if memory is None:
            return jnp.full(size, first)
        discount = self.agent.gamma ** jnp.maximum(memory[:, -3] - 1, 0)
        earned = memory[:, -4] / unit_of(weights)
        return (first - earned) / jnp.maximum(discount, 1e-20)

    def _cvar_scores(
        self, weights: Weights, obs: Array, threshold: Array, key: Array | None
    ) -> Array:
        # Far beyond every return, a threshold changes no choice, and would only cost precision.
        thresholds = Thresholds.of(weights)
        threshold = threshold.clip(thresholds.at(jnp.array(-1)), thresholds.at(jnp.array(2)))
        returns = self._returns(weights, obs, threshold, key)
        bound = threshold[:, None] - _shortfall(returns, threshold) / self.agent.risk.level
        return bound + _MEAN_WEIGHT * (returns.mean(axis=-1) - bound)

    def _returns(self, weights: Weights, obs: Array, threshold: Array, key: Array | None) -> Array:
        """Equally likely ones, [B, A, N]. Even levels see a tail better than random ones."""
        levels = self.agent.head.levels("score", len(obs), None)
        return self._told(weights, obs, threshold, key)(levels)

    def _told(
        self,
        weights: Weights,
        obs: Array,
        threshold: Array,
        key: Array | None,
        *,
        augment: bool = False,
    ) -> Evaluate:
        condition = _encode(Thresholds.of(weights).share_of(threshold))
        return self._evaluate(weights, obs, key, augment=augment, condition=condition)

    # Learning.

    def update(self, state: ValueState, batch: Batch, key: Array, steps: AnyArray) -> Update:
        shares = jax.random.uniform(jax.random.fold_in(key, 7), batch.reward.shape)
        drawn = {"threshold": Thresholds.of(state.weights).at(shares)}
        result = super().update(state, batch._replace(extras=batch.extras | drawn), key, steps)
        metrics, weights = dict(result.metrics), result.state.weights
        thresholds = self._follow_starts(weights, batch)
        rate = jnp.maximum(_RATE, 1 / (thresholds.batches + 1))
        thresholds = thresholds._replace(
            low=thresholds.low + rate * (metrics.pop("lowest") - thresholds.low),
            high=thresholds.high + rate * (metrics.pop("highest") - thresholds.high),
            batches=thresholds.batches + 1,
        )
        first = thresholds.first(self.agent.risk.level)
        metrics["threshold"] = self._in_reward_units(weights, first)
        state = result.state._replace(weights=thresholds.put_in(weights))
        return result._replace(state=state, metrics=metrics)

    def target(self, online: Weights, slow: Weights, batch: Batch, key: Array) -> Target:
        choice_key, level_key = jax.random.split(key)
        discount = jnp.where(batch.discount > 0, batch.discount, 1)
        threshold = (batch.extras["threshold"] - batch.reward) / discount
        chooser = online if self.agent.double else slow
        scores = self._cvar_scores(chooser, batch.next_obs, threshold, choice_key)
        policy, _ = self.agent.backup.policy(scores, batch.next_mask)
        after = self._told(slow, batch.next_obs, threshold, level_key, augment=True)
        outputs = after(self.agent.head.levels("target", len(threshold), level_key))
        return Target(outputs, policy, batch.reward, batch.discount)

    def loss(
        self, weights: Weights, batch: Batch, target: Target, outputs: Array, levels: Array | None
    ) -> tuple[Array, Array, Metrics]:
        loss, errors, metrics = super().loss(weights, batch, target, outputs, levels)
        returns = target.outcomes()
        return loss, errors, metrics | {"lowest": returns.min(), "highest": returns.max()}

    def _condition(self, weights: Weights | None, batch: Batch | None) -> Array:
        if weights is None or batch is None:
            return _encode(jnp.zeros(1))
        return _encode(Thresholds.of(weights).share_of(batch.extras["threshold"]))

    def _follow_starts(self, weights: Weights, batch: Batch) -> Thresholds:
        """Counts the shortfalls at one of the batch's start states, if it holds any."""
        thresholds, is_start = Thresholds.of(weights), batch.extras["episode_steps"] == 1
        row = is_start.argmax()
        obs, mask, weight = jax.tree.map(
            lambda x: jnp.asarray(x)[row][None], (batch.obs, batch.mask, batch.weight)
        )

        def least_shortfall(threshold: Array) -> Array:
            def of_member(own: Weights) -> Array:
                return _shortfall(self._returns(own, obs, threshold[None], None), threshold[None])

            return -losses.masked_max(-self._mean_member(of_member, weights), mask=mask)[0]

        found = jax.vmap(least_shortfall)(thresholds.grid())
        counts = is_start.any() * (1.0 if weight is None else weight[0])
        rate = counts * jnp.maximum(_RATE, 1 / (thresholds.starts + 1))
        return thresholds._replace(
            shortfalls=thresholds.shortfalls + rate * (found - thresholds.shortfalls),
            starts=thresholds.starts + counts,
        )


def _after(recurrent: Array | None, own: Array) -> Array:
    return own if recurrent is None else jnp.concatenate([recurrent, own], axis=1)


def _shortfall(returns: Array, threshold: Array) -> Array:
    """The expected shortfall [B, A] of `returns` [B, A, N] below `threshold` [B]."""
    return jnp.maximum(threshold[:, None, None] - returns, 0).mean(axis=-1)


def _encode(share: Array) -> Array:
    return losses.cosine_embedding(share.clip(0, 1), _COSINES)
