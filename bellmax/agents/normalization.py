"""Learning that does not depend on the units of rewards and observations.

The statistics lie among the weights' collections, so they are saved and exported with them, and a
target network keeps those that it was copied with.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bellmax.networks.inputs import real_features, widen
from bellmax.networks.network import Weights
from bellmax.spaces.spec import Spec

REWARDS, INPUTS = "reward_statistics", "input_statistics"  # Their names among the collections.

_WINDOW = 1 << 16  # The rewards that a running mean covers.
_COSTS_WORTH_A_TRY = 10  # In episodes.
_LEAST_DECAY = 1e-4  # Bounds the horizon where nothing is discounted.


class RewardStatistics(NamedTuple):
    """Running means over the rewards r and discounts d that updates have seen.

    They are of rewards alone. Bootstrapped targets would feed the unit back into itself.

    Attributes:
      size: of |r|.
      square: of r^2.
      decay: of 1 - d.
      square_decay: of 1 - d^2.
      largest: the largest |r| so far.
      covered: the rewards that the means cover.
    """

    size: Array
    square: Array
    decay: Array
    square_decay: Array
    largest: Array
    covered: Array

    def add(self, reward: Array, discount: Array, weight: Array | None) -> "RewardStatistics":
        covered = jnp.minimum(self.covered + reward.size, max(_WINDOW, reward.size))
        terms = jnp.stack([jnp.abs(reward), reward**2, 1 - discount, 1 - discount**2])
        means = jnp.average(terms.reshape(4, -1), axis=1, weights=weight)
        before = jnp.stack(self[:4])
        size, square, decay, square_decay = before + reward.size / covered * (means - before)
        largest = jnp.maximum(self.largest, terms[0].max())
        return RewardStatistics(size, square, decay, square_decay, largest, covered)

    def return_bound(self) -> Array:
        """A size that few returns exceed: twice their mean, and three of their deviations."""
        mean = self.size / jnp.maximum(self.decay, _LEAST_DECAY)
        deviation = jnp.sqrt(self.square / jnp.maximum(self.square_decay, _LEAST_DECAY))
        return jnp.maximum(2 * mean + 3 * deviation, 1.5 * self.largest)


class Normalizer:
    """Keeps the statistics that an agent's `normalize_returns` and `renormalize` ask for.

    Weights that lack them are left as they are.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        return_bound: float | None = None,
        follows_inputs: bool = False,
        counts_costs: bool = False,
    ) -> None:
        self._spec, self._bound = spec, return_bound
        self._follows_inputs, self._counts_costs = follows_inputs, counts_costs

    def init(self, weights: Weights) -> Weights:
        if self._bound:
            fresh = {"all": jnp.zeros(len(RewardStatistics._fields)), "unit": jnp.ones(())}
            fresh |= {"free": jnp.zeros(()), "best": jnp.zeros(())} if self._counts_costs else {}
            weights = weights.with_collection(REWARDS, fresh)
        size = sum(field.size for field in self._spec.fields if field.kind == "real")
        if self._follows_inputs and size:
            weights = weights.with_collection(INPUTS, {"range": jnp.zeros((2, size))})
        return weights

    def observe(
        self, weights: Weights, obs: Array, reward: Array, discount: Array, weight: Any = None
    ) -> Weights:
        """The weights once they have seen a batch.

        Args:
          weights: the online ones.
          obs: packed observations, [B, ...].
          reward: rewards after any `reward_scale` and `reward_clip`, [B].
          discount: what follows each reward is multiplied by, [B].
          weight: importance weights, [B], or None.
        """
        if self._bound and (rewards := weights.collection(REWARDS)):
            statistics = RewardStatistics(*rewards["all"])
            statistics = statistics.add(jnp.asarray(reward), jnp.asarray(discount), weight)
            unit = jnp.where(statistics.largest > 0, statistics.return_bound() / self._bound, 1)
            changed = {"all": jnp.stack(statistics), "unit": unit}
            if "free" in rewards:  # The share of the rewards that are 0, and the largest gain.
                gap = jnp.average(reward == 0, weights=weight) - rewards["free"]
                changed["free"] = rewards["free"] + reward.size / statistics.covered * gap
                changed["best"] = jnp.maximum(rewards["best"], reward.max())
            weights = weights.with_collection(REWARDS, changed)
        if inputs := weights.collection(INPUTS):
            assert weights.scaler
            sample = real_features(self._spec, obs)
            scaler, seen = widen(weights.scaler, inputs["range"], sample)
            weights = weights._replace(scaler=scaler).with_collection(INPUTS, {"range": seen})
        return weights


def unit_of(weights: Weights) -> Array | float:
    """The reward that an output of 1 stands for."""
    rewards = weights.collection(REWARDS)
    return rewards["unit"] if rewards else 1.0


def typical_reward(weights: Weights) -> Array | float:
    """The size of the rewards that are not 0, in the network's unit; 1 without statistics.

    Until something has been gained, costs say little about what could be. If doing nothing is free,
    it is then several times what an episode costs, or exploring would never look worth it.
    """
    if not (rewards := weights.collection(REWARDS)):
        return 1.0
    statistics = RewardStatistics(*rewards["all"])
    size = statistics.square / jnp.maximum(statistics.size, jnp.finfo(jnp.float32).tiny)
    cost = statistics.size / jnp.maximum(statistics.decay, _LEAST_DECAY)
    cost = jnp.where(rewards["best"] > 0, 0, _COSTS_WORTH_A_TRY * rewards["free"] * cost)
    return jnp.where(statistics.largest > 0, jnp.maximum(size, cost) / rewards["unit"], 1)


def denormalized(weights: Weights, values: Array) -> Array:
    """The network's returns in the unit that its rewards had."""
    return values * unit_of(weights) if weights.collection(REWARDS) else values


def conversion(slow: Weights, online: Weights) -> Array:
    """What takes a target network's returns to the online unit, once it has one of its own."""
    has_unit = RewardStatistics(*slow.collections[REWARDS]["all"]).largest > 0
    return jnp.where(has_unit, unit_of(slow) / unit_of(online), 1)


def with_first_range(weights: Weights, spec: Spec, obs: Array) -> Weights:
    """Notes the range of the observations, [B, ...], that the scaler has been fitted to."""
    if not weights.collection(INPUTS):
        return weights
    sample = real_features(spec, obs)
    seen = jnp.stack([jnp.nanmin(sample, axis=0), jnp.nanmax(sample, axis=0)])
    return weights.with_collection(INPUTS, {"range": jnp.nan_to_num(seen)})
