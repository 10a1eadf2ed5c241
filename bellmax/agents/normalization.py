"""Running normalization of rewards and observations, so that their scale does not matter.

The network learns from rewards divided by a running scale, called the unit. The statistics are
among the weights' collections, so they are saved and exported with them, and a target network keeps
those that it was copied with.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from bellmax.networks.inputs import real_features, widen
from bellmax.networks.network import Weights
from bellmax.spaces.spec import Spec

REWARDS, INPUTS = "reward_statistics", "input_statistics"  # Their names among the collections.

_WINDOW = 1 << 16  # The number of rewards that a running mean covers.
_COSTS_WORTH_A_TRY = 10  # In episodes.
_LEAST_DECAY = 1e-4  # Bounds the horizon where nothing is discounted.


class RewardStatistics(NamedTuple):
    """Running means over the rewards r and the discounts d that updates have seen.

    They use no bootstrapped targets, which would feed the unit back into itself.

    Attributes:
      size: the mean of |r|.
      square: the mean of r^2.
      decay: the mean of 1 - d.
      square_decay: the mean of 1 - d^2.
      largest: the largest |r| so far.
      covered: the number of rewards that the means cover.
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
        """Estimates a size that few returns exceed: 2 means plus 3 standard deviations."""
        mean = self.size / jnp.maximum(self.decay, _LEAST_DECAY)
        deviation = jnp.sqrt(self.square / jnp.maximum(self.square_decay, _LEAST_DECAY))
        return jnp.maximum(2 * mean + 3 * deviation, 1.5 * self.largest)


@dataclasses.dataclass
class Normalizer:
    """Keeps the running statistics for `normalize_returns` and `renormalize`.

    Attributes:
      return_bound: the size that returns are scaled to, or None to leave rewards as they are.
      follows_inputs: whether the observation scaler is widened as observations leave its range.
    """

    spec: Spec
    return_bound: float | None = None
    follows_inputs: bool = False

    def init(self, weights: Weights) -> Weights:
        if self.return_bound:
            fresh = {"all": jnp.zeros(len(RewardStatistics._fields)), "unit": jnp.ones(())}
            weights = weights.with_collection(REWARDS, fresh)
        size = sum(field.size for field in self.spec.fields if field.kind == "real")
        if self.follows_inputs and size:
            weights = weights.with_collection(INPUTS, {"range": jnp.zeros((2, size))})
        return weights

    def observe(
        self, weights: Weights, obs: Array, reward: Array, discount: Array, weight: Any = None
    ) -> Weights:
        """Adds B steps to whichever statistics the online `weights` hold.

        The rewards are those after `reward_scale` and `reward_clip`, and `weight` holds any
        importance weights.
        """
        if self.return_bound and (rewards := weights.collection(REWARDS)):
            stats = RewardStatistics(*rewards["all"])
            stats = stats.add(jnp.asarray(reward), jnp.asarray(discount), weight)
            unit = jnp.where(stats.largest > 0, stats.return_bound() / self.return_bound, 1)
            changed = {"all": jnp.stack(stats), "unit": unit}
            if "free" in rewards:
                gap = jnp.average(reward == 0, weights=weight) - rewards["free"]
                changed["free"] = rewards["free"] + reward.size / stats.covered * gap
                changed["best"] = jnp.maximum(rewards["best"], reward.max())
            weights = weights.with_collection(REWARDS, changed)
        if inputs := weights.collection(INPUTS):
            assert weights.scaler
            scaler, seen = widen(weights.scaler, inputs["range"], real_features(self.spec, obs))
            weights = weights._replace(scaler=scaler).with_collection(INPUTS, {"range": seen})
        return weights


def with_cost_statistics(weights: Weights) -> Weights:
    """Also tracks the fraction of rewards that are 0 and the best reward, for `typical_reward`."""
    rewards, fresh = weights.collection(REWARDS), {"free": jnp.zeros(()), "best": jnp.zeros(())}
    return weights.with_collection(REWARDS, rewards | fresh) if rewards else weights


def unit_of(weights: Weights) -> Array | float:
    """Returns the reward that a network output of 1 stands for."""
    rewards = weights.collection(REWARDS)
    return rewards["unit"] if rewards else 1.0


def typical_reward(weights: Weights) -> Array | float:
    """Returns the typical size of non-zero rewards in the network's unit, or 1 without statistics.

    This scales an ensemble's priors. Until a positive reward has been seen, costs say little about
    how large one could be. If doing nothing is free, the result is then several times the cost of
    an episode, since exploring would otherwise never look worthwhile.
    """
    if not (rewards := weights.collection(REWARDS)):
        return 1.0
    statistics = RewardStatistics(*rewards["all"])
    size = statistics.square / jnp.maximum(statistics.size, jnp.finfo(jnp.float32).tiny)
    cost = statistics.size / jnp.maximum(statistics.decay, _LEAST_DECAY)
    cost = jnp.where(rewards["best"] > 0, 0, _COSTS_WORTH_A_TRY * rewards["free"] * cost)
    return jnp.where(statistics.largest > 0, jnp.maximum(size, cost) / rewards["unit"], 1)


def denormalized(weights: Weights, values: Array) -> Array:
    """Converts the network's returns back to the scale of the rewards."""
    return values * unit_of(weights) if weights.collection(REWARDS) else values


def conversion(slow: Weights, online: Weights) -> Array:
    """Returns the factor that converts the target network's returns to the online unit."""
    has_unit = RewardStatistics(*slow.collections[REWARDS]["all"]).largest > 0
    return jnp.where(has_unit, unit_of(slow) / unit_of(online), 1)


def with_first_range(weights: Weights, spec: Spec, obs: Array) -> Weights:
    """Records the range of the observations, [B, ...], that the scaler has been fitted to."""
    if not weights.collection(INPUTS):
        return weights
    sample = real_features(spec, obs)
    seen = jnp.stack([jnp.nanmin(sample, axis=0), jnp.nanmax(sample, axis=0)])
    return weights.with_collection(INPUTS, {"range": jnp.nan_to_num(seen)})
