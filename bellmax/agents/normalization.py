"""Running normalization of rewards and observations, so that their scale does not matter.

The network learns from rewards divided by a running scale, called the unit. The statistics are
among the weights' collections, so they are saved and exported with them, and a target network keeps
those that it was copied with.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bellmax.agents.robust_rewards import RobustRewards
from bellmax.networks.inputs import real_features, widen
from bellmax.networks.network import Weights
from bellmax.spaces.spec import Spec

REWARDS, INPUTS = "reward_statistics", "input_statistics"  # Their names among the collections.
ROBUST = "robust"  # Among the reward statistics: a `RobustRewards`, as a dict.

_WINDOW = 1 << 16  # The number of rewards that a running mean covers.
_HEADROOM = 1.5  # The bound on returns is at least this many times the largest reward.
_COSTS_WORTH_A_TRY = 10  # In episodes.
_LEAST_DECAY = 1e-4  # Bounds the horizon where nothing is discounted.
_OUTDATED = 4  # Statistics restart when their rewards turn out this many times too large.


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
        return jnp.maximum(2 * mean + 3 * deviation, _HEADROOM * self.largest)


@dataclasses.dataclass
class Normalizer:
    """Keeps the running statistics for `normalize_returns` and `renormalize`.

    Attributes:
      return_bound: the size that returns are scaled to, or None to leave rewards as they are.
      follows_inputs: whether the observation scaler is widened as observations leave its range.
      robust_inputs: whether the scaler ignores outliers, and compresses them.
      robust_rewards: whether normalized rewards are also centred and clipped.
    """

    spec: Spec
    return_bound: float | None = None
    follows_inputs: bool = False
    robust_inputs: bool = False
    robust_rewards: bool = False

    def init(self, weights: Weights) -> Weights:
        if self.return_bound:
            fresh: dict[str, Any] = {"all": jnp.zeros(len(RewardStatistics._fields))}
            fresh["unit"] = jnp.ones(())
            if self.robust_rewards:
                fresh[ROBUST] = RobustRewards.initial()._asdict()
            weights = weights.with_collection(REWARDS, fresh)
        size = sum(field.size for field in self.spec.fields if field.kind == "real")
        if self.robust_inputs and weights.scaler and size:
            weights = weights._replace(scaler=weights.scaler.robust())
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
            steps = jnp.asarray(reward, jnp.float32), jnp.asarray(discount, jnp.float32), weight
            changed = _with_rewards(rewards, self.return_bound, *steps)
            weights = weights.with_collection(REWARDS, changed)
        if inputs := weights.collection(INPUTS):
            assert weights.scaler
            scaler, seen = widen(weights.scaler, inputs["range"], real_features(self.spec, obs))
            weights = weights._replace(scaler=scaler).with_collection(INPUTS, {"range": seen})
        return weights


def _with_rewards(
    rewards: dict[str, Any], bound: float, reward: Array, discount: Array, weight: Array | None
) -> dict[str, Any]:
    """Adds B steps to the collection of reward statistics."""
    stats, changed = RewardStatistics(*rewards["all"]), dict[str, Any]()
    if ROBUST in rewards:
        horizon = 1 / jnp.maximum(stats.add(reward, discount, weight).decay, _LEAST_DECAY)
        before = RobustRewards(**rewards[ROBUST])
        robust = before.add(reward, discount, horizon=horizon, is_first=stats.covered == 0)
        reward, changed[ROBUST] = robust.apply(reward, discount), robust._asdict()
        # The statistics may hold penalties that were not yet known to be outliers.
        is_outdated = jnp.minimum(stats.largest, before.clip) > _OUTDATED * robust.clip
        stats = jax.tree.map(lambda mean: jnp.where(is_outdated, 0, mean), stats)
        stats = stats._replace(largest=jnp.maximum(stats.largest, jnp.abs(reward).max()))
        # Penalties that the policy avoids do not add up in its returns.
        reward = jnp.where((reward <= -robust.clip) & (robust.slack == 0), 0, reward)
    stats = stats.add(reward, discount, weight)
    changed["all"], size = jnp.stack(stats), stats.return_bound()
    if "free" in rewards:
        share = jnp.average(reward == 0, weights=weight)
        gap = share / jnp.maximum(1 - share, 1 / reward.size) - rewards["free"]
        changed["free"] = rewards["free"] + reward.size / stats.covered * gap
        changed["best"] = jnp.maximum(rewards["best"], reward.max())
        size = jnp.maximum(size, _HEADROOM * _hoped_for(stats, changed))
    return rewards | changed | {"unit": jnp.where(stats.largest > 0, size / bound, 1)}


def _hoped_for(stats: RewardStatistics, rewards: dict[str, Any]) -> Array:
    """Returns the size of the reward that an ensemble searches for, or 0 once it has found one.

    Costs say little about how large a gain could be. If doing nothing is free, the search is worth
    several episodes that pay a cost at every step, since it would otherwise never look worthwhile.
    """
    cost = rewards["free"] * stats.size / jnp.maximum(stats.decay, _LEAST_DECAY)
    return jnp.where(rewards["best"] > 0, 0, _COSTS_WORTH_A_TRY * cost)


def with_cost_statistics(weights: Weights) -> Weights:
    """Also tracks the best reward, and the odds that a reward is 0, for `typical_reward`."""
    rewards, fresh = weights.collection(REWARDS), {"free": jnp.zeros(()), "best": jnp.zeros(())}
    return weights.with_collection(REWARDS, rewards | fresh) if rewards else weights


def unit_of(weights: Weights) -> Array | float:
    """Returns the reward that a network output of 1 stands for."""
    rewards = weights.collection(REWARDS)
    return rewards["unit"] if rewards else 1.0


def typical_reward(weights: Weights) -> Array | float:
    """Returns the typical size of non-zero rewards in the network's unit, or 1 without statistics.

    This scales an ensemble's priors. Until a gain has been seen, the one hoped for counts too.
    """
    if not (rewards := weights.collection(REWARDS)):
        return 1.0
    statistics = RewardStatistics(*rewards["all"])
    size = statistics.square / jnp.maximum(statistics.size, jnp.finfo(jnp.float32).tiny)
    size = jnp.maximum(size, _hoped_for(statistics, rewards))
    return jnp.where(statistics.largest > 0, size / rewards["unit"], 1)


def denormalized(weights: Weights, values: Array) -> Array:
    """Converts the network's returns back to the scale of the rewards."""
    if not weights.collection(REWARDS):
        return values
    robust = _robust(weights)
    return values * unit_of(weights) + robust.offset if robust else values * unit_of(weights)


def normalized(weights: Weights, reward: Array, discount: Array) -> Array:
    """Converts rewards to those that the network learns from."""
    robust = _robust(weights)
    return (robust.apply(reward, discount) if robust else reward) / unit_of(weights)


def with_looser_clip(
    weights: Weights, reward: Array, discount: Array, is_greedy: Callable[[], Array]
) -> Weights:
    """Loosens the clip on penalties if the greedy policy meets them.

    `is_greedy` says which of the steps took the greedy action. It runs only if any was clipped.
    """
    if not (robust := _robust(weights)):
        return weights
    is_clipped = robust.is_clipped(reward, discount).ravel()
    changed = jax.lax.cond(
        is_clipped.any(), lambda: robust.loosened(is_clipped, is_greedy().ravel()), lambda: robust
    )
    rewards = weights.collection(REWARDS) | {ROBUST: changed._asdict()}
    return weights.with_collection(REWARDS, rewards)


def has_clipped_penalties(weights: Weights) -> Array | bool:
    robust = _robust(weights)
    return robust.has_clipped() if robust else False


def _robust(weights: Weights) -> RobustRewards | None:
    state = (weights.collection(REWARDS) or {}).get(ROBUST)
    return RobustRewards(**state) if state else None


def conversion(slow: Weights, online: Weights) -> Array:
    """Returns the factor that converts the target network's returns to the online unit."""
    has_unit = RewardStatistics(*slow.collections[REWARDS]["all"]).largest > 0
    if _robust(online):  # After a restart of the statistics, the old values are only noise.
        has_unit &= unit_of(slow) < _OUTDATED * unit_of(online)
    return jnp.where(has_unit, unit_of(slow) / unit_of(online), 1)


def with_first_range(weights: Weights, spec: Spec, obs: Array) -> Weights:
    """Records the range of the observations, [B, ...], that the scaler has been fitted to."""
    if not weights.collection(INPUTS):
        return weights
    sample = real_features(spec, obs)
    seen = jnp.stack([jnp.nanmin(sample, axis=0), jnp.nanmax(sample, axis=0)])
    return weights.with_collection(INPUTS, {"range": jnp.nan_to_num(seen)})
